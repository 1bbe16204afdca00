import math
import random
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from samples import command, train, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from texts import sentences, text_overrides, train_text, write

import lmtrain
from lmtrain import UserError
from lmtrain.text.modules import TextModule
from lmtrain.training.run_folder import Run

EXPERIMENTS = ["transformer_lm", "transformer_mlm", "mor_lm"]
DIVISIBLE = ("data.mode=lines", "trainer.max_steps=3", "optim=adamw", "optim.eps=1e-3", "model.init_std=0.1")


@pytest.fixture(params=EXPERIMENTS)
def run(request, language_model, masked_model, recursive_model):
    return (language_model, masked_model, recursive_model)[EXPERIMENTS.index(request.param)]


def test_every_stored_form_scores_what_the_run_reported(run):
    assert run.metrics["val/loss"] < 0.5 * run.metrics["val/baseline_loss"]
    for form in (run, run.path / "best_model", lmtrain.load(run).export("exported")):
        scores = lmtrain.load(form).evaluate()
        assert {name: scores[name[4:]] for name in run.metrics} == pytest.approx(run.metrics, rel=1e-4)


def test_scores_are_what_their_names_say(language_model):
    model, text = lmtrain.load(language_model), "the owl hoots at 3 é\n" * 5
    tokens = torch.tensor([model.tokenizer.end, *model.tokenizer.encode(text), model.tokenizer.end])
    blocks = zip(tokens[:-1].split(24), tokens[1:].split(24), strict=True)  # the last is shorter
    nats = sum(F.cross_entropy(model.network(x[None])[0], y, reduction="sum").item() for x, y in blocks)
    counts = torch.tensor(model.data["token_counts"]) + 1
    unigram_bits = -(counts / counts.sum()).log2()[tokens[1:]].sum().item()
    size, loss = len(text.encode()) + 1, nats / (len(tokens) - 1)
    expected = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": nats / math.log(2) / size}
    expected |= {"baseline_bits_per_byte": unigram_bits / size, "tokens": len(tokens) - 1}
    for source in (text, [text], {"text": [text]}, pd.DataFrame({"text": [text, None]}), write("a.txt", text)):
        scores = model.evaluate(source)
        assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_the_baseline_counts_the_training_split(text_file):
    model = lmtrain.load(train_text("transformer_lm", text_file, "run", "data.tokenizer=bytes"))
    text = Path(text_file).read_bytes()
    counts = dict(zip(model.tokenizer.token_bytes, model.data["token_counts"], strict=True))
    assert +Counter(counts) == Counter(bytes([byte]) for byte in text[: int(0.9 * len(text))]) + Counter([b""])


def test_a_line_model_scores_every_token_of_new_text_and_reports_its_depths(recursive_model):
    model, line = lmtrain.load(recursive_model), "the cat purrs and then " * 30
    depths = model.depths(line)
    scores = model.evaluate(line)
    assert "".join(token for token, _ in depths) == line
    assert scores["tokens"] == len(depths) + 1
    assert scores["mean_depth"] == pytest.approx(sum(depth for _, depth in depths) / len(depths), abs=0.04)


def test_shared_weights_are_one_parameter_after_a_save_and_load(recursive_model):
    for form in (recursive_model, recursive_model.path / "best_model"):
        network, calls = lmtrain.load(form).network.train(), []
        network.shared[0].register_forward_hook(lambda block, *_, calls=calls: calls.append(block.down.weight))
        network(torch.arange(20)[None])
        assert (len(calls), len(set(map(id, calls)))) == (4, 1)
        assert sum(weight.numel() for weight in network.state_dict().values()) == recursive_model.results["parameters"]


@pytest.mark.parametrize(
    ("experiment", "override"),
    [
        *((name, "seed=0") for name in EXPERIMENTS),
        ("mor_lm", "model.routing=token"),
        ("transformer_lm_classic", "data.mode=packed"),
    ],
)
def test_no_model_beats_the_entropy_of_random_letters(experiment, override):
    path = write("a.txt", "".join(random.Random(0).choices("abcdefgh", k=30_000)))
    settings = ("data.tokenizer=bytes", "trainer.max_steps=80", "eval_every=80", "checkpoint_every=80", "optim.lr=0.02")
    loss = train_text(experiment, path, "run", *settings, override).metrics["val/loss"]
    assert math.log(8) - 0.01 < loss < math.log(8) + 0.1


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_accumulation_weighs_every_token_alike(text_file, experiment):
    settings = (*DIVISIBLE, *["model.choice_weight=0"] * (experiment == "mor_lm"))
    large = train_text(experiment, text_file, "large", "data.batch_size=6", *settings)
    split = train_text(
        experiment, text_file, "split", "data.batch_size=2", "trainer.accumulate_grad_batches=3", *settings
    )
    torch.testing.assert_close(weights(split), weights(large))


@pytest.mark.slow
def test_two_ranks_weigh_every_token_alike(text_file):
    settings = (*DIVISIBLE, "model.routing=token", "model.balance_weight=0", "model.cache=shared")
    done = command(
        "lmtrain.run", "experiment=mor_lm", *text_overrides(text_file, "two", "trainer.devices=2", *settings)
    )
    assert done.returncode == 0, done.stderr
    two, one = Run(Path("two")), train_text("mor_lm", text_file, "one", "data.batch_size=8", *settings)
    torch.testing.assert_close(weights(two), weights(one))
    assert two.metrics == pytest.approx(one.metrics, rel=1e-3)


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_a_resume_in_a_later_pass_is_exact(experiment, monkeypatch):
    path, settings, step = write("a.txt", sentences(40)), ("model.dropout=0.1",), TextModule.training_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            TextModule, "training_step", lambda self, batch, number: 1 / (7 - number) and step(self, batch, number)
        )
        train_text(experiment, path, "resumed", *settings)
    resumed = train_text(experiment, path, "resumed", *settings, "data.workers=1", "data.cache_dir=elsewhere")
    assert resumed.results["passes"] > 2
    torch.testing.assert_close(
        weights(resumed), weights(train_text(experiment, path, "whole", *settings)), rtol=0, atol=0
    )


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("override", ["model.cache=shared", "model.routing=token"])
def test_mixed_precision_trains_and_is_scored_in_float32(text_file, precision, override):
    run = train_text("mor_lm", text_file, "run", f"trainer.precision={precision}", override, "data.mode=lines")
    assert run.results["best_step"] == 10
    assert run.metrics["val/loss"] == pytest.approx(lmtrain.load(run).evaluate()["loss"], rel=1e-5)


def test_a_fine_tune_keeps_the_tokenizer_and_the_sizes(language_model):
    path = write("new.txt", [line.replace("cat", "lynx") for line in sentences(300, seed=5)])
    run = lmtrain.train("transformer_lm", f"data.path={path}", f"init_from={language_model}", "trainer.max_steps=20")
    old, new = lmtrain.load(language_model), lmtrain.load(run)
    assert (new.tokenizer.definition, new.network.config.width, new.context) == (old.tokenizer.definition, 32, 24)
    assert run.results["fine_tune"]["after"] < run.results["fine_tune"]["before"]
    assert new.evaluate()["loss"] == pytest.approx(run.metrics["val/loss"], rel=1e-4)


def test_a_fine_tune_of_another_kind_or_size_is_refused(language_model, trained, text_file, candle_file):
    for experiment, overrides, message in [
        ("transformer_mlm", [f"init_from={language_model}"], "Set experiment=transformer_lm"),
        ("mor_lm", [f"init_from={trained}"], "holds a kline_tokenizer"),
        ("transformer_lm", [f"init_from={language_model}", "model.heads=4"], "has heads 2"),
    ]:
        with pytest.raises(UserError, match=message):
            train_text(experiment, text_file, "run", *overrides)
    with pytest.raises(UserError, match="holds a transformer_lm"):
        train(candle_file, "run", f"init_from={language_model}")


def test_small_data_shortens_the_default_budget_but_not_a_typed_one():
    path = write("a.txt", "x" * 1000)
    settings = (f"data.path={path}", "data.tokenizer=bytes", "model.width=8", "model.heads=1", "data.batch_size=16")
    assert lmtrain.train("transformer_lm", *settings).results["passes"] == 6  # five, in whole steps of two
    assert lmtrain.train("transformer_lm", *settings, "trainer.max_steps=7").results["passes"] == 14


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.context=99999", "does not fill data.context=99999"),
        ("data.filter.min_char=3", "Did you mean data.filter.min_chars?"),
        ("data.filter.max_full_stops=10", "data.filter.max_full_stops=10 is not allowed"),
        ("data.filter=3", "no setting data.filter"),
        ("data.vocab_size=100", "greater than or equal to 257"),
        ("model.layers=7", "runs 6, 10, 14"),
        ("model.kv_heads=3", "must divide"),
        ("model.sharing=none", "middle_cycle"),
        ("model=transformer", "belongs to another experiment"),
        ("data=kline", "belongs to another experiment"),
    ],
)
def test_a_bad_setting_is_refused_before_training(text_file, override, message):
    with pytest.raises(UserError) as refusal:
        train_text("mor_lm", text_file, "run", override)
    assert message in str(refusal.value)
    assert not Path("run").exists()


def test_divergence_is_named(text_file):
    with pytest.raises(UserError, match="diverged"):
        train_text("mor_lm", text_file, "run", "optim.lr=1e30")


def test_tensorboard_has_samples_as_text_and_the_depths(recursive_model):
    board = EventAccumulator(str(recursive_model.path / "tensorboard"), {"tensors": 0}).Reload()
    samples = board.Tensors("samples/from_validation_text/text_summary")
    assert [sample.step for sample in samples] == [0, 75, 150]
    assert all(line.startswith("    ") for s in samples for line in s.tensor_proto.string_val[0].decode().splitlines())
    assert {"val/mean_depth", "val/share_at_depth_4", "train/router_agreement"} < set(board.Tags()["scalars"])
    assert board.Tags()["images"] == ["pictures/depth"]


@pytest.mark.parametrize(("experiment", "suggested"), [("transformer_lm", "generate"), ("transformer_mlm", "fill")])
@pytest.mark.slow
def test_a_run_needs_no_data_speaks_plainly_and_its_next_command_works(experiment, suggested):
    done = command("lmtrain.run", f"experiment={experiment}", "debug=smoke")
    assert done.returncode == 0, done.stderr
    assert all(fact in done.stderr for fact in ("Python's", "Token cache:", "tokens/s"))
    assert "unigram" in done.stdout
    line = shlex.split(done.stdout.partition("Next:")[2])
    assert line[-3] == suggested
    assert subprocess.run(line, check=True, capture_output=True, text=True).stdout.startswith(line[-1].split("<")[0])


def test_the_recursive_classic_is_its_recipe():
    run = lmtrain.train("mor_lm_classic", "run_dir=run", "early_stopping.target=100", "data.val_ratio=0.002")
    config, network = OmegaConf.load(run.path / "config.yaml"), lmtrain.load(run).network
    (group,) = torch.load(run.last_checkpoint, weights_only=True)["optimizer_states"][0]["param_groups"]
    assert [len(part) for part in (network.first, network.shared, network.last, network.router.scorers)] == [1, 2, 1, 2]
    assert (config.model.width, config.model.heads, config.seed, config.epochs) == (384, 6, 42, 15)
    assert (group["initial_lr"], group["betas"], group["eps"], group["weight_decay"]) == (5e-4, (0.9, 0.99), 1e-6, 0.01)
    assert network.shared[0].down.weight.std().item() == pytest.approx(0.02, rel=0.02)
    assert "by min_spaces=8" in (run.path / "train.log").read_text()


def test_the_transformer_classic_is_its_recipe():
    path = write("a.txt", "\n\n".join(" ".join(sentences(9, seed)) for seed in range(40)))
    run = lmtrain.train("transformer_lm_classic", f"data.path={path}", "run_dir=run")
    config, model = OmegaConf.load(run.path / "config.yaml"), lmtrain.load(run)
    assert [type(layer) for layer in model.network.layers] == [torch.nn.TransformerEncoderLayer] * 4
    assert model.network.layers[0].linear1.weight.shape == (1024, 256)
    assert (run.results["step"], config.data.context, config.data.split) == (2, 256, "train[:5%]")  # 36 documents
    assert model.generate("the", max_tokens=3, seed=0).startswith("the")

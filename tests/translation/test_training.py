import json
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import sacrebleu
import torch
from omegaconf import OmegaConf
from parallel import reversed_numbers, train_translator, translation_overrides, write_aligned
from samples import command, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from texts import write

import lmtrain
from lmtrain import UserError
from lmtrain.training.run_folder import Run
from lmtrain.translation.corpus.splits import Corpus
from lmtrain.translation.module import TranslationModule

# With a large eps the update follows the gradient's size, so a wrong weighting shows.
DIVISIBLE = ("model.dropout=0", "optim=adam", "optim.lr=1", "optim.eps=1", "data.batch_size=99", "trainer.max_steps=8")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_aligned(tmp_path_factory.mktemp("data") / "numbers", reversed_numbers(2000))


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    settings = ("model.width=48", "data.batch_size=40", "trainer.max_steps=300", "eval_every=150")
    return train_translator(corpus, tmp_path_factory.mktemp("run"), *settings, "checkpoint_every=150")


@pytest.fixture(scope="module")
def model(run):
    return lmtrain.load(run)


def test_it_learns_to_reorder_and_looks_at_the_right_word(run, model):
    assert run.metrics["test/bleu"] > 90
    assert run.metrics["test/baseline_bleu"] == 0
    assert model.translate("eins zwei fünf sechs") == "six five two one"
    source, target, attention = model.attention("eins zwei fünf sechs")
    assert (source[0], target[0], target[-1]) == ("eins", "six", "<end>")
    assert attention.sum(1) == pytest.approx(1, abs=1e-5)
    assert attention[:4].argmax(1).tolist() == [3, 2, 1, 0]


def test_the_test_score_is_that_of_the_output_of_translate(corpus, verb, capsys):
    run = train_translator(corpus, "run", "trainer.max_steps=40", "eval_every=40", "data.batch_size=40")
    test = Corpus(corpus, held_out_pairs=40).read()[0]["test"]
    capsys.readouterr()  # the run's summary
    outputs = verb("translate", run.path, write("test.de", test.sources))[1].splitlines()
    bleu = sacrebleu.BLEU()
    assert 1 < run.metrics["test/bleu"] == pytest.approx(bleu.corpus_score(outputs, [test.targets]).score)
    assert run.metrics["test/chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, [test.targets]).score)
    assert run.results["signature"]["bleu"] == str(bleu.get_signature())
    scores = json.loads(verb("evaluate", run.path)[1])
    assert (scores["bleu"], scores["loss"]) == pytest.approx((run.metrics["test/bleu"], run.metrics["test/loss"]))


def test_translate_writes_a_line_for_each_line_in_order(run):
    lines = [
        "\ufeffeins zwei\r",
        "",
        " \t",
        "漢🙂\x00 <|endoftext|>",
        "drei\rvier\u2028eins\fzwei",
        "eins " * 5000,
        "zwei drei",
    ]
    done = command("lmtrain", "translate", run.path, input="\n".join(lines), encoding="utf-8")
    outputs = done.stdout.splitlines()
    assert len(outputs) == len(lines), done.stderr
    assert [outputs[i] for i in (0, 1, 2, 4, 6)] == ["two one", "", "", "two one four three", "three two"]
    assert len(outputs[5].split()) > 500


def test_translate_does_not_overwrite_its_input(run, verb):
    assert "would overwrite the input" in verb("translate", run.path, write("a.de", "eins"), "-o", "a.de")[0]
    assert Path("a.de").read_text() == "eins"


def test_a_line_longer_than_any_in_training_goes_sentence_by_sentence(model):
    sentences = [f"{source}." for source, _ in reversed_numbers(12, seed=1)]
    assert model.translate(" ".join(sentences)) == " ".join(model.translate(sentences))


def test_a_short_paragraph_loses_no_sentence_unless_lines_are_asked_for(model):
    sentences = ["Eins zwei.", "Drei vier!"]
    assert model.translate(" ".join(sentences)) == " ".join(model.translate(sentences))
    assert model.translate(" ".join(sentences), split="lines") != " ".join(model.translate(sentences))
    with pytest.raises(UserError, match="split"):
        model.translate("eins", split="words")


@pytest.mark.parametrize("span", ["48213", "https://example.org/a?b=1", "kim@example.org", "Okonkwo", "漢字", "🙂"])
def test_what_it_never_saw_comes_through_unchanged(model, span):
    assert model.translate(f"eins zwei {span} drei").count(span) == 1
    assert model.translate(span) == span


def test_n_best_ranks_different_translations_and_the_first_is_the_translation(run, model, verb):
    assert (
        verb("translate", run.path, write("a.de", ["eins zwei drei", "", "vier eins"]), "--n-best", 3, "-o", "a.csv")[0]
        == 0
    )
    table = pd.read_csv("a.csv", keep_default_na=False)
    assert table["line"].tolist() == [1, 1, 1, 2, 3, 3, 3]
    assert table.query("rank == 1")["translation"].tolist() == ["three two one", "", "one four"]
    first = table.query("line == 1")
    assert first["translation"].is_unique
    assert first["score"].is_monotonic_decreasing
    assert first["score"].iloc[0] > -0.5 > first["score"].iloc[-1]


def test_evaluate_takes_references_from_a_file_of_any_name(run, model, verb):
    sources, targets = zip(*(pairs := reversed_numbers(30, seed=5)), strict=True)
    _, out, _ = verb("evaluate", run.path, write("z input", sources), "--ref", write("a.txt", targets))
    assert json.loads(out)["bleu"] == model.evaluate(pairs)["bleu"] > 90
    assert "not aligned" in verb("evaluate", run.path, "z input", "--ref", write("b.txt", targets[1:]))[0]
    assert "needs a file of sources" in verb("evaluate", run.path, "--ref", "a.txt")[0]


def test_a_pipe_is_answered_before_it_is_closed(run):
    line = [sys.executable, "-m", "lmtrain", "translate", run.path]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for source, target in [(b"eins zwei\nzwei ", b"two one\n"), (b"drei\n", b"three two\n")]:
            process.stdin.write(source)
            assert process.stdout.readline() == target


def test_corpora_are_mixed_by_weight_and_none_trains_on_what_another_holds_out():
    many = [(f"satz {number}", f"sentence {number}") for number in range(400)]
    few = [(f"wort {number}", f"word {number}") for number in range(80)] + many[:20]
    paths = [write_aligned("many", many), write_aligned("few", few)]
    plain, weighted = (Corpus(paths, weights=weights).read()[0] for weights in (None, [1, 3]))
    held_out = {*plain["val"].sources, *plain["test"].sources}
    assert {source.split()[0] for source in held_out} == {"satz", "wort"}
    assert {*plain["train"].sources} == {*weighted["train"].sources} == {*dict(many + few)} - held_out
    assert weighted["val"] == plain["val"]
    assert len(weighted["train"]) == pytest.approx(4 * len({*dict(many)} - held_out), abs=2)
    with pytest.raises(UserError, match="a positive number for each corpus"):
        Corpus(paths, weights=[1]).read()
    run = train_translator("[many,few]", "run", "data.weights=[1,3]")
    assert lmtrain.load(run).evaluate()["bleu"] == pytest.approx(run.metrics["test/bleu"])


def test_a_wrong_init_from_names_what_a_translator_takes(language_model):
    write("gpt/config.json", json.dumps({"model_type": "marian"}))
    for source in ("gpt", language_model):
        with pytest.raises(UserError, match=r"It takes a run or an export of seq2seq\.$"):
            lmtrain.train("seq2seq", f"init_from={source}")


def test_python_takes_strings_and_lists_and_refuses_the_rest(model):
    assert model.translate("eins zwei\n\ndrei vier\n") == "two one\n\nfour three\n"
    assert model.translate([]) == []
    assert model.translate(pd.Series(["", "eins\nzwei"]), beam=1) == ["", "two one"]
    with pytest.raises(UserError, match="not a table"):
        model.translate(pd.DataFrame({"de": ["eins"]}))
    with pytest.raises(UserError, match="not a pair"):
        model.evaluate(("eins", "one"))
    for text, options, message in [([None], {}, "not text"), ("a", {"beam": 0}, "beam=0"), ("a", {"beam": 999}, "256")]:
        with pytest.raises(UserError, match=message):
            model.translate(text, **options)


def test_evaluate_finds_the_models_direction_in_a_new_corpus_or_warns(model, caplog):
    pairs = reversed_numbers(30, seed=2)
    table = pd.DataFrame(pairs, columns=["de", "en"])[["en", "de"]]
    table.to_csv("new.csv", index=False)
    forms = (pairs, table, table.to_dict("list"), pd.DataFrame(pairs), "new.csv", write_aligned("new", pairs))
    scores = [model.evaluate(source)["bleu"] for source in forms]
    assert scores == [scores[0]] * 6
    assert scores[0] > 90
    assert not caplog.text
    assert model.evaluate("new.csv", source_lang=1)["bleu"] < 10
    assert "the other way round" in caplog.text


def test_an_export_translates_alike_and_a_damaged_one_is_named(model):
    sources = [source for source, _ in reversed_numbers(20, seed=3)]
    assert lmtrain.load(model.export("out")).translate(sources) == model.translate(sources)
    Path("out/target_tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"target_tokenizer\.json"):
        lmtrain.load("out")


def test_a_fine_tune_keeps_the_vocabularies_the_sizes_and_the_direction(run, model):
    rows = [f"{target} seven\tsieben {source}" for source, target in reversed_numbers(300, seed=4)]
    path = write("new.tsv", ["en\tde", *rows])
    tuned = lmtrain.train("seq2seq", f"data.path={path}", f"init_from={run}", "trainer.max_steps=10")
    new = lmtrain.load(tuned)
    assert [side.definition for side in new.vocabularies] == [side.definition for side in model.vocabularies]
    assert (new.network.config.width, new.data["languages"]) == (48, ["de", "en"])
    assert tuned.results["fine_tune"]["after"] < tuned.results["fine_tune"]["before"]


def test_a_resume_in_a_later_pass_is_exact(monkeypatch):
    path, step = write_aligned("a", reversed_numbers(20)), TranslationModule.training_step
    settings = ("model.teacher_forcing=0.5", "data.batch_tokens=24")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TranslationModule, "training_step", lambda self, *args: 1 / (7 - args[1]) and step(self, *args))
        train_translator(path, "resumed", *settings)
    resumed, whole = (train_translator(path, folder, *settings) for folder in ("resumed", "whole"))
    assert resumed.results["passes"] > 1.5
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


@pytest.mark.slow
def test_ranks_and_accumulation_give_the_steps_and_scores_of_one_large_batch():
    path = write_aligned("a", [(f"eins {'zwei ' * i}", f"{'two ' * i}one") for i in range(11)])
    settings = (*DIVISIBLE, "data.val_ratio=0.3", "data.test_ratio=0")
    divided = ("trainer.devices=2", "trainer.accumulate_grad_batches=2", "data.batch_tokens=10")  # some parts are empty
    done = command("lmtrain.run", "experiment=seq2seq", *translation_overrides(path, "two", *settings, *divided))
    assert done.returncode == 0, done.stderr
    two, one = Run(Path("two")), train_translator(path, "one", *settings, "data.batch_tokens=40")
    torch.testing.assert_close(weights(two), weights(one), atol=1e-4, rtol=1e-3)
    assert two.metrics == pytest.approx(one.metrics, rel=1e-3)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_trains(corpus, precision):
    assert train_translator(corpus, "run", f"trainer.precision={precision}").results["best_step"] == 10


def test_tensorboard_has_translations_and_an_attention_map(run):
    board = EventAccumulator(str(run.path / "tensorboard"), {"tensors": 0}).Reload()
    assert b"    reference: " in board.Tensors("samples/translations/text_summary")[-1].tensor_proto.string_val[0]
    assert {"val/bleu", "val/chrf", "test/bleu"} < set(board.Tags()["scalars"])
    assert board.Tags()["images"] == ["pictures/attention"]


@pytest.mark.slow
def test_a_run_needs_no_data_and_its_next_command_works():
    done = command("lmtrain.run", "experiment=seq2seq", "debug=smoke", "data.held_out_pairs=10")
    assert all(fact in done.stderr for fact in ("a generated sample", "digits -> words", "tokens/s")), done.stderr
    assert "Warning" not in done.stderr
    assert "copying the source" in done.stdout
    line = shlex.split(done.stdout.partition("Next:")[2])
    assert subprocess.run(line, input=b"2001-02-03 04:05\n", check=True, capture_output=True).stdout.count(b"\n") == 1


def test_the_classic_is_its_recipe():
    path = write_aligned("a", reversed_numbers(70))
    run = lmtrain.train("seq2seq_classic", f"data.path={path}", "epochs=2", "trainer.precision=32-true")
    config, model = OmegaConf.load(run.path / "config.yaml"), lmtrain.load(run)
    network, (group,) = model.network, torch.load(run.last_checkpoint)["optimizer_states"][0]["param_groups"]
    assert (network.decoder.input_size, network.decoder.hidden_size) == (256, 512)
    assert network.attention is network.encoder[0].backwards is None
    assert model.vocabularies.sizes == (8, 8)  # six words, the unknown one and the end
    assert (run.results["step"], config.checkpoint_every, config.model.teacher_forcing) == (4, 2, 0.5)
    assert (group["lr"], group["weight_decay"], config.trainer.gradient_clip_val) == (1e-3, 0, 1)


def test_translate_writes_a_table_when_the_suffix_asks(run, model, verb):
    sources = ["eins zwei", "", "drei"]
    Path("in.txt").write_text("\n".join(sources) + "\n")
    assert verb("translate", run, "in.txt", "-o", "out.parquet")[0] == 0
    assert pd.read_parquet("out.parquet").to_dict("list") == {
        "source": sources,
        "translation": model.translate(sources),
    }

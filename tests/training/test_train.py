import json

import pandas as pd
import pytest
import torch
from filelock import FileLock
from omegaconf import OmegaConf
from samples import DIVISIBLE, random_candles, save, train, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lmtrain
from lmtrain import UserError
from lmtrain.training.run_folder import Run


def history(run):
    return pd.read_csv(run.path / "history.csv")


def config(run):
    return OmegaConf.load(run.path / "config.yaml")


def charts(run):
    return EventAccumulator(str(run.path / "tensorboard")).Reload()


def test_the_model_learns(trained):
    assert trained.metrics["test/mse"] < 0.25 * trained.metrics["test/baseline_mse"]
    assert trained.metrics["test/mse"] < trained.metrics["test/coarse_mse"]


def test_the_run_folder_is_complete(trained):
    files = {str(path.relative_to(trained.path)) for path in trained.path.rglob("*")}
    assert files >= {"train.log", "checkpoints/last.ckpt", "pictures/reconstruction.png", "pictures/codebook.png"}
    results = trained.results
    assert (results["experiment"], results["status"], results["step"]) == ("kline_tokenizer", "finished", 300)
    assert results["parameters"] == sum(weight.numel() for weight in weights(trained).values())
    assert results["passes"] == pytest.approx(300 * 16 / (700 - 15))
    assert results["best_step"] == history(trained).set_index("step")["val/mse"].idxmin()
    assert "auto" not in (trained.path / "config.yaml").read_text()


def test_tensorboard_has_every_chart_at_the_true_step(trained):
    events = charts(trained)
    terms = {f"train/{name}" for name in ("loss", "mse", "coarse_mse", "bsq", "commitment", "batch_entropy")}
    others = {"optim/lr", "optim/grad_norm", "throughput/windows_per_second"}
    validated = set(pd.read_csv(trained.path / "history.csv")) - {"step"}
    tested = {name for name in trained.metrics if name.startswith("test/")}
    assert set(events.Tags()["scalars"]) >= terms | others | validated | tested
    assert set(events.Tags()["images"]) == {"pictures/reconstruction", "pictures/codebook"}
    assert [event.step for event in events.Scalars("val/mse")] == [0, 100, 200, 300]
    assert max(event.value for event in events.Scalars("optim/lr")) == pytest.approx(config(trained).optim.lr)


def test_final_scores_cover_the_whole_split_with_the_best_weights(trained, candle_file):
    validation = pd.read_csv(candle_file)[700:850]
    whole = lmtrain.load(trained).evaluate(validation)
    assert whole["windows"] == 135
    assert trained.metrics["val/mse"] == pytest.approx(whole["mse"], rel=1e-4)
    assert trained.metrics["val/mse"] != pytest.approx(history(trained)["val/mse"].min(), rel=1e-4)


@pytest.mark.parametrize(("budget", "steps"), [(1, [0, 1]), (7, [0, 3, 6, 7]), (6, [0, 3, 6])])
def test_validation_comes_first_last_and_every_few_optimiser_steps(candle_file, budget, steps):
    run = train(candle_file, "run", f"trainer.max_steps={budget}", "eval_every=3", "trainer.accumulate_grad_batches=2")
    assert history(run)["step"].tolist() == steps
    assert torch.load(run.last_checkpoint, weights_only=True)["global_step"] == budget


@pytest.mark.parametrize(
    ("optim", "schedule"), [("adamw", "cosine"), ("adam", "constant"), ("muon", "one_cycle"), ("muon", "hold_decay")]
)
def test_each_optimiser_and_schedule_improves_the_model(candle_file, optim, schedule):
    scores = history(train(candle_file, "run", f"optim={optim}", f"schedule={schedule}"))["val/mse"]
    assert scores.iloc[-1] < scores.iloc[0]


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_trains_and_is_scored_in_float32(candle_file, precision):
    run = train(candle_file, "run", f"trainer.precision={precision}")
    assert run.results["best_step"] == 10
    assert run.metrics["test/mse"] == pytest.approx(lmtrain.load(run).evaluate()["mse"], rel=1e-5)


def test_accumulation_equals_one_large_batch(candle_file):
    large = train(candle_file, "large", "data.batch_size=8", *DIVISIBLE)
    split = train(candle_file, "split", "data.batch_size=2", "trainer.accumulate_grad_batches=4", *DIVISIBLE)
    torch.testing.assert_close(weights(split), weights(large))
    for tag in ("train/loss", "train/mse", "optim/grad_norm"):
        assert charts(split).Scalars(tag)[-1].value == pytest.approx(charts(large).Scalars(tag)[-1].value, rel=1e-4)


def test_gradients_are_clipped_to_the_norm_given(candle_file):
    run = train(candle_file, "run", "optim=adam", "trainer.max_steps=1", "trainer.gradient_clip_val=0.01")
    state = torch.load(run.last_checkpoint, weights_only=True)["optimizer_states"][0]["state"]
    first_moment = torch.cat([weight["exp_avg"].flatten() for weight in state.values()])
    assert first_moment.norm() == pytest.approx(0.1 * 0.01, rel=1e-3)
    assert charts(run).Scalars("optim/grad_norm")[0].value > 0.1


def test_epochs_set_the_budget_unless_steps_are_given(candle_file):
    assert train(candle_file, "epochs", "epochs=2", "data.batch_size=100").results["step"] == 14  # 685 windows
    assert train(candle_file, "steps", "epochs=2", "trainer.max_steps=3").results["step"] == 3


def test_the_seed_decides_the_weights(candle_file):
    first, again, other = (
        train(candle_file, name, f"seed={seed}") for name, seed in zip("abc", (1, 1, 2), strict=True)
    )
    torch.testing.assert_close(weights(first), weights(again), rtol=0, atol=0)
    assert not torch.equal(weights(first)["network.head.weight"], weights(other)["network.head.weight"])


@pytest.mark.parametrize("target", [100, 1.0])
def test_a_target_stops_the_run(candle_file, capsys, target):
    run = train(candle_file, "run", "trainer.max_steps=500", f"early_stopping.target={target}")
    scores = history(run)["val/mse"]
    assert run.results["status"] == "stopped_early"
    assert (scores <= target).tolist() == [False] * (len(scores) - 1) + [True]
    assert run.results["step"] == history(run)["step"].iloc[-1]
    assert run.last_checkpoint
    assert "reached the target" in capsys.readouterr().out


def test_a_fine_tune_takes_the_sizes_and_a_gentle_rate(trained, tmp_path, capsys):
    other = save(random_candles(600, seed=5), tmp_path / "other.csv")
    overrides = (f"data.path={other}", "debug=smoke", "trainer.max_steps=40", "model.dropout=0.01", "run_dir=run")
    run = lmtrain.train("kline_tokenizer", f"init_from={trained.path / 'best_model'}", *overrides)
    assert (config(run).model.width, config(run).data.lookback, config(run).model.dropout) == (32, 12, 0.01)
    assert (config(trained).model.decorrelation, config(run).model.decorrelation) == (1, 0)
    assert config(run).optim.lr <= config(trained).optim.lr / 10
    assert run.results["fine_tune"]["before"] == pytest.approx(history(run)["val/mse"][0])
    assert run.results["fine_tune"]["before"] < 0.2
    assert f"{run.results['fine_tune']['before']:.4g} before" in capsys.readouterr().out


def test_a_harmful_fine_tune_keeps_step_0_and_says_so(trained, candle_file, capsys):
    run = train(candle_file, "run", f"init_from={trained}", "optim.lr=1", "eval_every=2", "early_stopping.patience=2")
    assert (run.results["status"], run.results["step"], run.results["best_step"]) == ("stopped_early", 4, 0)
    assert run.metrics == pytest.approx(trained.metrics, rel=1e-4)
    assert (run.path / "best_model/model.safetensors").read_bytes() == (
        trained.path / "best_model/model.safetensors"
    ).read_bytes()
    assert "made things worse" in capsys.readouterr().out


def test_a_fine_tune_with_equal_scores_does_not_claim_to_help(trained, candle_file):
    summary = train(candle_file, "run", f"init_from={trained}", "optim.lr=1e-9").summary
    assert "Fine-tuning changed nothing" in summary


def test_a_fine_tune_keeps_its_own_recipe_and_knows_what_the_parent_saw(trained, candle_file, capsys):
    run = train(candle_file, "run", f"init_from={trained}", "data.val_ratio=0.3", experiment="kline_tokenizer_classic")
    assert (config(run).model.width, config(run).model.beta, lmtrain.load(run).network.config.sharpness) == (
        32,
        0.05,
        0,
    )
    assert "150 of the val candles date from a period" in capsys.readouterr().err
    assert len(lmtrain.load(run).data["trained_on"]) == 2


def test_a_fine_tune_refuses_other_sizes(trained, candle_file):
    with pytest.raises(UserError, match=r"has heads 2. Leave out model.heads"):
        train(candle_file, "run", f"init_from={trained}", "model.heads=4")


def test_divergence_fails_the_run_and_spares_the_checkpoints(candle_file, tmp_path):
    with pytest.raises(UserError, match="diverged"):
        train(candle_file, "run", "optim.lr=1e30")
    run = Run(tmp_path / "run")
    assert run.results["status"] == "failed"
    assert all(weight.isfinite().all() for weight in weights(run, "best").values())


def test_the_default_folder_follows_the_settings_and_the_data(tmp_path, capsys):
    path = save(random_candles(), tmp_path / "a.csv")
    first = train(path, None)
    written = first.last_checkpoint.stat().st_mtime_ns
    summary = capsys.readouterr().out
    assert first.path.parent.parts == ("runs", "kline_tokenizer")
    assert train(path, None, "checkpoint_every=2") == first
    assert (first.last_checkpoint.stat().st_mtime_ns, capsys.readouterr().out) == (written, summary)
    assert train(path, None, "seed=1") != first
    assert train(save(random_candles().drop(columns="symbol"), tmp_path / "renamed.csv"), None) == first
    assert train(save(random_candles(seed=1), path), None) != first


def test_a_folder_is_kept_from_other_settings_and_other_data(candle_file, tmp_path):
    before = train(candle_file, "run").results
    with pytest.raises(UserError, match=r"model.width was 16 and is now 32"):
        train(candle_file, "run", "model.width=32")
    with pytest.raises(UserError, match="the data's fingerprint"):
        train(save(random_candles(), tmp_path / "other.csv"), "run")
    assert json.loads((tmp_path / "run/results.json").read_text()) == before


def test_a_folder_of_other_files_is_not_overwritten(candle_file, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="not a run folder"):
        train(candle_file, ".")
    assert list(tmp_path.iterdir()) == [tmp_path / "config.yaml"]


def test_a_folder_in_use_is_refused(candle_file, tmp_path):
    (tmp_path / "run").mkdir()
    with FileLock(tmp_path / "run/.lock"), pytest.raises(UserError, match="Another process"):
        train(candle_file, "run")

"""A user's own module, callbacks and loggers, and ours under a Trainer of the user's own."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from breaks import assert_same, crash
from own_code import train_mine, write_experiment
from safetensors.torch import load_file
from samples import command, train, weights
from texts import text_overrides

import lmtrain
from lmtrain import UserError, custom

EXAMPLE = Path(__file__).parents[2] / "examples/spirals"
SHORT = ("trainer.max_steps=12", "eval_every=4", "checkpoint_every=3")


def spirals(*overrides):
    return lmtrain.train("spirals", *overrides, config_dir=EXAMPLE)


def test_the_example_learns_and_leaves_its_weights():
    run = spirals()
    assert run.metrics["val/accuracy"] > 0.95
    stored = load_file(run.path / "best_model/model.safetensors")
    torch.testing.assert_close({f"network.{name}": weight for name, weight in stored.items()}, weights(run, "best"))
    with pytest.raises(UserError, match=r"Did you mean model\.width"):
        spirals("model.widht=8")


def test_the_example_resumes_exactly(monkeypatch):
    step = custom.Module.training_step
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="power cut"):
        patch.setattr(custom.Module, "training_step", lambda *given: crash() if given[2] == 7 else step(*given))
        spirals(*SHORT, "run_dir=broken")
    assert_same(spirals(*SHORT, "run_dir=broken"), spirals(*SHORT, "run_dir=whole"))
    with pytest.raises(UserError, match=r"data\.points"):
        spirals(*SHORT, "run_dir=whole", "data.points=500")


def test_the_example_is_swept():
    swept = ("-m", "experiment=spirals", *SHORT, "optim.lr=1e-6,1e-2", "run_dir=sweep")
    done = command("lmtrain.run", "--config-dir", EXAMPLE, *swept)
    assert done.returncode == 0, done.stderr
    assert pd.read_csv("sweep/sweep.csv")["optim.lr"].tolist() == [1e-2, 1e-6]


def test_a_config_that_a_built_in_one_would_hide_is_refused():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/seq2seq.yaml").touch()
    with pytest.raises(UserError, match="Rename it"):
        lmtrain.train("seq2seq", config_dir="mine")


def test_lightnings_loggers_and_callbacks_come_from_the_config(candle_file):
    added = ["loggers.csv._target_=lightning.pytorch.loggers.CSVLogger"]
    added += ["callbacks.rate._target_=lightning.pytorch.callbacks.LearningRateMonitor"]
    added += ["callbacks.bar._target_=lightning.pytorch.callbacks.TQDMProgressBar"]
    added += ["callbacks.keep._target_=lightning.pytorch.callbacks.ModelCheckpoint", "callbacks.keep.dirpath=kept"]
    run = train(candle_file, "run", *added)
    (file,) = run.path.glob("lightning_logs/*/metrics.csv")
    assert {"train/loss", "val/mse", "test/mse", "lr-Shampoo/pg1"} <= {*pd.read_csv(file)}
    assert lmtrain.load(next(Path("kept").glob("*.ckpt"))).kind == "kline_tokenizer"
    assert_same(run, train(candle_file, "plain"))


def test_a_callback_may_stop_the_run(candle_file):
    stop = ["_target_=lightning.pytorch.callbacks.EarlyStopping", "monitor=val/mse", "stopping_threshold=100"]
    results = train(candle_file, "run", *(f"callbacks.stop.{setting}" for setting in stop)).results
    assert (results["status"], results["step"]) == ("stopped_early", 5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("callbacks.x._target_=pathlib.Path", "class of a Lightning callback"),
        ("loggers.x._target_=nowhere.Logger", "Cannot import nowhere.Logger"),
        ("callbacks.x._target_=lightning.pytorch.callbacks.EarlyStopping", "Cannot build callbacks.x.*monitor"),
    ],
)
def test_a_wrong_addition_is_refused_before_anything_is_written(candle_file, override, message):
    with pytest.raises(UserError, match=message):
        train(candle_file, "run", override)
    assert not Path("run").exists()


def test_muon_says_when_it_has_no_matrix_to_update(capsys, candle_file):
    spirals(*SHORT, "optim=muon")
    assert "optim=muon finds no matrices to update, so every weight gets AdamW at 0.004" in capsys.readouterr().err
    train(candle_file, "run", "optim=muon")
    assert "no matrices" not in capsys.readouterr().err


def test_a_data_module_learns_of_init_from(language_model, text_file):
    code = """
        from lmtrain.text.data import TextData

        class Mine(TextData):
            def reuse_preprocessing(self, source):
                super().reuse_preprocessing(source)
                open("heard", "w").write(source.kind)
    """
    write_experiment("defaults: [transformer_lm]\ndata: {_target_: own.Mine}", code)
    run = train_mine(*text_overrides(text_file, "run", f"init_from={language_model}", "model.width=32"))
    assert (Path("heard").read_text(), lmtrain.load(run).data["tokenizer"]) == ("transformer_lm", "init_from")

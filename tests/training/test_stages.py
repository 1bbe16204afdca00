import re
import shlex
import signal
from pathlib import Path

import pytest
import torch
import yaml
from markets import random_predictor, train_predictor
from samples import SHORT_WINDOWS, random_tokenizer, weights

import lmtrain
from lmtrain import UserError
from lmtrain.core.weights import weights_fingerprint
from lmtrain.errors import Interrupted
from lmtrain.kline.predictor_module import PredictorModule
from lmtrain.kline.tokenizer_module import TokenizerModule
from lmtrain.training.run_folder import Run

SETTINGS = ("seed=3", "data.val_ratio=0.2", "model.dropout=0.1")


@pytest.fixture(scope="module")
def both(candle_file, tmp_path_factory):
    return train_predictor(candle_file, tmp_path_factory.mktemp("both"), *SETTINGS)


def tokenizer_of(model):
    loaded = lmtrain.load(model)
    return weights_fingerprint(getattr(loaded, "tokenizer", loaded).network)


def test_one_command_trains_both_stages_on_the_same_data(both):
    stage = yaml.safe_load((both.path / "tokenizer/config.yaml").read_text())
    assert (stage["seed"], stage["data"]["val_ratio"], stage["data"]["lookback"]) == (3, 0.2, 12)
    assert (stage["model"]["width"], stage["model"]["dropout"], stage["trainer"]["max_steps"]) == (16, 0, 10)
    assert tokenizer_of(both) == tokenizer_of(both.path / "tokenizer") == tokenizer_of(both.path / "best_model")
    assert (both.path / "pictures/forecasts.png").exists()


def test_each_stage_has_its_own_budget(candle_file):
    run = train_predictor(candle_file, "run", "tokenizer_steps=3", "flops=2e7")
    assert Run(run.path / "tokenizer").results["step"] == 3
    assert 1 < run.results["step"] < 10


@pytest.mark.parametrize(
    ("module", "method"), [(TokenizerModule, "losses"), (PredictorModule, "losses"), (PredictorModule, "finish")]
)
def test_a_stop_in_any_stage_changes_nothing(both, candle_file, monkeypatch, module, method):
    original = getattr(module, method)
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match=r"continues the run in run$"):
        patch.setattr(module, method, lambda *given: signal.raise_signal(signal.SIGTERM) or original(*given))
        train_predictor(candle_file, "run", *SETTINGS)
    assert Run(Path("run")).results["status"] == "interrupted"
    run = train_predictor(candle_file, "run", *SETTINGS)
    torch.testing.assert_close(weights(run), weights(both), rtol=0, atol=0)
    assert run.results["forecasts"] == both.results["forecasts"]


@pytest.mark.slow
def test_both_stages_run_on_two_ranks(candle_file):
    run = train_predictor(candle_file, "run", "trainer.devices=2")
    assert all("Device: 2 x" in (folder / "train.log").read_text() for folder in (run.path, run.path / "tokenizer"))
    assert lmtrain.load(run).data["calibration"] == run.results["calibration"]


def test_a_named_tokenizer_stays_frozen_and_lends_its_window(candle_file, trained):
    overrides = ("debug=smoke", f"data.path={candle_file}", f"tokenizer={trained}", "run_dir=run")
    run = lmtrain.train("kline_predictor", *overrides)
    assert tokenizer_of(run) == tokenizer_of(trained)
    assert lmtrain.load(run).spec == lmtrain.load(trained).spec
    assert not (run.path / "tokenizer").exists()
    random_tokenizer().save_pretrained("other")
    with pytest.raises(UserError, match="the tokenizer's fingerprint was"):
        train_predictor(candle_file, "run", "model.layers=2", "tokenizer=other")


def test_a_fine_tune_keeps_its_own_tokenizer(both, candle_file):
    run = train_predictor(candle_file, "run", *SETTINGS, f"init_from={both.path / 'best_model'}")
    assert tokenizer_of(run) == tokenizer_of(both)
    assert run.results["fine_tune"]["before"] == pytest.approx(
        min(
            row["val/loss"]
            for row in torch.load(both.path / "checkpoints/last.ckpt")["callbacks"]["CheckpointCallback"]["rows"]
        )
    )


def test_another_tokenizer_is_reported(both, candle_file, trained, capsys):
    train_predictor(candle_file, "run", f"init_from={both}", f"tokenizer={trained}")
    assert (
        int(re.search(r"(\d+)% of the coarse tokens and \d+% of the fine ones changed", capsys.readouterr().err)[1])
        > 50
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["init_from=predictor"], "tokenizer=FOLDER"),
        (["init_from=predictor", "tokenizer=narrow"], "has 4 . 10 bits"),
        (["init_from=narrow"], "holds a kline_tokenizer"),
        (["tokenizer=predictor"], "is a kline_predictor"),
        (["model.width=12"], "multiple of 8"),
        (["tokenizer_steps=0"], "tokenizer_steps=0 is not allowed"),
    ],
)
def test_a_mistake_is_refused_before_either_stage(candle_file, overrides, message):
    random_predictor(layers=1).save_pretrained("predictor"), random_tokenizer(s1_bits=4).save_pretrained("narrow")
    with pytest.raises(UserError, match=message):
        train_predictor(candle_file, "run", *overrides)
    assert not Path("run").exists()


def test_other_experiments_take_no_tokenizer():
    with pytest.raises(UserError, match=r"Did you mean data\.tokenizer|no setting tokenizer"):
        lmtrain.train("transformer_lm", "tokenizer=x")


def test_out_of_memory_in_the_first_stage_gives_advice_that_resumes_the_whole_run(candle_file, monkeypatch):
    def hungry(module, batch, losses=TokenizerModule.losses):
        return torch.empty(1 << 55) if module.global_step == 2 and len(batch) > 8 else losses(module, batch)

    monkeypatch.setattr(TokenizerModule, "losses", hungry)
    settings = (
        f"data.path={candle_file}",
        *SHORT_WINDOWS,
        "data.val_limit=8",
        "tokenizer_steps=4",
        "trainer.max_steps=2",
    )
    with pytest.raises(UserError, match="Out of memory after step 2") as failure:
        lmtrain.train("kline_predictor", *settings)
    (folder,) = Path("runs/kline_predictor").iterdir()
    advice = shlex.split(str(failure.value).partition("resume with ")[2])
    assert advice == ["data.batch_size=8", "trainer.accumulate_grad_batches=2", f"run_dir={folder}"]

    run = lmtrain.train("kline_predictor", *settings, *advice)
    first_stage = (run.path / "tokenizer/train.log").read_text()
    assert "Continuing from step 2" in first_stage
    assert first_stage.count("4 steps of 24 windows") == 2
    assert "2 steps of 16 windows" in (run.path / "train.log").read_text()

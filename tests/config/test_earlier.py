"""A run resumes on the recipe that it began with."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from own_code import write_experiment
from samples import command, forget_revision, random_candles, save, weights

import lmtrain
from lmtrain import UserError, run
from lmtrain.config import identity
from lmtrain.kline.candles import time_columns, times
from lmtrain.training.run_folder import Run

FIRST_TEXT = ["model.init=random", "data.words=bounded"]
FIRST_RELEASE = {
    "transformer_lm": FIRST_TEXT,
    "transformer_mlm": FIRST_TEXT,
    "mor_lm": [*FIRST_TEXT, "data.context=256"],
    "kline_tokenizer": ["optim=muon", "model.layers=2"],
    "seq2seq": ["optim=muon", "optim.weight_decay=0.1", "schedule=hold_decay", "model.dropout=0.1", "data.copy=false"],
}
QUICK = ["debug=smoke", "data.val_limit=4", "trainer.max_steps=2"]
LONGER = [*QUICK[:2], "trainer.max_steps=4"]


def data_of(experiment, candle_file):
    return [f"data.path={candle_file}", "data.lookback=20"] * experiment.startswith("kline")


@pytest.mark.parametrize("experiment", FIRST_RELEASE)
def test_the_old_command_goes_on_as_the_old_recipe_would(experiment, candle_file):
    data, recipe = data_of(experiment, candle_file), FIRST_RELEASE[experiment]
    for folder in ("old", "spelt_out"):
        lmtrain.train(experiment, *data, *QUICK, *recipe, f"run_dir={folder}")
    with pytest.raises(UserError, match=r"optim|model\.init"):  # a run of today's is held to today's defaults
        lmtrain.train(experiment, *data, *LONGER, "run_dir=old")
    forget_revision(Run(Path("old")))
    resumed = lmtrain.train(experiment, *data, *LONGER, "run_dir=old")
    expected = lmtrain.train(experiment, *data, *LONGER, *recipe, "run_dir=spelt_out")
    torch.testing.assert_close(weights(resumed), weights(expected), rtol=0, atol=0)


def test_a_sweeps_job_keeps_its_old_recipe(candle_file):
    settings = *data_of("kline_tokenizer", candle_file), *QUICK
    old = lmtrain.train("kline_tokenizer", *settings, *FIRST_RELEASE["kline_tokenizer"], "run_dir=sweep/seed=0")
    forget_revision(old)
    ended = command("lmtrain.run", "-m", "experiment=kline_tokenizer", *settings, "seed=0,1", "run_dir=sweep")
    assert ended.returncode == 0, ended.stderr
    optimizers = [OmegaConf.load(f"sweep/seed={seed}/config.yaml").optim._target_ for seed in (0, 1)]
    assert optimizers == ["lmtrain.core.optim.muon", "lmtrain.core.optim.shampoo"]


def test_the_old_budget_holds_in_an_experiment_that_extends_ours(candle_file):
    write_experiment(
        "defaults: [kline_tokenizer]\nmodel: {width: 16, heads: 2, layers: 1}\nearly_stopping: {target: 1e9}"
    )
    settings = *data_of("kline_tokenizer", candle_file), "eval_every=1", "run_dir=old"
    lmtrain.train("mine", *settings, "optim=muon", "trainer.max_steps=2600", config_dir="configs")
    forget_revision(Run(Path("old")))
    ended = command("lmtrain.run", "--config-dir=configs", "experiment=mine", *settings)
    assert ended.returncode == 0, ended.stderr
    assert OmegaConf.load("old/config.yaml").trainer.max_steps == 2600


def test_a_predictor_that_was_stopped_in_its_first_stage_keeps_that_stages_recipe(monkeypatch):
    for name in ("old/run.json", "old/tokenizer/checkpoints/last.ckpt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text('{"format_version": 1}')
    assert identity.revision_of("old") == 1
    monkeypatch.setattr(run, "_train", lambda request: request)
    old, new = (run.compose_and_train(["experiment=kline_predictor", f"run_dir={name}"]) for name in ("old", "new"))
    assert old.values["tokenizer_steps"] == 1200 != new.values["tokenizer_steps"]
    assert old.stages["tokenizer"].values["optim"]["_target_"].endswith("muon")
    assert new.stages["tokenizer"].values["optim"]["_target_"].endswith("shampoo")


def test_an_old_run_on_tokyos_days_still_reads_them_in_utc(monkeypatch):
    days = pd.date_range("2010-01-04", periods=400, tz="Asia/Tokyo")
    settings = "kline_tokenizer", *QUICK, *data_of("kline", save(random_candles(400).assign(timestamps=days), "a.csv"))
    with monkeypatch.context() as patch:
        patch.setattr(time_columns, "read_times", lambda *arguments, keeps_dates: times.read_times(*arguments))
        old = lmtrain.train(*settings, *FIRST_RELEASE["kline_tokenizer"], "run_dir=old")
    forget_revision(old)
    assert lmtrain.load(old).evaluate()["mse"] == pytest.approx(old.metrics["test/mse"])
    extended = lmtrain.train(*settings, *LONGER, "run_dir=old")
    assert (extended.results["step"], lmtrain.load(extended).data["trained_on"][0][0]) == (4, "2010-01-03 15:00:00")

"""A run resumes on its own stored settings, whatever the defaults have become."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from own_code import train_mine, write_experiment
from samples import command, weights

import lmtrain
from lmtrain import UserError
from lmtrain.config.overrides import CONF
from lmtrain.core import optim

QUICK = ("debug=smoke", "data.lookback=12", "trainer.accelerator=cpu", "trainer.precision=32-true")


@pytest.fixture
def begin(candle_file):
    def train(*overrides, folder="run", experiment="kline_tokenizer"):
        return lmtrain.train(experiment, f"data.path={candle_file}", *QUICK, *overrides, f"run_dir={folder}")

    return train


@pytest.fixture
def change_default(tmp_path, monkeypatch):
    """Changes one line in a copy of conf/, as a later release would."""
    copy = shutil.copytree(CONF, tmp_path / "conf")

    def change(file, old, new):
        text = (copy / file).read_text()
        assert old in text
        (copy / file).write_text(text.replace(old, new))
        monkeypatch.setattr("lmtrain.run.CONF", copy)

    return change


def config(run):
    return OmegaConf.load(run.path / "config.yaml")


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("model/kline_tokenizer_small.yaml", "s1_bits: 10", "s1_bits: 4"),
        ("model/kline_tokenizer_small.yaml", "dropout: 0.0", "dropout: 0.0\ndecoder_layers: 1"),
        ("experiment/kline_tokenizer.yaml", "/schedule: hold_decay", "/schedule: cosine"),
        ("config.yaml", "seed: 0", "seed: 1"),
        ("debug/smoke.yaml", "batch_size: 4", "batch_size: 2"),
    ],
)
def test_a_changed_default_reaches_new_runs_alone(begin, change_default, file, old, new):
    begin(), begin(folder="unchanged")
    expected = begin("trainer.max_steps=12", folder="unchanged")
    change_default(file, old, new)
    torch.testing.assert_close(weights(begin("trainer.max_steps=12")), weights(expected), rtol=0, atol=0)
    assert begin("trainer.max_steps=12", folder="new").metrics != expected.metrics


def test_a_changed_default_of_a_signature_reaches_new_runs_alone(begin, monkeypatch):
    first = begin("optim=adamw", "~optim.weight_decay")
    adamw = optim.adamw.__wrapped__
    monkeypatch.setattr(adamw, "__defaults__", (*adamw.__defaults__[:3], 0.5))
    grown = begin("optim=adamw", "~optim.weight_decay", "trainer.max_steps=12")
    (group,) = torch.load(grown.last_checkpoint)["optimizer_states"][0]["param_groups"]
    assert (first.path, config(grown).optim.weight_decay, group["weight_decay"]) == (grown.path, 0.01, 0.01)


def test_the_folder_and_a_budget_are_enough_and_the_run_says_what_it_keeps(begin, capsys):
    begin("optim=adamw", "optim.lr=0.004")
    capsys.readouterr()
    grown = lmtrain.train("kline_tokenizer", "run_dir=run", "trainer.max_steps=12")
    assert (grown.results["step"], config(grown).optim.lr, config(grown).model.width) == (12, 0.004, 16)
    notice = next(line for line in capsys.readouterr().err.splitlines() if "keeps its own settings" in line)
    assert "debug=smoke" in notice and "optim=adamw optim.lr=0.004" in notice


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lr=0.5", "optim.lr was 0.004 and is now 0.5"),
        ("optim=muon", "optim._target_ was lmtrain.core.optim.adamw and is now lmtrain.core.optim.muon"),
        ("model=kline_tokenizer_base", "model.width was 16 and is now 256"),
        ("trainer.max_steps=5", "trainer.max_steps was 10 and is now 5"),
        ("model.decoder_layers=1", "model.decoder_layers was None and is now 1"),
    ],
)
def test_what_the_command_gives_must_agree_with_the_run(begin, override, message):
    before = begin("optim=adamw", "optim.lr=0.004").results
    with pytest.raises(UserError, match=message):
        lmtrain.train("kline_tokenizer", "run_dir=run", override)
    assert json.loads(Path("run/results.json").read_text()) == before


def test_another_experiment_is_refused(begin):
    begin()
    with pytest.raises(UserError, match="experiment was kline_tokenizer and is now seq2seq"):
        lmtrain.train("seq2seq", "run_dir=run")


def test_an_edit_to_a_users_yaml_is_refused_and_a_larger_budget_in_it_extends(candle_file):
    def train(rate, epochs):
        write_experiment(f"defaults: [kline_tokenizer]\noptim: {{lr: {rate}}}\nepochs: {epochs}\nmodel: {{layers: 1}}")
        return train_mine(f"data.path={candle_file}", "data.lookback=12", "run_dir=run")

    steps = train(0.01, 0.02).results["step"]
    with pytest.raises(UserError, match=r"optim\.lr was 0\.01 and is now 0\.02"):
        train(0.02, 0.02)
    assert train(0.01, 0.06).results["step"] > steps


def test_a_budget_in_another_unit_replaces_the_stored_one(begin):
    begin("trainer.max_steps=3")
    assert lmtrain.train("kline_tokenizer", "run_dir=run", "epochs=0.1").results["passes"] == pytest.approx(
        0.1, abs=0.01
    )


def test_a_runs_file_cannot_choose_what_is_imported(begin):
    plan = json.loads((begin().path / "run.json").read_text())
    plan["settings"]["optim"] = {"_target_": "os.mkdir", "path": "made"}
    Path("run/run.json").write_text(json.dumps(plan))
    with pytest.raises(UserError, match=r"names os\.mkdir, and this command does not"):
        begin("trainer.max_steps=12")
    assert not Path("made").exists()


def test_a_sweeps_job_keeps_its_own_settings(begin, candle_file):
    begin("optim=adamw", folder="sweep/seed=0")
    settings = "experiment=kline_tokenizer", f"data.path={candle_file}", *QUICK
    ended = command("lmtrain.run", "-m", *settings, "seed=0,1", "run_dir=sweep")
    assert ended.returncode == 0, ended.stderr
    first, second = (OmegaConf.load(f"sweep/seed={seed}/config.yaml").optim._target_ for seed in (0, 1))
    assert first == "lmtrain.core.optim.adamw" != second


def test_a_run_finds_its_data_and_its_base_model_from_another_folder(begin, candle_file, monkeypatch):
    shutil.copy(candle_file, "candles.csv")
    begin(folder="base/model")
    begin("data.path=candles.csv", "init_from=base/model")
    Path("other").mkdir()
    monkeypatch.chdir("other")
    assert lmtrain.train("kline_tokenizer", "run_dir=../run", "trainer.max_steps=12").results["step"] == 12


def test_a_group_that_is_chosen_anew_gets_its_tasks_defaults(begin, candle_file):
    """So a file with the same values is no change, also where a run has not stored which file it had."""
    command = "kline_tokenizer", "debug=smoke", f"data.path={candle_file}", f"init_from={begin(folder='base')}"
    first = lmtrain.train(*command, "run_dir=run")
    plan = json.loads(Path("run/run.json").read_text())
    del plan["choices"]["data"]
    Path("run/run.json").write_text(json.dumps(plan))
    assert lmtrain.train(*command, "data=kline", "run_dir=run").metrics == first.metrics

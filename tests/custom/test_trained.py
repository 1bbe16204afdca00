"""Opening the run of a user's own network."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from own_code import EXAMPLES, train_mine, write_experiment

import lmtrain
from lmtrain import UserError

EXAMPLE = EXAMPLES / "spirals"
STORED = Path(__file__).parents[1] / "stored/own_network"  # written by the first release


@pytest.fixture
def run():
    return lmtrain.train("spirals", "trainer.max_steps=20", "model.width=8", "run_dir=run", config_dir=EXAMPLE)


def test_every_stored_form_opens_and_scores_what_the_run_reported(run):
    exported = lmtrain.load(run, config_dir=EXAMPLE).export("exported")
    for form in (run, run.path / "best_model", exported):
        model = lmtrain.load(form, config_dir=EXAMPLE)
        assert model.evaluate()["loss"] == pytest.approx(run.metrics["val/loss"])
        assert model(torch.zeros(3, 2)).shape == (3, 2)
    with pytest.raises(UserError, match="config_dir="):
        lmtrain.load(run)


def test_the_commands_take_it(run, verb):
    status, out, err = verb("evaluate", run, "--config-dir", EXAMPLE)
    assert (status, json.loads(out)["accuracy"]) == (0, pytest.approx(run.metrics["val/accuracy"]))
    assert err.startswith("On the validation split")
    assert verb("export", run, "out", "--config-dir", EXAMPLE)[0] == 0


def test_it_is_fine_tuned(run):
    again = ("trainer.max_steps=5", f"init_from={run}")
    tuned = lmtrain.train("spirals", *again, "model.width=8", config_dir=EXAMPLE)
    assert tuned.results["fine_tune"]["before"] == pytest.approx(run.metrics["val/loss"])
    with pytest.raises(UserError, match=r"init_from has 0\.weight of shape"):
        lmtrain.train("spirals", *again, config_dir=EXAMPLE)


@pytest.mark.parametrize("form", ["", "best_model"])
def test_a_run_of_the_first_release_opens(form):
    expected = json.loads((STORED / "results.json").read_text())["metrics"]["val/loss"]
    assert lmtrain.load(STORED / form, config_dir=EXAMPLE).evaluate()["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"_target_": "os.system", "command": "touch sprung"}},
        {"model": {"_target_": "spirals.torch.save", "obj": 1, "f": "sprung"}},
        {"model": {"_target_": "spirals.network", "width": [{"_target_": "os.mkdir", "path": "sprung"}]}},
        {"data": {"_target_": "lmtrain.files.writing.write_text"}},
        {"module": "script.main"},
    ],
)
def test_a_models_files_cannot_choose_the_code_that_runs(run, change):
    configs = shutil.copytree(EXAMPLE, Path("configs"))
    (configs / "script.py").write_text("open('sprung', 'w')")
    folder = shutil.copytree(run.path / "best_model", configs / "model")  # where it could pass for a group of configs
    record = json.loads((folder / "lmtrain.json").read_text())
    (folder / "lmtrain.json").write_text(json.dumps(record | {"recipe": record["recipe"] | change}))
    (folder / "allow.yaml").write_text(json.dumps(change))
    with pytest.raises(UserError, match=r"no YAML file in .* names"):
        lmtrain.load(folder, config_dir=configs)
    assert not Path("sprung").exists()


def test_a_config_with_a_name_or_a_kind_like_ours_is_still_the_users_own():
    code = """
        class MyPredictorConfig(nn.Linear):
            kind = "kline_predictor"

            def __init__(self):
                super().__init__(2, 2)
                self.register_buffer("mask", torch.full((2,), -torch.inf))
    """
    yaml = "module: own.Classifier\nmodel: {_target_: own.MyPredictorConfig}\ndata: {_target_: own.Spirals}"
    write_experiment(yaml, code, "spirals")
    run = train_mine("trainer.max_steps=2")
    assert (run.results["parameters"], lmtrain.load(run, config_dir="configs").kind) == (6, "custom")


def test_a_module_may_hold_more_than_its_network_and_a_network_gets_its_settings_as_they_are():
    code = """
        from hydra.utils import instantiate

        def with_activation(activation: dict) -> nn.Module:
            return nn.Sequential(nn.Linear(2, 2), instantiate(activation))

        class Weighted(Classifier):
            def __init__(self, *arguments, seed):
                super().__init__(*arguments, seed)
                self.criterion = nn.CrossEntropyLoss(torch.ones(2))
    """
    yaml = "module: own.Weighted\nmodel: {_target_: own.with_activation, activation: {_target_: torch.nn.Tanh}}"
    write_experiment(yaml + "\ndata: {_target_: own.Spirals}", code, "spirals")
    run = train_mine("trainer.max_steps=2")
    assert lmtrain.load(run, config_dir="configs").evaluate()["loss"] == pytest.approx(run.metrics["val/loss"])

"""What earlier versions stored must still open. Mend the code, never these files."""

import json
import shutil
from pathlib import Path

import pytest

import lmtrain
from lmtrain.core.stored import FORMAT_VERSION
from lmtrain.tasks import TASKS

STORED = Path(__file__).parent / "stored"
ADDED_SINCE = {"kline_tokenizer": ["model.evenness=0"]}  # what a recipe has gained, switched off
each_run = pytest.mark.parametrize(
    "folder", sorted(STORED.glob("format*/*")), ids=lambda path: "/".join(path.parts[-2:])
)


def read(path):
    return json.loads(path.read_text())


def test_every_kind_is_stored_in_todays_format():
    assert {path.name for path in (STORED / f"format{FORMAT_VERSION}").iterdir()} == {
        kind for kind, task in TASKS.items() if task.config
    }


@each_run
@pytest.mark.parametrize("form", ["checkpoints/best.ckpt", "best_model"])
def test_a_stored_model_scores_as_it_did(folder, form, monkeypatch):
    monkeypatch.chdir(STORED)  # where the paths that it stored start
    expected = read(folder / "expected.json")
    scores = lmtrain.load(folder / form).evaluate(expected["path"] and STORED / expected["path"])
    numbers = {name: value for name, value in expected["scores"].items() if isinstance(value, int | float)}
    assert {name: scores[name] for name in numbers} == pytest.approx(numbers, rel=1e-3)


@each_run
def test_a_stored_run_can_be_extended(folder):
    plan = read(shutil.copytree(folder, Path("run")) / "run.json")
    settings = plan["identity"] | plan["batching"]["on_device"]
    overrides = [f"{name}={json.dumps(value)}" for name, value in settings.items() if "fingerprint" not in name]
    overrides.remove(f'experiment="{folder.name}"')
    overrides += [setting for setting in ADDED_SINCE.get(folder.name, ()) if setting.partition("=")[0] not in settings]
    path = read(folder / "expected.json")["path"]
    overrides += [f"data.path={STORED / path}"] if path else []
    overrides += [f"tokenizer={folder}"] * (folder.name == "kline_predictor")
    run = lmtrain.train(folder.name, *overrides, "run_dir=run", "trainer.max_steps=22")
    assert run.results["step"] == 22
    assert "Continuing from step 20" in (run.path / "train.log").read_text()

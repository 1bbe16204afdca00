"""What releases stored must open, score, resume and grow. Mend the code, never these files.

`stored/store.py` wrote each release's folder. `stored/format1/` has runs that were cleared of all but the best model.
"""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from own_code import EXAMPLES
from samples import weights

import lmtrain
from lmtrain import UserError
from lmtrain.tasks import TASKS
from lmtrain.training.run_folder import Run

STORED = Path(__file__).parent / "stored"
CASES = sorted(path.parent.relative_to(STORED).as_posix() for path in STORED.glob("[0-9]*/*/expected.json"))
CODE = {"spirals": EXAMPLES / "spirals", "moons": EXAMPLES / "lightning"}
MISREAD = ["39183b7/tokyo", "39183b7/pretrained"]  # dates a day early, and special tokens as text
FINISHED = [case for case in CASES if (STORED / case / "finished").exists()]
CLEARED = sorted(path.name for path in (STORED / "format1").iterdir())


@pytest.fixture(autouse=True)
def _beside_their_data(tmp_path):
    """The paths that the runs stored start from the folder of their data."""
    for path in STORED.iterdir():
        if path.is_file():
            shutil.copy(path, tmp_path)
    shutil.copytree(STORED / "llama", tmp_path / "llama")


def read(path):
    return json.loads(Path(path).read_text())


def copy(case):
    """Returns what was stored about the case. A predictor needs its tokenizer's run too."""
    for name in {case, case.replace("kline_predictor", "kline_tokenizer")}:
        shutil.copytree(STORED / name, name)
    return read(f"{case}/expected.json")


def train(expected, *overrides):
    return lmtrain.train(expected["experiment"], *overrides, config_dir=CODE.get(expected["experiment"]))


def assert_scores(found, expected, rel=1e-3):
    numbers = {name: value for name, value in expected.items() if isinstance(value, int | float)}
    assert {name: found[name] for name in numbers} == pytest.approx(numbers, rel=rel, abs=1e-6)


def test_every_kind_is_stored():
    assert {case.partition("/")[2] for case in FINISHED} >= TASKS.keys()


@pytest.mark.parametrize("case", FINISHED)
@pytest.mark.parametrize("form", ["checkpoints/best.ckpt", "best_model"])
def test_a_stored_model_scores_as_it_did(case, form):
    expected = copy(case)
    model = lmtrain.load(f"{case}/finished/{form}", config_dir=CODE.get(expected["experiment"]))
    if case == "39183b7/pretrained":  # its export could never find the held-out text again
        its_checkpoint = lmtrain.load(f"{case}/finished")
        assert_scores(model.evaluate("animals.txt"), its_checkpoint.evaluate("animals.txt"))
        model = its_checkpoint
    scores = model.evaluate()
    if case == "39183b7/kline_predictor":  # it was scored at other origins, which took no history from validation
        assert scores["origins"] > expected["scores"]["origins"] and scores["crps"] > 0
        return
    in_its_run = {name.partition("/")[2]: score for name, score in expected["metrics"].items()}
    assert_scores(scores, expected.get("scores", in_its_run))


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="without MKL, torch draws other dropout masks")
@pytest.mark.parametrize("case", [case for case in CASES if case not in MISREAD])
def test_the_old_command_ends_an_interrupted_run_as_its_release_would_have(case):
    expected = copy(case)
    run = train(expected, *expected["overrides"], f"run_dir={case}/interrupted")
    first_stage = run.path / "tokenizer" if case.endswith("first_stage") else run.path
    assert "Continuing from step 8" in (first_stage / "train.log").read_text()
    monitor = run.results["monitor"]
    is_exact = not case.endswith("lightning_module")
    assert run.metrics[monitor] == pytest.approx(expected["metrics"][monitor], rel=2e-3 if is_exact else 0.1)


@pytest.mark.parametrize("case", [case for case in FINISHED if case not in MISREAD])
def test_a_finished_run_grows_on_its_own_settings(case):
    expected = copy(case)
    before = read(f"{case}/finished/run.json")["identity"]
    over_the_yaml = ["debug=smoke"] if expected["experiment"] in CODE else []  # a user's own YAML counts as given
    run = train(expected, *over_the_yaml, f"run_dir={case}/finished", "trainer.max_steps=22")
    assert run.results["step"] == 22
    assert "Continuing from step 20" in (run.path / "train.log").read_text()
    assert read(run.path / "run.json")["identity"].items() >= before.items()


@pytest.mark.parametrize("case", FINISHED)
def test_the_old_command_of_a_finished_run_changes_nothing(case):
    expected = copy(case)
    command = *expected["overrides"], f"run_dir={case}/finished"
    if case in MISREAD:
        with pytest.raises(UserError, match=r"fingerprint was(.|\n)*init_from"):
            train(expected, *command)
    else:
        assert train(expected, *command).metrics == expected["metrics"]
    assert read(f"{case}/finished/run.json") == read(STORED / case / "finished/run.json")


@pytest.mark.parametrize("kind", CLEARED)
@pytest.mark.parametrize("form", ["checkpoints/best.ckpt", "best_model"])
def test_a_cleared_run_scores_as_it_did(kind, form):
    expected = read(STORED / "format1" / kind / "expected.json")
    model = lmtrain.load(STORED / "format1" / kind / form)
    if kind == "text_classifier":  # Its scores took in the training texts, which are left out if they can be found.
        model.data["path"] = "gone.csv"
        expected["scores"] = {
            name: one for name, one in expected["scores"].items() if not re.match("base|margin", name)
        }
    assert_scores(model.evaluate(expected["path"]), expected["scores"])


@pytest.mark.parametrize("kind", CLEARED)
def test_a_cleared_run_grows_once_it_is_told_where_its_data_is(kind):
    folder = STORED / "format1" / kind
    path = read(shutil.copytree(folder, Path("run")) / "expected.json")["path"]
    parts = [f"tokenizer={folder}"] if kind == "kline_predictor" else []
    run = lmtrain.train(kind, f"data.path={path or 'null'}", *parts, "run_dir=run", "trainer.max_steps=22")
    assert run.results["step"] == 22
    assert "Continuing from step 20" in (run.path / "train.log").read_text()


@pytest.mark.parametrize("release", ["39183b7", "587b27a"])
def test_stored_tokens_decode_as_new_ones_do(release):
    model = lmtrain.load(STORED / release / "kline_tokenizer/finished")
    stored = model.decode(STORED / release / "kline_tokenizer/tokens.csv")
    pd.testing.assert_frame_equal(stored, model.decode(model.encode("candles.csv")), rtol=1e-4)


@pytest.mark.parametrize("zone", [None, "UTC"], ids=["as it was trained", "as 587b27a extended it"])
def test_a_model_that_had_tokyos_dates_a_day_early_reads_new_data_rightly(zone):
    expected = copy("39183b7/tokyo")
    file = Path("39183b7/tokyo/finished/best_model/lmtrain.json")
    record = read(file)
    assert record["data"]["trained_on"][0][0] == "2020-01-05 15:00:00"
    record["data"]["hints"]["timezone"] = zone
    file.write_text(json.dumps(record))

    model = lmtrain.load(file.parent)
    assert_scores(model.evaluate(), expected["scores"])
    assert str(model.encode("tokyo.csv")["timestamps"][0]).startswith("2020-01-06 00:00")
    tuned = lmtrain.train("kline_tokenizer", "debug=smoke", "data.path=tokyo.csv", f"init_from={file.parent}")
    assert lmtrain.load(tuned).data["trained_on"][0][0] == "2020-01-06 00:00:00"


def test_a_fine_tune_that_took_special_tokens_for_text_starts_a_new_run():
    expected = copy("39183b7/pretrained")
    source = "39183b7/pretrained/finished"
    assert lmtrain.load(source).is_pretrained and lmtrain.load(f"{source}/best_model").is_pretrained
    run = train(expected, *expected["overrides"], f"init_from={source}", "run_dir=new")
    assert run.results["fine_tune"]["before"] == pytest.approx(expected["metrics"]["val/loss"], rel=0.02)
    assert weights(run).keys() == torch.load(f"{source}/checkpoints/best.ckpt")["state_dict"].keys()


@pytest.mark.parametrize("release", ["39183b7", "587b27a"])
def test_stored_forecast_scores_are_described_with_their_verdict_on_direction(release):
    folder = STORED / release / "kline_predictor/finished"
    metrics = Run(folder).results["forecasts"]
    assert "verdict" not in metrics
    assert "Direction: there is no clear difference" in lmtrain.load(folder).describe(metrics)

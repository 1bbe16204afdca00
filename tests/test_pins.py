"""Each experiment keeps its run ID and its loss curve. `pinning.py` says how to move a pin on purpose."""

import json
from pathlib import Path

import pytest
import torch
from pinning import PINS, default_run_id, loss_curve

EXPERIMENTS = sorted(path.stem for path in (Path(__file__).parents[1] / "conf/experiment").glob("*.yaml"))


def pin_of(experiment):
    return json.loads((PINS / f"{experiment}.json").read_text())


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_default_run_id_holds(experiment):
    pin = pin_of(experiment)
    assert default_run_id(experiment, pin["data"]) == pin["run_id"]


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="without MKL, torch draws other dropout masks")
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_loss_curve_holds(experiment):
    pin = pin_of(experiment)
    for name, curve in loss_curve(experiment, pin["data"] + pin["quicker"]).items():
        # CPUs differ in their rounding, which can also move the last of a pin's six decimals.
        assert curve == pytest.approx(pin["curve"][name], rel=2e-4, abs=1.5e-6)

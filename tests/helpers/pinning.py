"""Measures what `tests/pins/` holds for an experiment: its default run ID, and a short float32 loss curve.

A pin moves only with a deliberate change of recipe. To write the pin of a new or changed experiment:

    python tests/helpers/pinning.py NAME [overrides that name its data] [-- overrides that make its curve quicker]
"""

import json
import random
import sys
from contextlib import chdir, suppress
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pandas as pd
import torch
from lightning import Trainer

import lmtrain

PINS = Path(__file__).parents[1] / "pins"
SHORT = ("debug=smoke", "trainer.max_steps=6", "eval_every=2")
FLOAT32 = ("trainer.accelerator=cpu", "trainer.precision=32-true")


class _Enough(BaseException):
    """Ends a run once it has shown what is pinned."""


def write_text():
    """The sample text differs between Python versions, so the language models are pinned on this one."""
    rng = random.Random(0)
    words = ["".join("etaoinshrd"[int(10 * rng.random())] for _ in range(2 + number % 6)) for number in range(900)]
    lines = (" ".join(words[int(900 * rng.random() ** 2)] for _ in range(32)) for _ in range(150))
    Path("pinned.txt").write_text("\n".join(lines) + "\n")


def default_run_id(experiment, data):
    write_text()
    with mock.patch.object(Trainer, "fit", side_effect=_Enough), suppress(_Enough):
        lmtrain.train(experiment, *data)
    (folder,) = Path("runs", experiment).iterdir()
    return folder.name


def validate_unless_done(*arguments, validate=Trainer.validate, **options):
    """Skip the final scoring, which takes the longest. A first stage still needs its own."""
    if Path("curve/history.csv").exists():
        raise _Enough
    return validate(*arguments, **options)


def loss_curve(experiment, data):
    """The mean training loss between validations, and the monitored score at each."""
    write_text()
    with (
        mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", lambda: False),  # or Muon would use bf16
        mock.patch.object(Trainer, "validate", validate_unless_done),
        suppress(_Enough),
    ):
        lmtrain.train(experiment, *SHORT, *FLOAT32, *data, "run_dir=curve")
    history = pd.read_csv("curve/history.csv")
    return {"train": history.iloc[1:, 1].round(6).tolist(), "val": history.iloc[:, 2].round(6).tolist()}


if __name__ == "__main__":
    experiment, *data = takewhile("--".__ne__, sys.argv[1:])
    quicker = sys.argv[len(data) + 3 :]
    with TemporaryDirectory() as scratch, chdir(scratch):
        pin = {"data": data, "quicker": quicker, "run_id": default_run_id(experiment, data)}
        pin["curve"] = loss_curve(experiment, data + quicker)
    (PINS / f"{experiment}.json").write_text(json.dumps(pin) + "\n")

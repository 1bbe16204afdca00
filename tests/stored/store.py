"""Adds a tiny run of each kind in today's format, for later versions to open. It never replaces one.

python tests/stored/store.py                    # the kinds in RUNS
python tests/stored/store.py KIND [overrides]   # a new kind; a data.path starts from this folder
"""

import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import lmtrain
from lmtrain.core.stored import FORMAT_VERSION

CANDLES = ("data.path=candles.csv", "data.lookback=6", "data.horizon=1", "model.layers=1", "model.width=8")
TEXT = ("data.path=animals.txt", "data.context=16", "data.vocab_size=280", "model.width=8")
RUNS = {
    "kline_tokenizer": CANDLES,
    "kline_predictor": CANDLES,
    "kline_forecaster": (*CANDLES, "optim.lr=3e-2"),
    "transformer_lm": (*TEXT, "model.layers=1"),
    "transformer_lm_classic": (*TEXT, "model.layers=1", "data.mode=packed", "data.hub=null", "data.split=null"),
    "transformer_mlm": (*TEXT, "model.layers=1"),
    "mor_lm": (*TEXT, "model.recursions=2", "model.layers=4"),
    "text_classifier": (
        "data.path=sounds.csv",
        "data.vocab_size=280",
        "model.width=8",
        "model.heads=1",
        "model.layers=1",
    ),
    "seq2seq": ("data.path=numbers.tsv", "data.vocabulary=words", "model.width=8"),
}
TINY = ("debug=smoke", "trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.max_steps=20")
KEPT = ("run.json", "results.json", "checkpoints/best.ckpt", "best_model")


def few_bits(scratch):
    """A tokenizer that keeps a predictor's tables small."""
    bits = ("model.s1_bits=3", "model.s2_bits=3")
    return lmtrain.train("kline_tokenizer", *TINY, *CANDLES, *bits, f"run_dir={scratch}/tokenizer")


def store(kind, overrides, folder):
    with TemporaryDirectory() as scratch, mock.patch.dict(os.environ, XDG_CACHE_HOME=scratch):
        with mock.patch.object(Path, "absolute", lambda path: path):  # a run records where its data was
            given = [f"tokenizer={few_bits(scratch)}"] if kind == "kline_predictor" else []
            run = lmtrain.train(kind, *TINY, *overrides, *given, f"run_dir={scratch}/run")
        (folder / "checkpoints").mkdir(parents=True)
        for name in KEPT:
            shutil.move(run.path / name, folder / name)
    path = dict(override.split("=", 1) for override in overrides).get("data.path")
    (folder / "expected.json").write_text(json.dumps({"path": path, "scores": lmtrain.load(folder).evaluate(path)}))


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    for kind, overrides in ({sys.argv[1]: sys.argv[2:]} if sys.argv[1:] else RUNS).items():
        if not (folder := Path(f"format{FORMAT_VERSION}", kind)).exists():
            store(kind, overrides, folder)

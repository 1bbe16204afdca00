"""Stores tiny runs as the installed lmtrain writes them, for later releases to open. It never replaces one.

    python tests/stored/store.py RELEASE [CASE ...]

Each case gets a finished run, one that was interrupted, and the command and scores that belong to them.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from lightning import LightningModule

import lmtrain
from lmtrain.errors import Interrupted

TINY = ("debug=smoke", "trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.max_steps=20")
INTERRUPTED_AT = 7
WINDOWS = ("data.lookback=6", "data.horizon=1", "model.layers=1", "model.width=8")
CANDLES = ("data.path=candles.csv", *WINDOWS)
FEW_BITS = ("model.s1_bits=3", "model.s2_bits=3")
TEXT = ("data.path=animals.txt", "data.context=16", "data.vocab_size=280", "model.width=8")
LABELLED = ("data.path=sounds.csv", "data.vocab_size=280", "model.width=8", "model.heads=1", "model.layers=1")
CASES = {  # each one's experiment, and then its overrides
    "kline_tokenizer": ("kline_tokenizer", *CANDLES, *FEW_BITS),
    "kline_predictor": ("kline_predictor", *CANDLES, "tokenizer={release}/kline_tokenizer/finished"),
    "kline_forecaster": ("kline_forecaster", *CANDLES, "optim.lr=3e-2"),
    "transformer_lm": ("transformer_lm", *TEXT, "model.layers=1"),
    "transformer_lm_classic": (
        "transformer_lm_classic",
        *TEXT,
        *("model.layers=1", "data.mode=packed", "data.hub=null", "data.split=null"),
    ),
    "transformer_mlm": ("transformer_mlm", *TEXT, "model.layers=1"),
    "mor_lm": ("mor_lm", *TEXT, "model.recursions=2", "model.layers=4"),
    "text_classifier": ("text_classifier", *LABELLED),
    "seq2seq": ("seq2seq", "data.path=numbers.tsv", "data.vocabulary=words", "model.width=8"),
    "custom": ("spirals",),
    "lightning_module": ("moons",),
    "first_stage": ("kline_predictor", *CANDLES, "tokenizer_steps=10"),  # interrupted while its tokenizer trains
    "tokyo": ("kline_tokenizer", "data.path=tokyo.csv", *WINDOWS, *FEW_BITS),  # daily candles, east of Greenwich
    "pretrained": ("transformer_lm", "init_from=llama", "data.path=animals.txt", "data.context=16"),
    "lora": ("transformer_lm", "init_from=llama", "data.path=chats.jsonl", "lora.rank=2"),
}
CONFIG_DIRS = {"spirals": "spirals", "moons": "lightning"}  # in examples/
NEVER_READ = ("tensorboard", "pictures", "train.log", "*.lock", "interrupted/**/best_model")


def config_dir(experiment):
    return Path(__file__).parents[2] / "examples" / CONFIG_DIRS[experiment] if experiment in CONFIG_DIRS else None


def interrupt(module, *_):
    if module.global_step == INTERRUPTED_AT:
        signal.raise_signal(signal.SIGTERM)


def store(case, folder):
    experiment, *overrides = (part.format(release=folder.parent) for part in CASES[case])
    overrides, code = [*TINY, *overrides], config_dir(experiment)
    run = lmtrain.train(experiment, *overrides, f"run_dir={folder}/finished", config_dir=code)
    with mock.patch.object(LightningModule, "on_train_batch_start", interrupt), suppress(Interrupted):
        lmtrain.train(experiment, *overrides, f"run_dir={folder}/interrupted", config_dir=code)
    expected = {"experiment": experiment, "overrides": overrides, "metrics": run.metrics}
    if case == "first_stage":  # its tables of 1,024 rows are large, and it is stored for the interruption alone
        shutil.rmtree(run.path)
    elif not code:
        expected["scores"] = lmtrain.load(run).evaluate()
    if case == "kline_tokenizer":
        lmtrain.load(run).encode("candles.csv").to_csv(folder / "tokens.csv", index=False)
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for path in [path for pattern in NEVER_READ for path in folder.rglob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    release, *cases = sys.argv[1:]
    os.chdir(Path(__file__).parent)
    torch.set_num_threads(1)
    with (
        TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=cache),
        mock.patch.object(Path, "absolute", lambda path: path),  # a run records where its data was
    ):
        for case in cases or CASES:
            if not Path(release, case).exists():
                store(case, Path(release, case))

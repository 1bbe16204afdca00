"""A survey of files that people really have, each with its right reading."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest
from parallel import read

from lmtrain.kline import read_candles
from lmtrain.text.corpus.readers import read_documents

FOLDER = Path(os.environ.get("LMTRAIN_TEST_DATA", "missing"), "ordinary-files").absolute()
EXPECTED = json.loads((FOLDER / "expected.json").read_bytes()) if FOLDER.is_dir() else {}
if EXPECTED:
    HARD = json.loads((FOLDER / "../hard-cases/expected.json").read_bytes())
    EXPECTED |= {
        f"../hard-cases/{name}": one for name, one in HARD.items() if one["reader"] in ("candles", "pairs", "text")
    }


def examples(reader):
    return pytest.mark.parametrize("name", [name for name, one in EXPECTED.items() if one["reader"] == reader])


@examples("candles")
def test_candles(name):
    expected = EXPECTED[name]
    candles = read_candles(FOLDER / name, **expected["options"])
    assert len(candles) == expected["rows"]
    symbols = [one if isinstance(one, str) else ".".join(one) for one in expected["symbols"]]
    assert list(candles["symbol"].unique()) == symbols
    for place, (time, *numbers) in ((0, expected["first"]), (-1, expected["last"])):
        assert list(candles.iloc[place, 1:7]) == [pd.Timestamp(time), *numbers]


@examples("text")
def test_text(name):
    text = "\n".join(map("".join, read_documents(FOLDER / name, "text", None)))
    assert [part for part in EXPECTED[name]["must"] if part not in text] == []
    assert [part for part in EXPECTED[name]["must_not"] if part in text] == []


@examples("pairs")
def test_pairs(name):
    expected = EXPECTED[name]
    pairs = read(FOLDER / name, *map(expected["options"].get, ("source_lang", "target_lang")))["train"]
    assert [len(pairs), list(pairs[0]), list(pairs[-1])] == [expected[key] for key in ("count", "first", "last")]

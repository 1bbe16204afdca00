"""Every flag that `inspect` accepts works for a kind of file, or is refused by name."""

import json
from pathlib import Path

import pytest
from dialects import rounded_candles
from texts import sentences, write
from typer.main import get_command

from lmtrain.cli.common import app

# A value for each flag, and the kinds that take it.
FLAGS = {
    "--encoding": (["utf-8"], {"candles", "text", "labels", "pairs"}),
    "--columns": (["close=close"], {"candles"}),
    "--date-order": (["ymd"], {"candles"}),
    "--decimal": (["point"], {"candles"}),
    "--symbol": (["A"], {"candles"}),
    "--timezone": (["UTC"], {"candles"}),
    "--adjust": ([], {"candles"}),
    "--splits": (["splits.csv"], {"candles"}),
    "--text-column": (["de"], {"text", "labels"}),
    "--label-column": (["en"], {"labels"}),
    "--source-lang": (["de"], {"pairs"}),
    "--target-lang": (["en"], {"pairs"}),
    "--ref": (["a.csv"], {"pairs"}),
}
OF_CHATS = ("--model", "--chat-template", "--context")  # tests/text/chat tries them on conversations


@pytest.mark.parametrize("kind", ["candles", "text", "labels", "pairs"])
def test_each_flag_works_or_is_refused_by_name(verb, kind):
    table = rounded_candles(5).assign(text=sentences(5), de="a b", en="c d", label="a", adj_close=1.5)
    assert not verb("inspect", write("a.csv", table.to_csv(index=False)), "--as", kind)[0]
    write("splits.csv", "symbol,date,ratio")
    flags = {option.opts[0] for option in get_command(app).commands["inspect"].params}
    for flag in sorted(flags - {"file", "--output", "--as", *OF_CHATS}):
        value, kinds = FLAGS[flag]
        status = verb("inspect", "a.csv", "--as", kind, flag, *value)[0]
        assert not status if kind in kinds else f"{flag} is not for {kind}" in status


@pytest.mark.parametrize("flag", OF_CHATS)
def test_the_flags_of_chats_are_refused_for_other_kinds(verb, flag):
    assert f"{flag} is not for pairs" in verb("inspect", "a.csv", "--as", "pairs", flag, 8)[0]


def test_ref_names_the_other_side(verb):
    command = "inspect", write("news", ["ja"]), "--as", "pairs", "--ref", write("answers", ["yes"])
    assert not verb(*command, "-o", "a.jsonl")[0]
    assert json.loads(Path("a.jsonl").read_text()) == {"source": "ja", "target": "yes"}
    assert "would overwrite the input" in verb(*command, "-o", "answers")[0]
    assert "Leave out --source-lang" in verb(*command, "--source-lang", "de")[0]

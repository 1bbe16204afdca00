import gzip
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from chats import turns, write_chats
from markets import later
from pandas.testing import assert_frame_equal
from samples import random_candles, save, smoke_overrides
from texts import write

from lmtrain.kline import read_candles

LOADERS = {
    ".csv": pd.read_csv,
    ".TSV": lambda path: pd.read_csv(path, sep="\t"),
    ".parquet": pd.read_parquet,
    ".feather": pd.read_feather,
    ".json": lambda path: pd.DataFrame(json.loads(Path(path).read_bytes())),
    ".jsonl.gz": lambda path: pd.DataFrame(map(json.loads, gzip.decompress(Path(path).read_bytes()).splitlines())),
    ".xlsx": lambda path: pd.read_excel(path, engine="openpyxl"),
    ".csv.zst": read_candles,
    ".csv.xz": pd.read_csv,
}


@pytest.fixture
def candles():
    return save(random_candles(20), Path("in.csv"))


@pytest.mark.parametrize("suffix", LOADERS)
@pytest.mark.parametrize("zone", [None, "UTC"])
def test_the_suffix_picks_the_format_and_the_table_reads_back(verb, suffix, zone):
    table = pd.concat([random_candles(20, "=1+1"), random_candles(20, "{=A1}"), random_candles(20, "007")])
    save(table.assign(timestamps=table["timestamps"].dt.tz_localize(zone)), Path("in.csv"))
    assert verb("inspect", "in.csv", "-o", f"out{suffix}")[0] == 0
    assert LOADERS[suffix](f"out{suffix}").shape == (60, 8)
    assert_frame_equal(read_candles(f"out{suffix}"), read_candles("in.csv"), check_exact=suffix != ".xlsx")
    if suffix == ".xlsx":
        assert {cell.data_type for cell in openpyxl.load_workbook("out.xlsx").active["A"]} == {"s"}


@pytest.mark.parametrize("suffix", [".parquet", ".json", ".xlsx"])
def test_tokens_decode_from_any_format(verb, trained, candles, suffix):
    for name in ("tokens.csv", f"tokens{suffix}"):
        assert verb("encode", trained, candles, "-o", name)[0] == 0
        assert verb("decode", trained, name, "-o", f"{name}.csv")[0] == 0
    assert_frame_equal(pd.read_csv(f"tokens{suffix}.csv"), pd.read_csv("tokens.csv.csv"))


def test_a_dash_is_standard_output_and_holds_the_table_alone(verb, candles):
    verb("inspect", candles, "-o", "out")
    status, out, err = verb("inspect", candles, "-o", "-")
    assert (status, out, Path("-").exists()) == (0, Path("out").read_text(), False)
    assert "Candles: 20." in err


def test_an_output_follows_a_link_keeps_its_mode_and_respects_read_only(verb, candles):
    Path(write("real.csv", "old")).chmod(0o640)
    Path("link.csv").symlink_to("real.csv")
    verb("inspect", candles, "-o", "link.csv")
    assert (Path("link.csv").is_symlink(), Path("real.csv").stat().st_mode & 0o777) == (True, 0o640)
    assert len(pd.read_csv("real.csv")) == 20
    Path(write("kept.csv", "old")).chmod(0o444)
    assert "read-only" in verb("inspect", candles, "-o", "kept.csv")[0]
    assert "cannot be written in that format" in verb("inspect", candles, "-o", "a.xls")[0]
    assert Path("kept.csv").read_text() == "old"


def test_an_output_streams_into_a_pipe(verb, candles):
    os.mkfifo(pipe := Path("pipe.jsonl"))
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_text)
        assert verb("inspect", candles, "-o", pipe)[0] == 0
    assert (len(received.result().splitlines()), pipe.is_fifo()) == (20, True)


def test_no_output_overwrites_an_input_the_model_or_another_output(verb, forecaster_run):
    shutil.copytree(forecaster_run, "run")
    save(later(), Path("new.csv"))
    write("times.txt", "2030-01-02")
    Path("link.csv").symlink_to("out.csv")
    for options, message in [
        (["--times", "times.txt", "-o", "times.txt"], "would overwrite"),
        (["-o", "run/checkpoints/best.ckpt"], "would overwrite"),
        (["--paths-output", "run/best_model/config.json"], "would overwrite"),
        (["-o", "out.csv", "--paths-output", "link.csv"], "Two outputs"),
        (["-o", "a.png", "--plot", "a.png"], "Two outputs"),
        (["--paths-output", "-"], "Both tables"),
    ]:
        assert message in verb("forecast", "run", "new.csv", *options)[0]
    assert verb("forecast", "run", "new.csv", "-o", "run/today.csv")[0] == 0
    assert verb("forecast", "run", "new.csv", "-o", "run/today.csv")[0] == 0


def test_a_forecast_in_the_datas_folder_is_not_read_as_candles(verb, forecaster_run):
    Path("data").mkdir()
    before = read_candles(save(later(), Path("data/new.csv")))
    for _ in range(2):
        assert verb("forecast", forecaster_run, "data", "-o", "data/f.csv", "--paths-output", "data/p.parquet")[0] == 0
        assert_frame_equal(read_candles("data"), before)
    assert "Skipped 2 tables of forecasts" in verb("inspect", "data")[1]
    assert "not real candles" in verb("inspect", "data/f.csv")[1]
    assert "would overwrite" in verb("forecast", forecaster_run, "data", "-o", "data/new.csv")[0]


def run_into_a_closed_pipe(module, *arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        line = [sys.executable, "-m", module, *map(str, arguments)]
        return subprocess.run(line, stdout=pipe, stderr=pipe, timeout=200).returncode


def test_a_closed_pipe_fails_no_command(candles):
    assert run_into_a_closed_pipe("lmtrain", "inspect", candles, "-o", "-") == 0
    assert run_into_a_closed_pipe("lmtrain", "inspect", candles, "-o", "out.csv") == 0
    assert len(pd.read_csv("out.csv")) == 20


@pytest.mark.slow
def test_a_closed_pipe_fails_no_run(candle_file):
    assert (
        run_into_a_closed_pipe("lmtrain.run", "experiment=kline_tokenizer", *smoke_overrides(candle_file, "run")) == 0
    )
    assert Path("run/best_model/config.json").exists()


def lines_in(path):
    return [*map(json.loads, Path(path).read_text("utf-8").splitlines())]


def test_inspect_shows_and_writes_text(verb):
    write("data/a.csv", ["id,text", "1,süß \x1b[2J", "2,", "3,two"])
    write("data/b.png", "")
    status, out, err = verb("inspect", "data", "--as", "text", "-o", "out.jsonl")
    assert (status, lines_in("out.jsonl")) == (0, [{"text": "süß \x1b[2J"}, {"text": "two"}])
    assert "1: süß \\x1b[2J\n  2: two\nDocuments: 2. Characters: 11. Dropped as empty: 1." in out
    assert "left out: 1 .png" in err
    verb("inspect", write_chats("chats.jsonl", [turns("Hi", "Yes?")]), "--as", "text", "-o", "out.jsonl")
    assert lines_in("out.jsonl") == [
        {"text": "user: Hi\nassistant: Yes?", "messages": turns("Hi", "Yes?"), "tools": None}
    ]
    assert "would overwrite" in verb("inspect", "data", "--as", "text", "-o", "data/a.csv")[0]


def test_inspect_shows_and_writes_pairs(verb):
    write("a.de", ["ja", "", "=nein"])
    write("a.en", ["yes", "so", "no"])
    status, out, _ = verb("inspect", "a", "--as", "pairs", "--source-lang", "en", "-o", "out.jsonl")
    assert lines_in("out.jsonl") == [{"source": "yes", "target": "ja"}, {"source": "no", "target": "=nein"}]
    assert (status, out.splitlines()[::5]) == (0, ["a: en -> de", "Pairs: 2. Dropped for a blank side: 1."])
    verb("inspect", "a", "--as", "pairs", "-o", "out.csv")
    assert Path("out.csv").read_text().splitlines()[-1] == "'=nein,no"
    assert "give --as pairs" in verb("inspect", "a", "--source-lang", "en")[0]
    for source in ("a", "a.de"):
        assert "would overwrite" in verb("inspect", source, "--as", "pairs", "-o", "a.en")[0]


def test_commands_of_plain_text_write_a_table_when_the_suffix_asks(verb, language_model, masked_model):
    greedy = "generate", language_model, "the", "--temperature", 0, "--max-tokens", 5
    verb(*greedy, "-o", "out.parquet")
    assert pd.read_parquet("out.parquet").to_dict("records") == [
        {"prompt": "the", "completion": verb(*greedy)[1].removeprefix("the")[:-1]}
    ]
    verb("fill", masked_model, "the <mask>", "-o", "out.json")
    assert json.loads(Path("out.json").read_text()) == [
        {"text": "the <mask>", "filled": verb("fill", masked_model, "the <mask>")[1][:-1]}
    ]

"""Input past a stated limit is refused in words, and within a cap on memory and on time."""

import bz2
import gzip
import json
import resource
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from chats import pretrained
from samples import smoke_overrides
from texts import write

import lmtrain
from lmtrain import UserError
from lmtrain.core.weights import weights_fingerprint
from lmtrain.files.text import split_at

STORED = Path(__file__).parent / "stored/format1"
DEEP, DIGITS = "[" * 5000 + "]" * 5000, "9" * 5000


@contextmanager
def capped(megabytes=700, seconds=30):
    """Let this process take only so much more memory and processor time. Only Linux can."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's limits")

    def fail(*_):
        raise TimeoutError

    held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limits, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGVTALRM, fail)
    resource.setrlimit(resource.RLIMIT_DATA, (held + megabytes * 10**6, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


@pytest.mark.parametrize("kind", ["candles", "text", "pairs"])
def test_a_small_file_that_unpacks_to_gigabytes_is_refused(verb, kind):
    row = b"2024-01-02 09:30:00,10.5,12.5,9.5,11.5,100\n"
    Path("line.txt.gz").write_bytes(gzip.compress(b"a" * 10**7) * 300)
    Path("line.json.bz2").write_bytes(bz2.compress(b"[" + b" " * 10**6) * 3000)
    with zipfile.ZipFile("rows.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows.csv", row * 1_300_000)
    for name in ("line.txt.gz", "line.json.bz2", "rows.zip"):
        with capped():
            assert "which is the limit" in verb("inspect", name, "--as", kind)[0]


def test_a_long_line_takes_linear_time_up_to_its_limit():
    with capped():
        assert [len(line) for line in split_at("\n", ["a" * 100] * 400_000)] == [4 * 10**7]
        with pytest.raises(UserError, match="line of over 50,000,000 characters"):
            list(split_at("\n", iter(lambda: "a" * 10**6, "")))


@pytest.mark.parametrize("kind", ["candles", "text", "pairs"])
@pytest.mark.parametrize("value", [DEEP, DIGITS, "[" * 900 + "]" * 900], ids=["deep", "digits", "nearly"])
def test_absurd_json_is_refused(verb, kind, value):
    for rows in (1, 2):
        write("a.jsonl", [f'{{"text": {value}, "de": {value}, "en": "a"}}'] * rows)
        assert verb("inspect", "a.jsonl", "--as", kind)[0].startswith("Error: ")


def sizes_in(config):
    return [name for name, value in config.items() if type(value) is int and not name.endswith("_id")]


@pytest.mark.parametrize("kind", [*sorted(path.name for path in STORED.iterdir()), "gpt2"])
def test_no_size_in_a_config_is_allocated_unchecked(kind):
    folder = pretrained(model_type=kind) if kind == "gpt2" else Path(shutil.copytree(STORED / kind / "best_model", "m"))
    lmtrain.load(folder)
    config, refused = json.loads((folder / "config.json").read_text()), 0
    for name in sizes_in(config):
        for size in (2**16, 2**31):
            write(folder / "config.json", json.dumps(config | {name: size}))
            with capped():
                try:
                    lmtrain.load(folder)
                except UserError as error:
                    assert not isinstance(error.__cause__, MemoryError | TimeoutError), name
                    assert "allocate" not in str(error), name
                    refused += 1
    assert refused >= 4
    write(folder / "config.json", json.dumps(config)[:-1] + f', "more": {DEEP}}}')
    with pytest.raises(UserError, match=r"config\.json"):
        lmtrain.load(folder)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("~seed", "seed is missing"),
        ("~data", "needs a module"),
        ("~optim", "optim"),
        ("~trainer", "is missing"),
        ("~trainer.max_steps", "max_steps is missing"),
        ("module=null", "module"),
        ("model._target_=3", "Cannot import 3"),
        ("early_stopping=3", "early_stopping"),
        ("callbacks=3", "callbacks"),
        ("init_from=${NOWHERE}", "no model"),
        (f"seed={10**30}", "seed"),
        pytest.param(f"seed={DIGITS}", "too many digits", id="digits"),
        pytest.param(f"seed={DEEP}", "nested too deeply", id="deep"),
        ("run_dir=${NOWHERE}/a", "not set in the environment"),
    ],
)
def test_an_absurd_setting_is_refused(candle_file, override, message):
    with pytest.raises(UserError, match=message):
        lmtrain.train("kline_tokenizer", f"data.path={candle_file}", "debug=smoke", override)


@pytest.mark.parametrize("value", [DEEP, DIGITS, "[" * 200 + "]" * 200], ids=["deep", "digits", "nearly"])
def test_absurd_yaml_is_refused(verb, value):
    write("mine/experiment/a.yaml", f"seed: {value}")
    with pytest.raises(UserError, match=r"a\.yaml"):
        lmtrain.train("a", config_dir="mine")
    assert "a.yaml" in verb("kronos", "mine/experiment/a.yaml")[0]


def test_a_variable_in_run_dir_is_filled_in(candle_file, monkeypatch, tmp_path):
    monkeypatch.setenv("PLACE", str(tmp_path))
    lmtrain.train("kline_tokenizer", *smoke_overrides(candle_file, "${PLACE}/run"))
    assert Path("run/results.json").exists()


def test_a_variable_in_a_first_stages_model_is_filled_in(candle_file, trained, monkeypatch):
    monkeypatch.setenv("PLACE", str(trained.path))
    settings = "debug=smoke", f"data.path={candle_file}", "tokenizer=${PLACE}/best_model", "trainer.max_steps=1"
    used = lmtrain.load(lmtrain.train("kline_predictor", *settings)).tokenizer
    assert weights_fingerprint(used.network) == weights_fingerprint(lmtrain.load(trained).network)


@pytest.mark.parametrize(("module", "library"), [("lmtrain.run", "hydra"), ("lmtrain", "typer")])
def test_ctrl_c_during_an_import_ends_without_a_traceback(module, library):
    write(
        f"{library}.py", "import signal\ntry:\n    signal.raise_signal(2)\nexcept BaseException:\n    raise ImportError"
    )
    done = subprocess.run([sys.executable, "-m", module], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")

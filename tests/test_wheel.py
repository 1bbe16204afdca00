"""What a new user does: install the wheel, and type the README's commands in another folder."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from parallel import reversed_numbers, write_aligned
from samples import random_candles, save
from texts import sentences, write

ROOT = Path(__file__).parents[1]
DEFAULTS = (
    "kline_forecaster",
    "kline_tokenizer",
    "kline_predictor",
    "transformer_lm",
    "transformer_mlm",
    "mor_lm",
    "seq2seq",
    "text_classifier",
)
SMOKE = ["debug=smoke", "trainer.max_steps=2"]
# Each command gets a process of its own, forked so that all share the seconds of importing Lightning.
SHELL = """
import gc, json, multiprocessing, runpy, sys
import lightning, lmtrain, pandas
gc.freeze()
assert lmtrain.__file__.startswith(sys.argv[1]), lmtrain.__file__
for sys.argv in json.loads(sys.argv[2]):
    process = multiprocessing.get_context("fork").Process(target=runpy.run_module, args=(sys.argv[0], {}, "__main__"))
    process.start()
    process.join()
    assert process.exitcode == 0, sys.argv
"""


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))


def readme_commands():
    for words in (shlex.split(line, comments=True) for line in blocks("bash").splitlines() if line):
        if words[:3] == ["python", "-m", "lmtrain.run"]:
            yield [*words[2:], *SMOKE]
        elif words[0] == "lmtrain":
            yield words
        else:
            assert words[0] in ("make", "source"), words


def test_the_wheel_runs_every_default_and_the_readme(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "-t", site, wheel], check=True)
    assert (site / "bin/lmtrain").exists()

    save(random_candles(800), "candles.csv")
    write("plays.txt", sentences(300))
    write_aligned("corpus", reversed_numbers(300))
    write("tickets.csv", ["text,category", *(f"{text},{text.split()[1]}" for text in sentences(300))])
    write("news.de", ["eins zwei", "", "drei"])
    write("example.py", re.sub(r"(lmtrain\.train\(.*?)\)", r"\1, 'debug=smoke')", blocks("python")))
    commands = [["lmtrain.run", f"experiment={name}", *SMOKE, f"run_dir=defaults/{name}"] for name in DEFAULTS]
    commands += [*readme_commands(), ["example"]]
    line = [sys.executable, "-c", SHELL, site, json.dumps(commands)]
    done = subprocess.run(line, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    assert {path.parts[1] for path in Path("defaults").glob("*/best_model/README.md")} == {*DEFAULTS}
    assert len(Path("news.en").read_text().splitlines()) == 3
    assert Path("forecast.png").stat().st_size

"""A user's folder of experiments and code, written by a test."""

import textwrap
from pathlib import Path

import lmtrain

EXAMPLES = Path(__file__).parents[2] / "examples"


def write_experiment(yaml, code="", example=None):
    """The experiment `mine`, and its code as `own`, after that of an example if one is named."""
    Path("configs/experiment").mkdir(parents=True, exist_ok=True)
    Path("configs/experiment/mine.yaml").write_text("# @package _global_\n" + textwrap.dedent(yaml))
    start = next((EXAMPLES / example).glob("*.py")).read_text() if example else ""
    Path("configs/own.py").write_text(start + "\n" + textwrap.dedent(code))


def train_mine(*overrides):
    return lmtrain.train("mine", *overrides, config_dir="configs")

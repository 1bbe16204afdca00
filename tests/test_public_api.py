"""What docs/python.md lists has a real signature and a full docstring, and the commands offer the same options."""

import inspect
import pkgutil
import re
from dataclasses import fields
from pathlib import Path

import pytest
import typer

import lmtrain
from lmtrain.cli.common import app
from lmtrain.kline import read_candles
from lmtrain.kline.candles import Hints
from lmtrain.kline.forecasting import futures
from lmtrain.kline.trained import ReadingOptions
from lmtrain.tasks import TASKS

PAGE = (Path(__file__).parents[1] / "docs/python.md").read_text()
TRAINED = sorted({pkgutil.resolve_name(task.trained) for task in TASKS.values()}, key=str)
LISTED = set(re.findall(r"`(\w+)\(", PAGE)) - {"describe"}
VERBS = {getattr(model, name) for model in TRAINED for name in LISTED if hasattr(model, name)}


@pytest.mark.parametrize(
    "function",
    [lmtrain.train, lmtrain.load, read_candles, *sorted(VERBS, key=lambda verb: verb.__qualname__)],
    ids=lambda one: one.__qualname__,
)
def test_a_public_function_names_and_explains_each_argument(function):
    arguments, text = inspect.signature(function).parameters, inspect.getdoc(function)
    assert all(argument.kind is not argument.VAR_KEYWORD for argument in arguments.values())
    explained = " ".join(
        re.findall(r"^    ([\w, ]+):", text.partition("Args:")[2].partition("Returns:")[0], re.MULTILINE)
    )
    assert set(re.findall(r"\w+", explained)) == arguments.keys() - {"self"}
    assert "Returns:" in text
    assert ">>>" in text.partition("Example:")[2]


@pytest.mark.parametrize("model", TRAINED, ids=lambda model: model.__name__)
def test_each_option_of_a_method_is_a_flag_of_its_command(model):
    """But for `decode`, whose command reads only the files that `encode` wrote."""
    for name, command in typer.main.get_command(app).commands.items():
        if name != "decode" and hasattr(model, name):
            options = list(inspect.signature(getattr(model, name)).parameters)[2:]  # after self and the input
            assert set(options) <= {parameter.name for parameter in command.params}


@pytest.mark.parametrize(
    ("keywords", "options"), [(futures.SamplingOptions, futures.Sampling), (ReadingOptions, Hints)]
)
def test_shared_keywords_are_the_fields_of_their_options(keywords, options):
    of_training = {"repair", "covariates"}
    assert keywords.__annotations__.keys() == {field.name for field in fields(options)} - of_training

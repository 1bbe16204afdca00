"""What programs and checkpoints rely on keeps its name, and its arguments keep their names and order."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import typer

import lmtrain
from lmtrain.cli.common import app

HERE = Path(__file__).parent
LINES = (HERE / "pins/released_names.txt").read_text().splitlines()


def find(name):
    """`kind: verb` is a verb of what `lmtrain.load` returns for that kind."""
    kind, _, verb = name.partition(": ")
    return getattr(lmtrain.load(HERE / "stored/format1" / kind), verb) if verb else pkgutil.resolve_name(name)


@pytest.mark.parametrize(
    "line", [line for line in LINES if not line.startswith(("#", "lmtrain "))], ids=lambda line: line[:50]
)
def test_a_released_name_takes_its_arguments(line):
    name, _, arguments = line.partition("(")
    found = find(name)
    if arguments:
        positional, keywords = (re.findall(r"\w+", part) for part in arguments.partition("*")[::2])
        signature = inspect.signature(found)
        instance = ["self"] * ("self" in signature.parameters)
        assert list(signature.parameters)[: len(instance + positional)] == instance + positional
        signature.bind(*instance, *positional, **dict.fromkeys(keywords))


@pytest.mark.parametrize(
    "line", [line for line in LINES if line.startswith("lmtrain ")], ids=lambda line: line.split()[1]
)
def test_a_released_verb_takes_its_arguments_and_flags(line):
    _, verb, *words = line.split()
    parameters = typer.main.get_command(app).commands[verb].params
    arguments = [parameter.name.upper() for parameter in parameters if parameter.param_type_name == "argument"]
    assert arguments == [word for word in words if word.isupper()]
    assert {flag for parameter in parameters for flag in parameter.opts} >= {word for word in words if word[0] == "-"}


def test_a_run_has_its_released_attributes(trained):
    assert trained.metrics == trained.results["metrics"]
    assert Path(trained) == trained.path

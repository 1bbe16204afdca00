"""Writes docs/reference.md from the code: python tests/helpers/reference.py"""

import dataclasses
import inspect
import json
import types
import typing
from collections import defaultdict
from pathlib import Path

import hydra
import typer

from lmtrain import run
from lmtrain.cli.common import app
from lmtrain.config.overrides import CONF, choices
from lmtrain.config.resolve import resolve_settings
from lmtrain.config.settings import SECTIONS
from lmtrain.config.trainer import EarlyStopping, resolve_hardware
from lmtrain.config.validation import TopLevel, find_task, validate_settings
from lmtrain.core.settings import Count, flatten, import_target, parameters

PAGE = Path(__file__).parents[2] / "docs/reference.md"
INTRODUCTION = """# Reference

Every experiment's settings and every command's flags. `python tests/helpers/reference.py` writes this page from the
code, and a test holds it to that. [Training](training.md) and each model's page say what the settings mean.

The defaults are those of training from nothing. `init_from` and conversations bring others. A dash marks a setting that
the experiment does not have, and "sized" one that [follows the budget and the text](language-models.md#sizes).
`trainer.` also takes most other arguments of Lightning's `Trainer`.
"""
INTERNAL = {"module", "data.seed", "model.transformers"}
WORDS = {int: "whole number", float: "number", str: "text", bool: "true or false", type(None): "null"}
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def allowed(annotation):
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        rules = [rule for part in parts[1:] for rule in getattr(part, "metadata", ())]
        bounds = {sign: getattr(rule, name) for rule in rules for name, sign in BOUNDS.items() if hasattr(rule, name)}
        if ">" in bounds:
            bounds = {">": bounds.pop(">")} | {sign: bound for sign, bound in bounds.items() if sign != "≥"}
        return " ".join([allowed(parts[0]), *(f"{sign} {bound:,}" for sign, bound in bounds.items() if bound < 2**32)])
    if origin is typing.Literal:
        return ", ".join(dict.fromkeys(f"`{part}`" for part in parts))
    if origin in (typing.Union, types.UnionType):
        return "; ".join(sorted(map(allowed, parts), key=lambda words: (words == "null", words)))
    return "list" if origin or annotation in (list, tuple) else WORDS.get(annotation, "any")


def arguments(target, prefix):
    """Each setting's annotation and default."""
    found = {}
    for name, annotation in parameters(target).items():
        default = inspect.signature(target).parameters[name].default
        if dataclasses.is_dataclass(annotation):
            found |= arguments(annotation, f"{prefix}{name}.")
        else:
            found[prefix + name] = annotation, None if default is inspect.Parameter.empty else default
    return found


def settings_of(experiment):
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        request = run._compose([f"experiment={experiment}"])
        chosen = hydra.compose("config", [f"experiment={experiment}"], return_hydra_config=True).hydra.runtime.choices
    task, values = find_task(request.values), validate_settings(request)
    targets = [(TopLevel, ""), *([(import_target(task.options), "")] if task.options else [])]
    targets += [(import_target(values[f"{name}._target_"]), f"{name}.") for name in SECTIONS]
    targets += [(resolve_hardware, "trainer."), (EarlyStopping, "early_stopping.")]
    found = {name: about for target in targets for name, about in arguments(*target).items()}
    for stage in task.stages:
        found |= {stage.name: (str | None, None), stage.steps_setting: (Count | None, None)}
    settings = resolve_settings(request)[0]
    given = flatten(settings.values.to_dict())
    if given.get("auto_size"):  # They would follow the sample text, which differs between Python versions.
        given |= dict.fromkeys({*settings.sized, "flops", "epoch_limit"} - {"data.words"}, "sized")
    found = {name: (kind, given.get(name, default)) for name, (kind, default) in found.items()}
    found |= {name: (None, chosen[name]) for name in ("optim", "schedule")}
    return task.kind.removesuffix("_classic"), {name: found[name] for name in found.keys() - INTERNAL}


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)) + "\n"


def experiments():
    families = defaultdict(dict)
    for experiment in choices("experiment"):
        kind, settings = settings_of(experiment)
        families[kind][experiment] = settings
    for kind, family in families.items():
        kinds = {name: annotation for settings in family.values() for name, (annotation, _) in settings.items()}
        rows = [
            [
                f"`{name}`",
                allowed(kinds[name]) if kinds[name] else f"a file of `conf/{name}/`",
                *(json.dumps(own[name][1]).replace('"', "") if name in own else "-" for own in family.values()),
            ]
            for name in sorted(kinds, key=lambda name: (name.partition(".")[0] * ("." in name), name))
        ]
        yield f"### {kind}\n\n" + table(["setting", "takes", *(f"`{name}`" for name in family)], rows)


def default_of(flag):
    return "" if flag.default is None or flag.default is False else f" {flag.default} by default."


def verbs():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        inputs = [one for one in command.params if one.param_type_name == "argument"]
        usage = " ".join(one.name.upper() if one.required else f"[{one.name.upper()}]" for one in inputs)
        rows = [
            [", ".join(f"`{flag}`" for flag in one.opts), (one.help or "") + default_of(one)]
            for one in command.params
            if one not in inputs
        ]
        yield f"### {name}\n\n`lmtrain {name} {usage}`\n\n{command.help}\n" + (
            "\n" + table(["flag", "meaning"], rows)
        ) * bool(rows)


def page():
    return "\n".join([INTRODUCTION, "## Experiments\n", *experiments(), "## Commands\n", *verbs()]).replace(
        "<mask>", "`<mask>`"
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

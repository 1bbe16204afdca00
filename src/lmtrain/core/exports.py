"""What an export says about itself: its model card, and a record that names none of the user's folders.

An export may be published, so it gets bare file names. The whole paths go into the user's cache, so that on this
machine `evaluate` still finds the training data.
"""

import os
import textwrap
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import yaml

from lmtrain.errors import UserError
from lmtrain.files.digests import digest
from lmtrain.files.paths import cache_folder
from lmtrain.files.writing import read_json, write_json

CARD_FILE = "README.md"
CARD_HEADER = "---\nlibrary_name: lmtrain\n---"
_FOR_PROGRAMS = (
    "marks",
    "updates",
    "update_chain",
    "token_counts",
    "cache_dir",
    "calibration",
    "kmeans",
    "copying",
    "sentences",
)


def model_card(record: dict[str, Any]) -> str:
    data = {name: value for name, value in record["data"].items() if name not in _FOR_PROGRAMS}
    sections = {"Scores": record["outcome"], "Data": data, "Settings": record["model"]}
    return "\n".join(
        [
            f"{CARD_HEADER}\n\n# {record['kind']}\n",
            "Open this folder with `lmtrain.load(FOLDER)`, or name it to any command of `lmtrain`.\n",
            *(f"## {title}\n\n{_as_block(content)}" for title, content in sections.items()),
        ]
    )


def _as_block(content: dict[str, Any]) -> str:
    """Format the content as an indented block, which keeps whatever it holds from being read as Markdown."""
    content = _tidied(content)
    if not content:
        return "Not recorded.\n"
    return textwrap.indent(yaml.safe_dump(content, sort_keys=False, allow_unicode=True), "    ")


def _tidied(value: Any) -> Any:
    if isinstance(value, dict):
        tidied = {name: _tidied(part) for name, part in value.items()}
        return {name: part for name, part in tidied.items() if part not in (None, {})}
    return float(f"{value:.5g}") if isinstance(value, float) else value


_PATH_SETTINGS = ("path", "_dir", "tokenizer")  # the ends of the names that hold a path, even if its file is gone
# These parts of the data's record are taken from its content, where `/usr/bin` is a word and must stay one.
_FITTED = {"labels", "majority", "class_names", "sentences", "copying"}


def without_paths(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record with each absolute path cut to its last part."""
    public = _without_folders(record)
    public["data"] |= {name: part for name, part in record["data"].items() if name in _FITTED}
    changed = {name: part for name, part in record.items() if part != public[name] and name != "outcome"}
    with suppress(UserError):  # a cache that cannot be written only means that `evaluate` has to be given a file
        if changed:
            write_json(_entry(public), changed)
    return public


def with_paths(record: dict[str, Any]) -> dict[str, Any]:
    """Undo `without_paths`, if this machine wrote the export."""
    with suppress(UserError):
        return record | read_json(_entry(record))
    return record


def _without_folders(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(part, str(key)) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_without_folders(part, name) for part in value)
    is_absolute = isinstance(value, str) and PurePath(value).is_absolute()
    is_path = is_absolute and (name.endswith(_PATH_SETTINGS) or os.path.exists(value))  # noqa: PTH110 (it never raises)
    if is_path and PurePath(value).name:
        return PurePath(value).name
    return value


def _entry(public: dict[str, Any]) -> Path:
    """The scores are left out of its name, so that a run's many exports share one entry."""
    return cache_folder() / "paths" / f"{digest({**public, 'outcome': None}, 16)}.json"

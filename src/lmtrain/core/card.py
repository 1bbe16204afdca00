"""The short model card of an export."""

import textwrap
from typing import Any

import yaml

CARD_FILE = "README.md"
CARD_HEADER = "---\nlibrary_name: lmtrain\n---"
_FOR_PROGRAMS = ("marks", "updates", "token_counts", "cache_dir", "calibration", "copying", "sentences")


def model_card(record: dict[str, Any]) -> str:
    data = {name: value for name, value in record["data"].items() if name not in _FOR_PROGRAMS}
    sections = {"Scores": record["outcome"], "Data": data, "Settings": record["model"]}
    return "\n".join(
        [
            f"{CARD_HEADER}\n\n# {record['kind']}\n",
            "Open this folder with `lmtrain.load(FOLDER)`, or name it to any verb of `lmtrain`.\n",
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

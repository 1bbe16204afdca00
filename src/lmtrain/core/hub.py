"""Downloading a model from the Hugging Face hub."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmtrain.files.hub_errors import explain_hub_errors

# The hub gives out no more names without an owner, so any other single word is a mistyped path.
_OWNERS = {
    "openai-community": ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "openai-gpt"),
    "distilbert": ("distilgpt2",),
}
_SETTINGS = ["*.json", "*.jinja"]


def is_hub_name(name: str) -> bool:
    """Whether it has the form `owner/model` or `gpt2`, perhaps with `@revision`."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", _with_owner(name), re.ASCII))


def download(name: str, check: Callable[[Path], None]) -> Path:
    """Return the model's folder. `check` sees it before the weights come, so that a refusal is quick."""
    from huggingface_hub import snapshot_download  # slow to import, and seldom needed

    repository, _, revision = _with_owner(name).partition("@")
    options: dict[str, Any] = {"revision": revision} if revision else {}
    remedy = "Check the name and the connection, or download the model and name its folder."

    def fetch(patterns: list[str]) -> Path:
        with explain_hub_errors(f"{name} is not a folder here, and the Hugging Face hub did not give it", remedy):
            return Path(snapshot_download(repository, allow_patterns=patterns, **options))

    check(fetch(_SETTINGS))
    return fetch([*_SETTINGS, "*model*.safetensors"])


def pinned_name(name: str, folder: Path) -> str:
    """Name the very commit that was downloaded to the folder, which is named after it."""
    return f"{_with_owner(name).partition('@')[0]}@{folder.name}"


def _with_owner(name: str) -> str:
    owner = next((owner for owner, names in _OWNERS.items() if name.partition("@")[0] in names), None)
    return f"{owner}/{name}" if owner else name

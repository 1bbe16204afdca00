"""Saying why the Hugging Face hub refused. Its libraries put the useful part below a first line such as "401"."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_CAUSES = {
    "GatedRepoError": f"It is gated. Accept its terms on its page, and then {_LOG_IN}.",
    "RevisionNotFoundError": "It has no such revision. Check what follows the @.",
    "RepositoryNotFoundError": f"The hub shows nothing of that name. Check the spelling. If it is private, {_LOG_IN}.",
}


@contextmanager
def explain_hub_errors(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        kinds = {kind.__name__ for one in (error, error.__cause__) for kind in type(one).__mro__}
        if cause := next((cause for kind, cause in _CAUSES.items() if kind in kinds), None):
            raise UserError(f"{problem}. {cause}") from error
        whole = " ".join(str(error).partition("Example of usage")[0].split())[:1500] or type(error).__name__
        raise UserError(f"{problem}: {whole.rstrip('.')}. {remedy}") from error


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

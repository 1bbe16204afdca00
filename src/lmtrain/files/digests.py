"""Digests, which tell whether settings or a file's content are the same as before."""

import hashlib
import json
from pathlib import Path
from typing import Any

from lmtrain.files.archives import open_stored


def digest(content: Any, length: int = 8) -> str:
    """Return the first hex digits of the SHA-256 of plain data."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def file_digest(path: Path) -> str:
    with open_stored(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

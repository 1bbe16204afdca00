"""Finding the files that a user names, and writing files so that a crash never leaves half of one."""

import glob
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lmtrain.core.errors import UserError

StrPath = str | os.PathLike[str]


def user_path(path: StrPath) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on a name such as ~draft)


def absolute(path: str | None) -> str | None:
    """For a stored record, in which a path must hold from any folder."""
    return path and str(user_path(path).absolute())


def find_files(pattern: StrPath, suffixes: Collection[str]) -> list[Path]:
    """The file itself, a folder's files with one of the suffixes, or a glob's matches."""
    path = user_path(pattern)
    if path.is_dir():
        files = [file for file in path.iterdir() if file.name.lower().endswith(tuple(suffixes)) and file.name[0] != "."]
        if not files:
            raise UserError(f"The folder {path} holds no {' or '.join(suffixes)} file. Name a file or a glob instead.")
    elif path.exists():  # before globbing, as a file's name may hold a bracket
        files = [path]
    else:
        files = [Path(name) for name in glob.glob(str(path), recursive=True) if Path(name).is_file()]  # noqa: PTH207
        if not files:
            raise UserError(f"There is no file {path}. Check the path; a relative one starts from {Path.cwd()}.")
    return sorted(files)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside the target, sync, then rename: the target is always the old file or the whole new one."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Check the path, its permissions and the disk."
        ) from error


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold one JSON object. Restore it from a copy.")
    return content

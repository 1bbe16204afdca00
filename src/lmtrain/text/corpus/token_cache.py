"""The folder that keeps prepared text between runs."""

import logging
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lmtrain.core.upgrade import FORMAT_VERSION
from lmtrain.errors import UserError, as_user_error
from lmtrain.files.digests import digest, file_digest
from lmtrain.files.paths import cache_folder, user_path
from lmtrain.files.writing import read_json, write_json

log = logging.getLogger(__name__)

_INDEX = "index.json"


def cached(root: str | None, inputs: Any, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """Return the folder that `build` fills for these inputs, and the notes that it gave. Only one process builds."""
    key = digest([FORMAT_VERSION, inputs], 20)
    folder = user_path(root or cache_folder()).absolute() / key
    if not _is_whole(folder):
        with as_user_error(f"Cannot write the token cache in {folder.parent}", "Set another data.cache_dir.", OSError):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _lock(folder):
                if not _is_whole(folder):
                    if folder.exists():
                        log.warning(f"The tokens in {folder} do not match their checksums, so they are made again.")
                    _build(folder, build)
    return folder, read_json(folder / _INDEX)["notes"]


def _lock(folder: Path) -> FileLock:
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        with lock.acquire(blocking=False):
            pass
    except Timeout:
        log.info(f"Waiting for another process to prepare {folder}")
    return lock


def _build(folder: Path, build: Callable[[Path], dict[str, Any]]) -> None:
    partial = folder.with_suffix(".partial")
    for stale in (folder, partial):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        notes = build(partial)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        index = {"format_version": FORMAT_VERSION, "sizes": sizes, "notes": notes}
        write_json(partial / _INDEX, index | {"digests": _digests(partial, sizes, notes)})
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_whole(folder: Path) -> bool:
    """Whether every file, and the notes, are as they were written. Hashing is far faster than tokenizing."""
    try:
        index = read_json(folder / _INDEX)
        return index["digests"] == _digests(folder, index["sizes"], index["notes"])
    except (UserError, KeyError, TypeError):
        return False


def _digests(folder: Path, names: Iterable[str], notes: dict[str, Any]) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in names} | {_INDEX: digest(notes, 64)}

"""Our own files: writing them so that a crash never leaves half of one, locking a folder, and reading settings."""

import filecmp
import itertools
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from lmtrain.errors import UserError, as_user_error

log = logging.getLogger(__name__)

DEEPEST, _WIDEST = 30, 10**6  # of settings in JSON or YAML
FORMULA_START = r"'*[=+\-@\t\r]"  # a spreadsheet would run a cell that starts so; an apostrophe keeps it text


@contextmanager
def atomic_write(path: Path, patience: float = 0.5) -> Iterator[IO[bytes]]:
    """Write beside the target, sync, then rename: the target is always the old file or the whole new one.

    Windows cannot replace a file while another program reads it, so the rename waits up to `patience` seconds.
    """
    with _temporary(path, path.parent) as temporary:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            with suppress(PermissionError):
                temporary.replace(path)
                return
            time.sleep(0.05)
        temporary.replace(path)


@contextmanager
def warn_if_unwritten() -> Iterator[None]:
    """Go on without a file that only reports on the work, such as a table that is open in Excel."""
    try:
        yield
    except UserError as error:
        log.warning(f"{error} If it is open in another program, close it. The work goes on without it.")


@contextmanager
def atomic_folder(folder: Path, key_file: str, optional: Iterable[str] = ()) -> Iterator[Path]:
    """Fill a temporary folder, then move its files in. Without `key_file`, readers take the folder for unfinished.

    An old file with a name in `optional` is removed if there is no new one.
    """
    with _temporary(folder, folder if folder.is_dir() else folder.parent) as temporary:
        temporary.mkdir()
        yield temporary
        if not folder.exists():
            temporary.rename(folder)
            return
        names = [str(file.relative_to(temporary)) for file in temporary.rglob("*") if file.is_file()]
        _, different, missing = filecmp.cmpfiles(temporary, folder, names, shallow=False)
        changed = {*different, *missing}
        stale = [folder / name for name in optional if name not in names and (folder / name).is_file()]
        if len(changed) + len(stale) > 1:  # one rename cannot do it, and a mix of old and new files must never open
            (folder / key_file).unlink(missing_ok=True)
            changed.add(key_file)
        for file in stale:
            file.unlink()
        for name in sorted(changed, key=lambda name: name == key_file):  # the key file comes last
            (folder / name).parent.mkdir(exist_ok=True)
            (temporary / name).replace(folder / name)


@contextmanager
def _temporary(target: Path, parent: Path) -> Iterator[Path]:
    temporary = parent / f".{target.name}.{os.getpid()}.tmp"
    with as_user_error(f"Cannot write {target}", "Check the path, its permissions and the disk.", OSError):
        parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
        finally:
            _remove(temporary)


def clear_temporaries(folder: Path) -> None:
    """Remove the temporary files that a killed process left. The caller must hold the lock."""
    for path in folder.glob(".*.tmp"):
        if re.search(r"\.\d+\.tmp$", path.name):
            _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from training in the folder. The system frees the lock when its process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is training in {folder}. Wait for it, or set another run_dir.") from None
    except OSError as error:
        raise UserError(f"Cannot use {folder} as a run folder: {error.strerror}. Set another run_dir.") from error
    with lock:
        yield


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def check_nesting(content: Any, name: object) -> None:
    """Refuse settings so deep that code which walks them would overflow the stack, or that YAML's aliases multiply."""
    level = [content]
    for _ in range(DEEPEST):
        children = (
            part.values() if isinstance(part, dict) else part for part in level if isinstance(part, dict | list)
        )
        below = (child for part in children for child in part if isinstance(child, dict | list))
        level = list(itertools.islice(below, _WIDEST))
        if len(level) == _WIDEST:
            break
    if level:
        raise UserError(f"{name} is nested over {DEEPEST} deep or {_WIDEST:,} wide, which is the limit. Fix it.")


def read_yaml(path: Path, remedy: str = "Fix it.") -> Any:
    import yaml  # slow to import

    try:
        content = yaml.safe_load(path.read_bytes())
    except RecursionError:
        raise UserError(f"{path} is nested over {DEEPEST} deep, which is the limit. {remedy}") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {str(error)[:1000]}\n{remedy}") from error
    check_nesting(content, path)
    return content


def read_json(path: Path) -> dict[str, Any]:
    with as_user_error(f"Cannot read {path}", "Restore it from a copy.", OSError, ValueError, RecursionError):
        content = json.loads(path.read_bytes())
    check_nesting(content, path)
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold one JSON object. Restore it from a copy.")
    return content

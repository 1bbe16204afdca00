"""Our own files: writing them so that a crash never leaves half of one, locking a folder, and reading settings."""

import filecmp
import itertools
import json
import logging
import os
import re
import shutil
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import IO, Any

from filelock import FileLock, Timeout

from lmtrain.errors import UserError, as_user_error

log = logging.getLogger(__name__)

DEEPEST, _WIDEST = 30, 10**6  # of settings in JSON or YAML
_LEFTOVER = re.compile(r"\.(?P<target>.*)\.(\d+\.tmp|writing)")  # the names of our temporary files and their locks
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def atomic_path(path: Path, patience: float = 0.5) -> Iterator[Path]:
    """Give a name beside the target to write to, then rename it: the target is the old file or the whole new one.

    Windows cannot replace a file while another program reads it, so the rename waits up to `patience` seconds.
    """
    with _temporary(path, path.parent) as temporary:
        yield temporary
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            with suppress(PermissionError):
                temporary.replace(path)
                return
            time.sleep(0.05)
        temporary.replace(path)


@contextmanager
def atomic_write(path: Path, patience: float = 0.5) -> Iterator[IO[bytes]]:
    """Open a file that replaces the target once it is whole and on the disk."""
    with atomic_path(path, patience) as temporary, temporary.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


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
def sole_writer(target: Path) -> Iterator[None]:
    """Keep other processes from writing this file or folder, and clear away what a killed one left of it."""
    real = target.resolve()  # so that every spelling of the path has the same lock
    parent = real if real.is_dir() else real.parent
    lock_file = parent / f".{real.name}.writing"
    with _cleaning_up_if_ended():
        with _write_errors(target):
            parent.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(lock_file).acquire(blocking=False)
            except Timeout:
                raise UserError(f"Another process is writing {target}. Wait for it, or give another name.") from None
        try:
            with lock:
                clear_temporaries(parent, of=real.name)
                yield
        finally:
            with suppress(OSError):  # Windows keeps a file that the next writer has opened
                lock_file.unlink()


@contextmanager
def _temporary(target: Path, parent: Path) -> Iterator[Path]:
    temporary = parent / f".{target.name}.{os.getpid()}.tmp"
    with _cleaning_up_if_ended(), _write_errors(target):
        parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
        finally:
            _remove(temporary)


def _write_errors(target: Path) -> AbstractContextManager[None]:
    return as_user_error(f"Cannot write {target}", "Check the path, its permissions and the disk.", OSError)


@contextmanager
def _cleaning_up_if_ended() -> Iterator[None]:
    """Let the block's `finally` clauses run before a signal ends the process. A program's own handlers stay."""
    received = []

    def unwind(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    can_listen = threading.current_thread() is threading.main_thread()
    unhandled = [number for number in _ENDING_SIGNALS if can_listen and signal.getsignal(number) is signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def is_empty(folder: Path) -> bool:
    """Whether the folder holds nothing but our own temporary files, which a user does not see."""
    return all(_LEFTOVER.fullmatch(path.name) for path in folder.iterdir())


def clear_temporaries(folder: Path, of: str | None = None) -> None:
    """Remove the temporary files that a killed process left, or only those `of` one name. It needs the lock."""
    for path in folder.glob(".*.tmp"):
        leftover = _LEFTOVER.fullmatch(path.name)
        if leftover and of in (None, leftover["target"]):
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

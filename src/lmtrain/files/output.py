"""Writing where a user says: to a file, through a link, into a pipe, or to standard output."""

import errno
import io
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.compression import compressed
from lmtrain.files.writing import atomic_write


def is_standard_output(path: Path | None) -> bool:
    if path is None or str(path) == "-":
        return True
    with suppress(OSError, ValueError):  # /dev/stdout may lead to a file that the shell appends to
        return path.is_symlink() and os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    return False


@contextmanager
def open_output(path: Path | None) -> Iterator[IO[bytes]]:
    """Open an output, compressed if its suffix says so. A file is replaced only once the new one is whole."""
    if path is None or is_standard_output(path):
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    check_writable(path)
    with ExitStack() as stack:
        if path.exists() and not path.is_file():
            stack.enter_context(as_user_error(f"Cannot write {path}", "Check the pipe or the device.", OSError))
            stack.enter_context(suppress(BrokenPipeError))  # its reader has all that it wants
            file: IO[bytes] = stack.enter_context(path.open("wb"))
        else:
            file = stack.enter_context(atomic_write(followed(path)))
            if path.exists():
                Path(file.name).chmod(stat.S_IMODE(path.stat().st_mode))
        yield stack.enter_context(compressed(file, path.suffix.lower()))


def followed(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def check_writable(path: Path) -> None:
    """Renaming would replace a read-only file without a word."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file.")
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise UserError(f"{path} is read-only. Name another file, or make it writable.")


def check_outputs(outputs: Iterable[Path | None], inputs: Callable[[], Iterable[Path]]) -> None:
    """Refuse, before any work, outputs that would overwrite each other or an input.

    The inputs are listed only if an output exists. A device, such as /dev/null, may be named any number of times.
    """
    files = [path for path in outputs if path and not is_standard_output(path)]
    for path in files:
        check_writable(path)
    files = [path for path in files if path.is_file() or not path.exists()]
    for number, path in enumerate(files):
        if any(_is_same(path, other) for other in files[:number]):
            raise UserError(f"Two outputs would both be written to {path}. Give each its own name.")
    if existing := [path for path in files if path.exists()]:
        for source in inputs():
            for path in (path for path in existing if _is_same(path, source)):
                raise UserError(f"Writing {path} would overwrite the input. Give the output another name.")


def _is_same(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else os.path.realpath(one) == os.path.realpath(other)


def check_picture_name(path: Path) -> Path:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot writes .png, .svg or .pdf. Give {path} one of those endings.")
    return path


def write_picture(path: Path, figure: Any) -> None:
    """Save a matplotlib figure in the format that the suffix names."""
    figure.savefig(content := io.BytesIO(), format=path.suffix[1:].lower())
    with open_output(path) as file:
        file.write(content.getvalue())


def prepare_standard_streams() -> None:
    """Print in UTF-8, and let no closed pipe (`| head`) fail the work that is under way.

    Text may hold any character, and a locale's own encoding would refuse most.
    """
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            stream.flush()
            buffer, by_line = io.BufferedWriter(_Pipe(stream.fileno())), stream.line_buffering or stream.write_through
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=by_line))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def has_no_reader(file: IO[bytes]) -> bool:
    return getattr(getattr(file, "raw", None), "is_broken", False)


class _Pipe(io.FileIO):
    """A standard stream that discards what is written once its reader has gone."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.is_broken = False

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports the second
                raise
            self.is_broken = True
            return len(content)

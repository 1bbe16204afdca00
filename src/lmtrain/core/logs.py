"""Where messages go: ours to the terminal and the log, the libraries' to the log alone."""

import io
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler, RotatingFileHandler
from pathlib import Path

LOG_ONLY = {"log_only": True}  # the `extra` of a message that the terminal shows in some other way
MAX_LOG_BYTES = 5 << 20

_LOGGERS = ("lmtrain", "lightning", "lightning.pytorch", "lightning.fabric", "py.warnings")


def print_in_utf8() -> None:
    """For entry points. Text may hold any character, and a locale's own encoding would refuse most."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("lmtrain") and not hasattr(record, "log_only"):
            label = "Warning: " if record.levelno >= logging.WARNING else ""
            print(label + record.getMessage(), file=sys.stderr)  # looked up now, as a live bar replaces it


class _LogFile(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the write that cannot do without it."""


class RunLog(MemoryHandler):
    """Holds messages until the run has a folder. Its name depends on the data, which has things to report."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def open(self, folder: Path, rank: int) -> None:
        path = folder / (f"train.rank{rank}.log" if rank else "train.log")
        file = _LogFile(path, maxBytes=MAX_LOG_BYTES, backupCount=3, encoding="utf-8")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.setTarget(file)
        self.flush()

    def close(self) -> None:
        file = self.target
        super().close()
        if file:
            with suppress(OSError):
                file.close()


def _log_thread_error(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writer raises its error again in the main thread, where it is explained."""
    logging.getLogger("py.warnings").warning("A thread failed.", exc_info=failure.exc_value)


@contextmanager
def routed(terminal: bool = True) -> Iterator[RunLog]:
    """Take over our loggers and Lightning's, and give them back afterwards."""
    run_log = RunLog()
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    saved = [(logger.handlers, logger.level, logger.propagate) for logger in loggers]
    is_nested = any(isinstance(handler, RunLog) for handler in loggers[0].handlers)
    for logger in loggers:
        logger.handlers, logger.propagate = [run_log, _Terminal()] if terminal else [run_log], False
        logger.setLevel(logging.INFO if logger.name == "lmtrain" else logging.WARNING)
    logging.captureWarnings(True)
    thread_hook, threading.excepthook = threading.excepthook, _log_thread_error
    try:
        yield run_log
    finally:
        logging.captureWarnings(is_nested)
        threading.excepthook = thread_hook
        for logger, (handlers, level, propagate) in zip(loggers, saved, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)
        run_log.close()

"""Where messages go: ours to the terminal and the log, the libraries' to the log alone."""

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
_ASKED_FOR = ("lightning.pytorch.profilers", "lightning.pytorch.callbacks.model_summary")  # whose reports are shown


class _Terminal(logging.Handler):
    """A handler that gives each warning once, though every stage of a run reads the same data."""

    def __init__(self) -> None:
        super().__init__()
        self._warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if (
            not record.name.startswith(("lmtrain", *_ASKED_FOR))
            or hasattr(record, "log_only")
            or message in self._warnings
        ):
            return
        if record.levelno >= logging.WARNING:
            self._warnings.add(message)
            message = f"Warning: {message}"
        print(message, file=sys.stderr)  # looked up now, as a live bar replaces it


class _LogFile(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore the error. A full disk is reported once, by a write that the run depends on."""


class _RunLog(MemoryHandler):
    """A handler that holds messages until the run has a folder, whose name depends on the data that they are about."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def close(self) -> None:
        file = self.target
        super().close()
        if file:
            with suppress(OSError):
                file.close()


def write_to(folder: Path, rank: int) -> None:
    """Start this rank's log file in the run folder, with the messages that were held until now."""
    file = _LogFile(
        folder / (f"train.rank{rank}.log" if rank else "train.log"),
        maxBytes=MAX_LOG_BYTES,
        backupCount=3,
        encoding="utf-8",
    )
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    (run_log,) = (handler for handler in logging.getLogger("lmtrain").handlers if isinstance(handler, _RunLog))
    run_log.setTarget(file)
    run_log.flush()


def _log_thread_error(failure: threading.ExceptHookArgs) -> None:
    """Only log a thread's error. TensorBoard's writer raises it again in the main thread, which explains it."""
    logging.getLogger("py.warnings").warning("A thread failed.", exc_info=failure.exc_value)


@contextmanager
def captured(terminal: bool = True) -> Iterator[None]:
    """Take over our loggers and Lightning's, and give them back afterwards."""
    run_log = _RunLog()
    loggers = [logging.getLogger(name) for name in (*_LOGGERS, *_ASKED_FOR)]
    saved = [(logger.handlers, logger.level, logger.propagate) for logger in loggers]
    is_nested = any(isinstance(handler, _RunLog) for handler in loggers[0].handlers)
    screen = next((handler for handler in loggers[0].handlers if isinstance(handler, _Terminal)), _Terminal())
    for logger in loggers:
        logger.handlers, logger.propagate = [run_log, screen] if terminal else [run_log], False
        logger.setLevel(logging.INFO if logger.name in ("lmtrain", *_ASKED_FOR) else logging.WARNING)
    logging.captureWarnings(True)
    thread_hook, threading.excepthook = threading.excepthook, _log_thread_error
    try:
        yield
    finally:
        logging.captureWarnings(is_nested)
        threading.excepthook = thread_hook
        for logger, (handlers, level, propagate) in zip(loggers, saved, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)
        run_log.close()

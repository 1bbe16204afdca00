"""The settings that say how to read an ambiguous candle file."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from zoneinfo import ZoneInfo

from lmtrain.errors import UserError
from lmtrain.files.paths import StrPath
from lmtrain.kline.candles.names import CHANNELS, COLUMNS, role_of

SKIP = "-"
HEADER = "header"  # `symbol=header` says that each column holds the closes of the symbol above it
_CHOICES = {"date_order": ("dmy", "mdy", "ymd"), "decimal": ("point", "comma")}


def setting(name: str, value: str) -> str:
    """Spell a setting for a message, both as it is given in training and as a command's flag."""
    return f"data.{name}={value} (--{name.replace('_', '-')} to a command)"


@dataclass(frozen=True)
class Hints:
    columns: str | None = None  # `close=Last,volume=6` by name or number, or every column in order: `time,open,-,high`
    date_order: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    symbol: str | None = None  # of the files that name none
    timezone: str | None = None  # for times with an offset, and epochs
    adjust: bool = True  # whether to take out splits and dividends
    splits: StrPath | None = None  # a file of symbols, dates and ratios
    repair: bool = True  # false takes the file at its word: bad ticks stay, and to adjust is to follow Adj Close alone
    covariates: Sequence[str] | None = None  # further columns of numbers to keep, where a file has them

    def __post_init__(self) -> None:
        self.named_columns()
        if self.splits and not (self.adjust and self.repair):
            raise UserError(f"The splits in {self.splits} cannot be applied while adjust or repair is off. Turn it on.")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise UserError(f"There is no {name} {getattr(self, name)}. The choices are {', '.join(choices)}.")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise UserError(f"There is no text encoding {self.encoding}. Name one such as big5 or cp1251.") from None
        try:
            ZoneInfo(self.timezone or "UTC")
        except (KeyError, ValueError, OSError):
            raise UserError(f"There is no timezone {self.timezone}. Name one such as America/New_York.") from None

    def as_flags(self) -> list[str]:
        """Return the flags that a command needs to read the same file. A model brings the other settings itself."""
        values = {name: getattr(self, name) for name in ("columns", "date_order", "decimal", "encoding", "symbol")}
        return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]

    def named_columns(self) -> dict[str, list[str]]:
        """Return the column names or numbers of each role, and under `SKIP` those to leave unread.

        The time may have two, a date and a time of day, and the symbol may have several, which are joined. Several
        closes are those of as many symbols.
        """
        named: dict[str, list[str]] = {}
        for number, item in enumerate(self.columns.strip("[]{}").split(",") if self.columns else [], 1):
            word, *column = (part.strip() for part in re.split("[=:]", item, maxsplit=1))
            if not word:
                continue
            role = SKIP if word == SKIP else role_of(word)
            if role not in (*COLUMNS, SKIP) or (role in named and role in CHANNELS and role != "close"):
                raise UserError(
                    f"columns={self.columns} has {word!r}{' twice' if role in named else ''}. The roles are time, "
                    f"symbol, {', '.join(CHANNELS)}. Give them as in close=Last,volume=6 or "
                    f"date,time,open,high,low,close,{SKIP},volume."
                )
            named.setdefault(role, []).append(column[0] if column else str(number))
        is_wide = len(named.get("close", ())) > 1 or named.get("symbol") == [HEADER]
        if is_wide and not named.keys() <= {"timestamps", "symbol", "close", SKIP}:
            raise UserError(
                f"columns={self.columns} gives the closes of several symbols, so it can name no other value."
            )
        return named

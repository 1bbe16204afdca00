"""Which column is which, as far as the header and the first candles can say."""

import re
from dataclasses import dataclass, field

from lmtrain.core.errors import UserError
from lmtrain.kline.candles.header import Header, find_header
from lmtrain.kline.candles.hints import SKIP, Hints, setting
from lmtrain.kline.candles.names import CHANNELS, PRICES, name_of, role_of
from lmtrain.kline.candles.numbers import looks_like_number
from lmtrain.kline.candles.sheets import Sheet
from lmtrain.kline.candles.times import looks_like_clock, looks_like_time, looks_like_written_time

Places = dict[str, int]  # of each role's column


@dataclass
class Layout:
    header: Header
    times: list[int]  # each may give the date, or the whole time
    clock: int | None
    symbol: int | None = None
    series: dict[str | None, Places] = field(default_factory=dict)  # by the symbol that the header gives, if any
    undecided: list[int] = field(default_factory=list)  # numbers whose role their values must show

    @property
    def texts(self) -> list[int]:
        return [place for place in (*self.times, self.clock, self.symbol) if place is not None]

    @property
    def numbers(self) -> list[int]:
        return sorted({place for places in self.series.values() for place in places.values()} | {*self.undecided})


def find_layout(sheet: Sheet, hints: Hints) -> Layout:
    named = hints.named_columns()
    return _Columns(sheet.name, find_header(sheet, named), named).layout()


class _Columns:
    def __init__(self, name: str, header: Header, named: dict[str, list[str]]) -> None:
        self.name, self.header, self.labels = name, header, header.labels
        self.taken = {role: [self._place(one) for one in columns if one != SKIP] for role, columns in named.items()}
        taken = {place for places in self.taken.values() for place in places}
        self.free = [place for place in range(len(self.labels)) if place not in taken]

    def layout(self) -> Layout:
        layout = Layout(self.header, *self._times())
        free = [place for place in self.free if place not in layout.texts]
        names_prices = bool(self.taken.keys() & {*PRICES})
        if self.header.by_symbol and not names_prices:
            layout.series = {symbol: self._channels(places) for symbol, places in self.header.by_symbol.items()}
        elif any(self.labels) or names_prices:
            layout.symbol = next(iter(self._surest("symbol", free)), None)
            layout.undecided = self._kinds_of_volume(free)
            if layout.undecided and len(self._surest("volume", free)) > 1:
                free = [place for place in free if place not in layout.undecided]
            layout.series = {None: self._channels(free)}
        else:
            symbols = self.taken.get("symbol", [place for place in free if self._is_symbol(place, layout.times[0])])
            layout.symbol = next(iter(symbols), None)
            layout.series = {None: {role: self.taken[role][0] for role in CHANNELS if self.taken.get(role)}}
            layout.undecided = [place for place in free if place not in symbols and self._is_number(place)]
        return layout

    def _place(self, column: str) -> int:
        found = [place for place, label in enumerate(self.labels) if label == column]
        found = found or [place for place, label in enumerate(self.labels) if label.lower() == column.lower()]
        if not found and column.isdigit() and 1 <= int(column) <= len(self.labels):
            return int(column) - 1
        if len(found) != 1:
            listing = self.header.listing()
            raise UserError(f"{self.name} has {len(found) or 'no'} columns {column!r}. Its columns are: {listing}.")
        return found[0]

    def _surest(self, role: str, places: list[int]) -> list[int]:
        if role in self.taken:
            return self.taken[role]
        names = {place: name for place in places if (name := name_of(self.labels[place])) and name.role == role}
        doubts = {place: (name.is_adjusted, name.rank, bool(name.qualifier)) for place, name in names.items()}
        return [place for place in names if doubts[place] == min(doubts.values())]

    def _times(self) -> tuple[list[int], int | None]:
        mostly, found = self.header.mostly, self._surest("timestamps", self.free)
        others = [] if "timestamps" in self.taken else [place for place in self.free if place not in found]
        clocks = [place for place in found if mostly(place, looks_like_clock)]
        times = [place for place in found if place not in clocks]
        if not times:  # an index without a name, or no header at all
            written = [place for place in others if mostly(place, looks_like_written_time)]
            digits = [place for place in others if not self.labels[place] and mostly(place, looks_like_time)]
            times = (written or digits or clocks)[:1]  # six digits can be a date
        if not times:
            raise self._lacks(["time"])
        clocks += [place for place in others if self._is_clock(place, times[0])]
        return times, next((place for place in clocks if place not in times), None)

    def _is_clock(self, place: int, date: int) -> bool:
        label, mostly = self.labels[place], self.header.mostly
        if abs(place - date) != 1 and role_of(label) != "timestamps":
            return False
        if label.lower() == "hour":
            return mostly(place, looks_like_clock)
        if (
            not label
            and mostly(date, re.compile(r"\d{8}").fullmatch)
            and mostly(place, re.compile(r"\d{4}00").fullmatch)
        ):
            return True
        return mostly(place, lambda cell: ":" in cell and looks_like_clock(cell))

    def _is_number(self, place: int) -> bool:
        return self.header.mostly(place, looks_like_number)

    def _is_symbol(self, place: int, time: int) -> bool:
        """Words, or a code such as 600519 before the time, where a row's number would not repeat."""
        sample = self.header.sample
        if self._is_number(place):
            return place < time and len({tuple(row[place : place + 1]) for row in sample}) <= len(sample) / 2
        return self.header.mostly(place, lambda cell: not (looks_like_time(cell) or looks_like_clock(cell)))

    def _kinds_of_volume(self, places: list[int]) -> list[int]:
        """As "Volume BTC" and "Volume USDT", of which one may be the amount."""
        if self._surest("amount", places) or self.taken.keys() & {"volume", "amount"}:
            return []
        volumes = [place for place in places if role_of(self.labels[place]) == "volume" and self._is_number(place)]
        return volumes if len(volumes) > 1 else []

    def _channels(self, places: list[int]) -> Places:
        found = {role: self._surest(role, places) for role in (*CHANNELS, "tick_volume")}
        names = {role: name_of(self.labels[found[role][0]]) for role in PRICES if found[role]}
        adjusted = {role for role, name in names.items() if name and name.is_adjusted and role not in self.taken}
        unfit = adjusted if len(adjusted) < len(PRICES) else set()  # it would lie outside the others' range
        if missing := [role for role in PRICES if not found[role] or role in unfit]:
            raise self._lacks(missing)
        for role, candidates in found.items():
            if len(candidates) > 1:
                raise UserError(
                    f"{self.name} has several columns that could be {role}: {self.header.listing(candidates)}. "
                    f"Choose one by name or number: {setting('columns', f'{role}={candidates[0] + 1}')}."
                )
        return {role: candidates[0] for role, candidates in found.items() if candidates}

    def _lacks(self, roles: list[str]) -> UserError:
        return UserError(
            f"{self.name} has no column {', '.join(roles)}. Its columns are: {self.header.listing()}. "
            f"Give a name or a number: {setting('columns', ','.join(f'{role}=NAME' for role in roles))}."
        )

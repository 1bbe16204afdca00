"""Warnings about what the reader dropped or doubted: one line of each kind, however many files and rows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

_SHOWN = 5


class Findings:
    def __init__(self) -> None:
        self.dropped = 0
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[tuple[str, Any]]] = defaultdict(list)

    def add(self, finding: str, name: str, rows: Sequence[Any] | Any = (None,)) -> None:
        """Record a finding about rows, or about a whole file.

        Its text has `{}` for the count and `(s)` for a plural.
        """
        if len(rows):
            self.dropped += len(rows) * finding.startswith("Dropped")
            self._counts[finding] += len(rows)
            self._places[finding] += [(name, row) for row in rows[: _SHOWN - len(self._places[finding])]]

    def extend(self, other: "Findings") -> None:
        self.dropped += other.dropped
        self._counts += other._counts
        for finding, places in other._places.items():
            self._places[finding] = (self._places[finding] + places)[:_SHOWN]

    def lines(self) -> list[str]:
        return [self._line(finding, count) for finding, count in self._counts.items()]

    def _line(self, finding: str, count: int) -> str:
        by_file: dict[str, list[str]] = defaultdict(list)
        for name, row in self._places[finding]:
            by_file[name] += [] if row is None else [f"row {row}"]
        places = "; ".join(", ".join([name, *rows]) for name, rows in by_file.items())
        more = f", and {count - _SHOWN:,} more" if count > _SHOWN else ""
        return f"{finding.replace('{}', f'{count:,}').replace('(s)', 's' * (count > 1))}: {places}{more}."

"""A run's validations, and what follows from them: the best step, when to stop, and the trend."""

import csv
import io
from dataclasses import dataclass, field

from lmtrain.core.settings import Count


@dataclass
class History:
    monitor: str
    rows: list[dict[str, float]] = field(default_factory=list)

    @property
    def best(self) -> dict[str, float]:
        """The earliest row with the lowest score."""
        return min(self.rows, key=lambda row: row[self.monitor])

    @property
    def since_best(self) -> int:
        return len(self.rows) - 1 - self.rows.index(self.best)

    def recent_gain(self) -> float:
        """The share by which the best score fell over the last quarter of the steps."""
        earlier = min(row[self.monitor] for row in self.rows if row["step"] <= 0.75 * self.rows[-1]["step"])
        return (earlier - self.best[self.monitor]) / abs(earlier) if earlier else 0.0

    def to_csv(self) -> str:
        text = io.StringIO()
        fullest = max(self.rows, key=len)  # some have no training loss
        writer = csv.DictWriter(text, list(fullest), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        return text.getvalue()


@dataclass(frozen=True)
class EarlyStopping:
    patience: Count | None = None  # validations in a row without a new best
    target: float | None = None

    def reason(self, history: History) -> str | None:
        """Why the run should stop now, if it should."""
        if not history.rows:
            return None
        if self.target is not None and history.best[history.monitor] <= self.target:
            return f"{history.monitor} reached the target of {self.target:g}"
        if self.patience and history.since_best >= self.patience:
            return f"{history.monitor} did not improve in {self.patience} validations"
        return None

"""A run's validations, and what follows from them: the best step, when to stop, and the trend."""

import csv
import io
from collections.abc import Mapping
from dataclasses import dataclass, field

from lmtrain.config.trainer import EarlyStopping


@dataclass
class History:
    monitor: str
    rows: list[dict[str, float]] = field(default_factory=list)
    rises: bool = False  # whether a higher score is better

    def cost(self, row: Mapping[str, float]) -> float:
        """Return the row's monitored score, turned so that lower is better."""
        return -row[self.monitor] if self.rises else row[self.monitor]

    @property
    def best(self) -> dict[str, float]:
        """The earliest row with the best score."""
        return min(self.rows, key=self.cost)

    @property
    def since_best(self) -> int:
        return len(self.rows) - 1 - self.rows.index(self.best)

    def recent_gain(self) -> float:
        """Return the share by which the best score improved over the last quarter of the steps."""
        early_rows = [row for row in self.rows if row["step"] <= 0.75 * self.rows[-1]["step"]]
        earlier = min(map(self.cost, early_rows or self.rows[:1]))
        return (earlier - self.cost(self.best)) / abs(earlier) if earlier else 0.0

    def stop_reason(self, rules: EarlyStopping) -> str | None:
        """Say why the run should stop now, if it should."""
        if not self.rows:
            return None
        if rules.target is not None and self.cost(self.best) <= self.cost({self.monitor: rules.target}):
            return f"{self.monitor} reached the target of {rules.target:g}"
        if rules.patience and self.since_best >= rules.patience:
            return f"{self.monitor} did not improve in {rules.patience} validations"
        return None

    def to_csv(self) -> str:
        text = io.StringIO()
        fullest_first = sorted(self.rows, key=len, reverse=True)  # some rows have no training loss
        writer = csv.DictWriter(
            text, [*dict.fromkeys(name for row in fullest_first for name in row)], lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows(self.rows)
        return text.getvalue()

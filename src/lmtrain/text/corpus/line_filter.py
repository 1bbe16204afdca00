"""The quality filter of line mode."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from lmtrain.core.settings import Count, Natural, Share


@dataclass(frozen=True)
class LineFilter:
    """The rules that drop a line. None turns a rule off. A line counts against the first rule that it breaks."""

    min_chars: Natural | None = None
    max_chars: Count | None = None
    min_spaces: Natural | None = None
    bad_starts: list[str] | None = None  # in any case
    max_full_stops: Share | None = None  # of the characters
    unique_prefix: Count | None = None  # drop a line whose first so many characters came before
    min_tokens: Natural | None = None  # both counts include the end token
    max_tokens: Count | None = None
    max_examples: Count | None = None  # in the training split

    def filter_lines(self, lines: Iterable[str], seen: set[str], dropped: Counter[str]) -> Iterator[str]:
        """Apply the rules that need no tokenizer."""
        for line in lines:
            if rule := self._broken_rule(line.strip(), seen):
                dropped[rule] += 1
            else:
                yield line.removesuffix("\r")  # which a JSON or Parquet cell may hold

    def broken_token_rule(self, tokens: int, kept_for_training: int) -> str | None:
        if tokens < (self.min_tokens or 0):
            return "min_tokens"
        if self.max_tokens and tokens > self.max_tokens:
            return "max_tokens"
        return "max_examples" if self.max_examples and kept_for_training >= self.max_examples else None

    def report(self, dropped: dict[str, int]) -> str:
        """List every rule in force, with the number of lines that it dropped."""
        rules = {rule: value for rule, value in vars(self).items() if value is not None}
        counts = [f"{dropped.get(rule, 0):,} by {rule}={value}" for rule, value in rules.items()]
        return ", ".join([f"{dropped.get('blank', 0):,} blank", *counts])

    def _broken_rule(self, line: str, seen: set[str]) -> str | None:
        if not line:
            return "blank"
        if len(line) < (self.min_chars or 0):
            return "min_chars"
        if self.max_chars and len(line) > self.max_chars:
            return "max_chars"
        if self.min_spaces and line.count(" ") < self.min_spaces:
            return "min_spaces"
        if self.bad_starts and line.lower().startswith(tuple(map(str.lower, self.bad_starts))):
            return "bad_starts"
        if self.max_full_stops is not None and line.count(".") / len(line) > self.max_full_stops:
            return "max_full_stops"
        if self.unique_prefix:
            if (prefix := line[: self.unique_prefix]) in seen:
                return "unique_prefix"
            seen.add(prefix)
        return None

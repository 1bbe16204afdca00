"""What `lmtrain inspect --as pairs` shows and writes."""

from collections.abc import Iterator

from lmtrain.files import datasets
from lmtrain.files.paths import user_path
from lmtrain.files.text import excerpt
from lmtrain.translation.corpus.file_names import files_of
from lmtrain.translation.corpus.pairs import Pairs
from lmtrain.translation.corpus.sides import Sides
from lmtrain.translation.corpus.sources import from_path

_SHOWN = 3


class PairSurvey:
    def __init__(
        self, path: str, source_lang: str | None = None, target_lang: str | None = None, encoding: str = "utf-8"
    ) -> None:
        self.splits = from_path(path, Sides(source_lang, target_lang), encoding)
        self.files = [] if datasets.is_saved(user_path(path)) else files_of(path, Sides(source_lang, target_lang))

    def describe(self) -> str:
        return "\n\n".join(self._describe(split, pairs) for split, pairs in self.splits.items())

    def rows(self) -> Iterator[dict[str, str]]:
        for pairs in self.splits.values():
            yield from (
                {"source": one, "target": other} for one, other in zip(pairs.sources, pairs.targets, strict=True)
            )

    def _describe(self, split: str, pairs: Pairs) -> str:
        lines = [excerpt(f"{pairs.origin}{f' ({split})' * (len(self.splits) > 1)}: {pairs.direction}", 1000)]
        for number, (source, target) in enumerate(zip(pairs.sources[:_SHOWN], pairs.targets, strict=False), 1):
            lines += [f"  {number}: {excerpt(source)}", f"     {excerpt(target)}"]
        return "\n".join([*lines, f"Pairs: {len(pairs):,}. Dropped for a blank side: {pairs.blank:,}."])

"""From a person's parallel corpus to its three splits, as text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lmtrain.core.settings import Count, ShareBelowOne
from lmtrain.errors import UserError
from lmtrain.files import hub
from lmtrain.files.paths import user_path
from lmtrain.files.splits import SPLITS, CorpusLocation, pick
from lmtrain.translation.corpus import sample, sources
from lmtrain.translation.corpus.pairs import Pairs, hold_out, mixed, sentence_hash, wording
from lmtrain.translation.corpus.sides import Sides
from lmtrain.translation.corpus.sources import files_of


@dataclass(eq=False)
class Corpus(CorpusLocation):
    """Every setting that decides the pairs in each split."""

    source_lang: str | None = None
    target_lang: str | None = None
    encoding: str | None = None
    val_ratio: ShareBelowOne = 0.05
    test_ratio: ShareBelowOne = 0.05
    held_out_pairs: Count = 1000  # the most that either ratio takes
    drop_leaks: bool = field(default=False, kw_only=True)  # whether training goes without the held-out sources

    def read(self, languages: Sequence[str] = ()) -> tuple[dict[str, Pairs], list[str]]:
        """Return the splits, and the names of their sides.

        `languages` are those to prefer, such as a trained model's.
        """
        sides = Sides(self.source_lang, self.target_lang, languages)
        self.check_hub_settings()
        corpora = [self._main(path, sides) for path in self.paths or [""]]
        given = {
            split: pick(sources.from_path(path, sides, self.encoding), split, path)
            for split, path in self.held_out_paths.items()
        }
        corpora = [own | given | self._missing_splits(own | given, len(corpora)) for own in corpora]
        splits = corpora[0] if len(corpora) == 1 else self._mixed(corpora, given)
        if self.drop_leaks:
            splits["train"] = _without_leaks(splits)
        return {split: splits[split] for split in SPLITS if split in splits}, list(sides.known_names)

    def _mixed(self, corpora: list[dict[str, Pairs]], given: dict[str, Pairs]) -> dict[str, Pairs]:
        """Join the corpora's splits. No corpus trains on a source that another holds out."""
        found = {split: [corpus[split] for corpus in corpora if split in corpus] for split in ("val", "test")}
        held_out = {split: mixed(parts) for split, parts in found.items() if parts} | given
        taken = {sentence_hash(source) for part in held_out.values() for source in part.sources}
        trains = [corpus["train"].without(taken) for corpus in corpora]
        empty = [train.origin for train in trains if not len(train)]
        if empty:
            raise UserError(f"Every source of {empty[0]} is held out as well, so it has nothing to train on.")
        return held_out | {"train": mixed(trains, self.repeats(list(map(len, trains))))}

    def _main(self, path: str, sides: Sides) -> dict[str, Pairs]:
        if path:
            others = map(user_path, self.held_out_paths.values())
            taken = [file for other in others if not hub.is_saved_dataset(other) for file in files_of(other, sides)]
            parts = sources.from_path(path, sides, self.encoding, without=taken)
            return parts | {"train": pick(parts, "train", path)}
        if self.hub:
            return sources.from_dataset(hub.hub_dataset(self.hub, self.subset, self.split), sides)
        return {"train": sample.pairs(sides)}

    def _missing_splits(self, splits: dict[str, Pairs], corpora: int) -> dict[str, Pairs]:
        train = splits["train"]
        ratios = {"val": self.val_ratio, "test": self.test_ratio}
        if "val" not in splits and not self.val_ratio:
            raise UserError("data.val_ratio=0 leaves no validation pairs. Raise it, or set data.val_path.")
        sizes = {
            split: min(max(1, round(ratio * len(train))), max(1, self.held_out_pairs // corpora))
            for split, ratio in ratios.items()
            if ratio and split not in splits
        }
        if not sizes:
            return {}
        excluded = {sentence_hash(source) for split in splits.keys() - {"train"} for source in splits[split].sources}
        parts = hold_out(train, sizes, excluded)
        empty = [split for split, part in parts.items() if not len(part)]
        if empty:
            raise UserError(
                f"{train.origin}, read as {train.direction}, has {len(train):,} pairs with "
                f"{len(set(map(sentence_hash, train.sources))):,} different sources, which leaves none for the "
                f"{empty[0]} split. Give more pairs, another data.val_ratio and data.test_ratio, or data.val_path."
            )
        return parts


def _without_leaks(splits: dict[str, Pairs]) -> Pairs:
    """Return the training pairs whose source no held-out split has. Those stay as given, so that scores compare."""
    train = splits["train"]
    held_out = {wording(source) for split, pairs in splits.items() if split != "train" for source in pairs.sources}
    kept = [index for index, source in enumerate(train.sources) if wording(source) not in held_out]
    if not kept:
        raise UserError(f"Every source of {train.origin} is held out as well. Hold out other sentences.")
    return Pairs(train.origin, train.direction, *train[kept], train.blank, len(train) - len(kept))

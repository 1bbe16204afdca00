"""Sentence pairs as text, and how they are divided into splits."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

_NO_PUNCTUATION = {code: None for code in range(0x3040) if unicodedata.category(chr(code))[0] in "PZ"}


def collapse_spaces(sentence: str) -> str:
    """Turn every run of white space into one space, so that no reader finds a line end inside a sentence."""
    return " ".join(sentence.replace("\ufeff", "").split())  # joined files leave BOMs inside


def sentence_hash(sentence: str) -> bytes:
    """Return a hash that is the same for sentences that differ only in case or in how their accents are stored."""
    return hashlib.blake2b(unicodedata.normalize("NFC", sentence).casefold().encode(), digest_size=8).digest()


def wording(sentence: str) -> str:
    """Return what sentences have in common that differ only in case, spacing or punctuation."""
    folded = unicodedata.normalize("NFKC", sentence).casefold()
    return folded.translate(_NO_PUNCTUATION) or folded


@dataclass
class Pairs:
    origin: str
    direction: str = ""  # as the corpus names its sides
    sources: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    blank: int = 0  # pairs that were dropped for a blank side
    leaked: int = 0  # pairs that were dropped because a held-out split has their source

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, indices: Iterable[int]) -> tuple[list[str], list[str]]:
        return [self.sources[i] for i in indices], [self.targets[i] for i in indices]

    def extend(self, rows: Iterable[tuple[str, str]]) -> None:
        for row in rows:
            source, target = map(collapse_spaces, row)
            if source and target:
                self.sources.append(source)
                self.targets.append(target)
            else:
                self.blank += 1

    def without(self, hashes: set[bytes]) -> "Pairs":
        kept = [index for index, source in enumerate(self.sources) if sentence_hash(source) not in hashes]
        return Pairs(self.origin, self.direction, *self[kept], self.blank)


def mixed(parts: Sequence[Pairs], repeats: Sequence[float] = ()) -> Pairs:
    """Join the parts, each repeated so many times. For a fraction of a time, pairs are taken evenly."""
    whole = Pairs(" + ".join(filter(None, (part.origin for part in parts))), parts[0].direction)
    for part, times in zip(parts, repeats or [1] * len(parts), strict=True):
        sources, targets = part[(np.arange(round(len(part) * times)) / times).astype(int).clip(max=len(part) - 1)]
        whole.sources += sources
        whole.targets += targets
        whole.blank += part.blank
    return whole


def fingerprint(splits: dict[str, Pairs]) -> str:
    digest = hashlib.sha256()
    for split, pairs in splits.items():
        for source, target in zip(pairs.sources, pairs.targets, strict=True):
            digest.update(f"{split}\t{source}\t{target}\n".encode())
    return digest.hexdigest()[:12]


def hold_out(pairs: Pairs, sizes: dict[str, int], excluded: set[bytes]) -> dict[str, Pairs]:
    """Take up to so many pairs for each split, by a hash of the source, so all its translations go the same way."""
    identities = list(map(sentence_hash, pairs.sources))
    counts = Counter(identities)
    room = dict(sizes)
    owners = {}
    for source in sorted(counts.keys() - excluded):
        if not any(room.values()):
            break
        split = next((split for split, left in room.items() if left >= counts[source]), None)
        if split:
            owners[source] = split
            room[split] -= counts[source]
    splits = np.array([owners.get(source, "train") for source in identities])
    parts = {split: Pairs("", pairs.direction, *pairs[np.flatnonzero(splits == split)]) for split in ("train", *sizes)}
    parts["train"].origin, parts["train"].blank = pairs.origin, pairs.blank
    return parts

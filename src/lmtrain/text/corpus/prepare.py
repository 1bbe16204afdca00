"""From a person's text to cached tokens: read, filter, split, train a tokenizer, encode."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, Literal

from pydantic import Field

from lmtrain.core.settings import Count, Natural, Positive, Share, ShareBelowOne
from lmtrain.errors import UserError
from lmtrain.files.digests import digest, file_digest
from lmtrain.files.splits import SPLITS, CorpusLocation
from lmtrain.files.text import split_at
from lmtrain.files.writing import write_text
from lmtrain.text import tokenizer
from lmtrain.text.chat.choice import for_chats, read_template
from lmtrain.text.chat.conversations import Conversation, text_of
from lmtrain.text.chat.token_files import conversations_of, deal_out, features_in, write_chats
from lmtrain.text.corpus import sample, sources
from lmtrain.text.corpus.overlap import Overlap
from lmtrain.text.corpus.readers import Document
from lmtrain.text.corpus.sources import Source
from lmtrain.text.corpus.token_files import Spool, TokenFile, cached, write_tokens
from lmtrain.text.model_tokenizer import open_tokenizer
from lmtrain.text.tokenizer import TextTokenizer, Words

log = logging.getLogger(__name__)

Mode = Literal["packed", "lines", "documents", "chats"]
_MOST_OVERLAP = 0.9  # of the training text, that may be dropped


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
            rule = self._broken_rule(line.strip(), seen)
            if rule:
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
            prefix = line[: self.unique_prefix]
            if prefix in seen:
                return "unique_prefix"
            seen.add(prefix)
        return None


@dataclass
class PreparedCorpus:
    folder: Path
    tokenizer: TextTokenizer
    splits: dict[str, TokenFile]
    origins: dict[str, str]  # of the splits that were not cut from the training text
    fingerprint: str
    token_counts: list[int]  # in the training split
    dropped: dict[str, int]  # lines or conversations, by cause
    overlap: int = 0  # the bytes that were dropped from training, as a held-out split has them
    notice: str = ""  # that a chat template is not the model's own

    @property
    def training_bytes(self) -> int:
        return int(self.tokenizer.byte_counts() @ self.token_counts)


@dataclass(eq=False)
class Corpus(CorpusLocation):
    """Every setting that decides the tokens."""

    text_column: str | None = "text"  # None: `text`, unless the records are conversations
    encoding: str | None = None

    val_ratio: ShareBelowOne = 0.1
    test_ratio: ShareBelowOne = 0.0
    held_out_megabytes: Positive = 4.0  # the most that either ratio takes

    tokenizer: str = "bpe"
    vocab_size: Annotated[Count, Field(ge=257, le=2**20)] = 2048
    min_frequency: Count = 2
    tokenizer_min_chars: Natural = 0  # BPE learns from documents longer than this
    tokenizer_megabytes: Positive = 10.0  # and from this much of them, which bounds its memory

    mode: Mode = "packed"
    filter: LineFilter = field(default_factory=LineFilter)
    context: Annotated[Count, Field(ge=2)] = 128
    cache_dir: str | None = None
    words: Words = field(default="bounded", kw_only=True)
    chat_template: str | None = field(default=None, kw_only=True)
    drop_held_out: bool = field(default=False, kw_only=True)  # from training, the text that a held-out split has

    def prepare(self, given: TextTokenizer | None = None) -> PreparedCorpus:
        """Return the cached tokens, after building them if need be. `given` replaces the tokenizer of the settings."""
        if self.val_ratio + self.test_ratio >= 1:
            raise UserError("data.val_ratio and data.test_ratio leave nothing to train on. Lower one of them.")
        if self.mode != "lines" and self.filter != LineFilter():
            log.warning(f"data.filter is for data.mode=lines, and does nothing to data.mode={self.mode}.")
        if given is None and self.tokenizer != "bpe":
            given = TextTokenizer.named(self.tokenizer, self.words)
        found = self.sources()
        digests = {split: source.digest() for split, source in found.items()}
        for split in found.keys() - {"train"}:
            if digests[split] == digests["train"]:
                raise UserError(
                    f"{found[split].name} is the training text over again. Hold out other text for {split}."
                )

        has_mask = self.mode == "chats"
        if self.chat_template and not has_mask:
            raise UserError("data.chat_template is for conversations, and this run reads plain text. Leave it out.")
        template = read_template(self.chat_template) if self.chat_template else None

        def build(folder: Path) -> dict[str, Any]:
            log.info(f"Turning {found['train'].name} into tokens")
            notes = self._build_chats(folder, found, given, template) if has_mask else self._build(folder, found, given)
            if digests != {split: source.digest() for split, source in found.items()}:
                raise UserError("The text changed while it was being read. Run again once it is complete.")
            return notes

        unused = {"path", "val_path", "test_path", "cache_dir", "tokenizer"}
        if not has_mask:  # only conversations are cut to the context before they are stored
            unused.add("context")
        settings = {name: value for name, value in self.settings_of(Corpus).items() if name not in unused}
        given_tokenizer = (given.definition, given.conventions) if given else None
        inputs = [digests, settings, given_tokenizer, template]
        folder, notes = cached(self.cache_dir, inputs, build)
        kept = (folder / tokenizer.FILE).read_text("utf-8"), notes.pop("conventions")
        stored = given if given and kept == given_tokenizer else open_tokenizer(*kept)
        names = notes.pop("splits")
        splits = {split: TokenFile(folder / f"{split}.bin", stored.size, stored.end, has_mask) for split in names}
        return PreparedCorpus(folder, stored, splits, {split: source.name for split, source in found.items()}, **notes)

    def sources(self) -> dict[str, Source]:
        found = sources.sources_at(self, self.text_column or "text", self.encoding)
        if "train" in found:
            return found
        return {"train": sources.from_texts(sample.CREDIT, sample.python_documentation())} | found

    def _build(self, folder: Path, found: dict[str, Source], given: TextTokenizer | None) -> dict[str, Any]:
        dropped: Counter[str] = Counter()
        with ExitStack() as scratch:
            seen = set[str]()

            def spool(documents: Iterable[Document]) -> Spool:
                return Spool.write(scratch.enter_context(TemporaryFile(dir=folder)), documents)

            def read(source: Source) -> Spool:
                whole = spool(documents_of(source, self.mode, self.filter, seen, dropped))
                self._refuse_empty(len(whole), source.name, dropped)
                return whole

            corpora = [read(source) for source in found["train"].parts or [found["train"]]]
            named = {split: read(found[split]) for split in SPLITS[1:] if split in found}
            divided = [self._hold_out({"train": corpus} | named) for corpus in corpora]
            spools = divided[0]
            if len(divided) > 1:  # each corpus gives its own share of the held-out text, before any of it is repeated
                repeats = self.repeats([parts["train"].size for parts in divided])
                for split in spools.keys() - named.keys():
                    times = repeats if split == "train" else [1.0] * len(divided)
                    copies = [parts[split].repeated(count) for parts, count in zip(divided, times, strict=True)]
                    spools[split] = spool(itertools.chain.from_iterable(copies))
            overlap = self._overlap(spools)
            if overlap.size:
                spools["train"] = spool(overlap.rest())
            chosen = given or self._train_tokenizer(spools["train"])
            files = {}
            for split, text in spools.items():
                files[split] = write_tokens(folder / f"{split}.bin", text, chosen, self._token_rules(split, dropped))
                self._refuse_empty(len(files[split]), f"the {split} split", dropped)
        content = "".join(split + file_digest(file.path) for split, file in files.items())
        return _finish(folder, chosen, files, content, dropped) | {"overlap": overlap.size}

    def _build_chats(
        self, folder: Path, found: dict[str, Source], given: TextTokenizer | None, template: str | None
    ) -> dict[str, Any]:
        if self.weights:
            raise UserError("data.weights does not apply to chats. Leave it out, or list a file several times.")
        ratios = {"test": self.test_ratio} if self.test_ratio else {}
        ratios = {split: ratio for split, ratio in (ratios | {"val": self.val_ratio}).items() if split not in found}
        if next(found["train"].records(), None) is None:
            raise UserError(f"There is no conversation in {found['train'].name}. Name a table or JSON file of some.")
        dealt = deal_out(found["train"], ratios)

        def chats(split: str) -> Iterator[tuple[str, Conversation]]:
            if split in found and split != "train":
                return conversations_of(found[split])
            return itertools.compress(conversations_of(found["train"]), dealt == split)

        if given is None:
            with TemporaryFile(dir=folder) as scratch:
                turns = ([f"{turn['role']}\n{text_of(turn)}"] for _, chat in chats("train") for turn in chat.messages)
                given = self._train_tokenizer(Spool.write(scratch, turns))
        losses: Counter[str] = Counter()
        chosen, notice = for_chats(given, features_in(found.values(), losses), template)
        splits = [split for split in SPLITS if split in found or split in ratios]
        files = {
            split: write_chats(folder / f"{split}.bin", chats(split), chosen, self.context, losses) for split in splits
        }
        # Not of the tokens, because some templates write today's date, and the run must resume tomorrow.
        content = "".join(split + digest(repr(chat), 16) for split in splits for _, chat in chats(split))
        return _finish(folder, chosen, files, content + chosen.template.source, losses) | {"notice": notice}

    def _hold_out(self, spools: dict[str, Spool]) -> dict[str, Spool]:
        size = spools["train"].size
        whole = self.mode != "packed"
        for split, ratio in (("test", self.test_ratio), ("val", self.val_ratio)):
            if split not in spools and (ratio or split == "val"):
                wanted = min(ratio * size, self.held_out_megabytes * 1e6, spools["train"].size)
                spools["train"], spools[split] = spools["train"].cut_off(wanted, whole)
                if not (ratio and len(spools[split]) and len(spools["train"])):
                    what = f"{len(spools['train']) + len(spools[split]):,} {self.mode}" if whole else f"{size:,} bytes"
                    raise UserError(
                        f"data.{split}_ratio={ratio:g} of {what} leaves no {'validation' if split == 'val' else split} "
                        f"tokens, or none to train on. Give more text, another ratio, or data.{split}_path."
                    )
        return {split: spools[split] for split in SPLITS if split in spools}

    def _overlap(self, spools: dict[str, Spool]) -> Overlap:
        train = spools["train"]
        if not self.drop_held_out:
            return Overlap(train, [])
        overlap = Overlap.between(train, [spool for split, spool in spools.items() if split != "train"])
        if overlap.size > _MOST_OVERLAP * train.size:
            raise UserError(
                f"The held-out text repeats {overlap.size / train.size:.0%} of the training text, so its score would "
                "measure only memory. Hold out other text with data.val_path, or if the repeats are what the model "
                "should learn, set data.drop_held_out=false."
            )
        return overlap

    def _train_tokenizer(self, spool: Spool) -> TextTokenizer:
        texts = list(spool.sample(self.tokenizer_megabytes * 1e6, self.tokenizer_min_chars))
        if not texts:
            raise UserError(
                f"No document has over {self.tokenizer_min_chars} characters, so the tokenizer has nothing to learn "
                "from. Lower data.tokenizer_min_chars."
            )
        return TextTokenizer.train(texts, self.vocab_size, self.min_frequency, self.words)

    def _token_rules(self, split: str, dropped: Counter[str]) -> Callable[[int], bool]:
        kept = 0

        def keep(tokens: int) -> bool:
            nonlocal kept
            rule = self.filter.broken_token_rule(tokens, kept) if self.mode == "lines" else None
            if rule:
                dropped[rule] += 1
                return False
            if split == "train":
                kept += 1
            return True

        return keep

    def _refuse_empty(self, amount: int, name: str, dropped: Counter[str]) -> None:
        if amount:
            return
        rules = dropped.keys() - {"blank"}
        if rules:
            worst = max(rules, key=lambda rule: dropped[rule])
            raise UserError(
                f"The filter left no line of {name}. Loosen data.filter.{worst}, which "
                f"dropped the most, or set it to null.\nLines dropped: {self.filter.report(dropped)}"
            )
        raise UserError(f"There is no text in {name}. Name a file that holds some.")


def _finish(
    folder: Path, chosen: TextTokenizer, files: dict[str, TokenFile], content: str, dropped: Counter[str]
) -> dict[str, Any]:
    """Store the tokenizer, and return the notes of the cache's entry."""
    write_text(folder / tokenizer.FILE, chosen.definition)
    return {
        "splits": list(files),
        "conventions": chosen.conventions,
        "fingerprint": hashlib.sha256((chosen.definition + content).encode()).hexdigest()[:12],
        "token_counts": files["train"].counts().tolist(),
        "dropped": dropped,
    }


def documents_of(
    source: Source, mode: Mode, line_filter: LineFilter, seen: set[str], dropped: Counter[str]
) -> Iterator[Document]:
    """Yield the pieces of text that each get an end token: lines, paragraphs or whole documents."""
    if mode == "lines":
        lines = (line for document in source.documents() for line in split_at("\n", document))
        yield from ([line] for line in line_filter.filter_lines(lines, seen, dropped))
    elif mode == "documents" and source.is_one_text:  # its paragraphs, or its lines if hardly any are blank
        chunks = iter(next(source.documents()))
        start = next(chunks, "")
        in_paragraphs = start.strip().count("\n\n") > start.count("\n") / 50
        parts = split_at("\n\n" if in_paragraphs else "\n", itertools.chain([start], chunks))
        yield from ([part.strip("\n")] for part in parts)
    else:
        yield from source.documents()

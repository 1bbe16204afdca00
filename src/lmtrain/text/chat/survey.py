"""What a model would learn from conversations, for `lmtrain inspect --as text --model`."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files.text import excerpt
from lmtrain.text.chat.choice import for_chats, read_template
from lmtrain.text.chat.samples import Sample
from lmtrain.text.chat.token_files import conversations_of, describe_notes, features_in, samples_to_learn
from lmtrain.text.corpus.sources import TextSurvey, chat_row
from lmtrain.text.defaults import chat_context
from lmtrain.text.trained_causal import TrainedLanguageModel

_SHOWN = 3  # conversations
_LONGEST_SHOWN = 2000  # characters of a prompt or an answer
_OPEN, _CLOSE = "\u27e6", "\u27e7"  # white square brackets, which hardly any text has


class ChatSurvey(TextSurvey):
    """It takes the same steps as a fine-tune of the model does."""

    def __init__(
        self, path: str, model: Any, chat_template: str | None = None, context: int | None = None, **options: Any
    ) -> None:
        super().__init__(path, **options)
        if not isinstance(model, TrainedLanguageModel):
            raise UserError(f"--model holds a {model.kind}. Name a causal language model, or leave it out.")
        if not all(source.holds_chats(options.get("text_column")) for source in self.splits.values()):
            raise UserError(f"{path} is read as plain text, all of which is learnt. Leave out --model.")
        if context is not None and context < 2:
            raise UserError("--context must be at least 2.")
        self.context = context or chat_context(model)
        named = read_template(chat_template) if chat_template else None
        self.tokenizer, self.notice = for_chats(model.tokenizer, features_in(self.splits.values()), named)

    def describe(self) -> str:
        lines = []
        for source in self.splits.values():
            notes = Counter[str]()
            chats = samples = learnt = 0
            lines.append(f"{excerpt(source.name, 1000)}, with what is learnt between {_OPEN} and {_CLOSE}:")
            for where, chat in conversations_of(source, notes):
                found = samples_to_learn(chat, self.tokenizer, self.context, where, notes)
                chats += 1
                samples += len(found)
                learnt += sum(sample.is_answer.sum() for sample in found)
                if chats <= _SHOWN:
                    lines += [f"\n{where}:\n{self._marked(sample, _LONGEST_SHOWN)}" for sample in found[:_SHOWN]]
            lines.append(f"\nConversations: {chats:,}. Samples: {samples:,}. Tokens learnt: {learnt:,}.")
            lines.append(f"Of the conversations: {describe_notes(notes)}.")
        return "\n".join([*lines, self.notice]).strip()

    def rows(self) -> Iterator[dict[str, Any]]:
        for source in self.splits.values():
            for where, chat in conversations_of(source):
                samples = samples_to_learn(chat, self.tokenizer, self.context, where, Counter())
                learnt = [text for sample in samples for text, is_answer in self._runs(sample) if is_answer]
                yield chat_row(chat) | {"rendered": "\n\n".join(map(self._marked, samples)), "learnt": "".join(learnt)}

    def _runs(self, sample: Sample) -> Iterator[tuple[str, bool]]:
        """Yield the text of each run of tokens that are all learnt, or all not."""
        start = 0
        for is_answer, run in groupby(sample.is_answer.tolist()):
            stop = start + len(list(run))
            yield self.tokenizer.template.decode(sample.tokens[start:stop]), is_answer
            start = stop

    def _marked(self, sample: Sample, longest: int | None = None) -> str:
        """With `longest`, it is for a terminal, which must not be sent a file's control characters."""
        pieces = []
        for text, is_answer in self._runs(sample):
            if longest:
                text = text if len(text) <= longest else f"{text[: longest // 2]} ... {text[-longest // 2 :]}"
                text = "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)
            pieces.append(f"{_OPEN}{text}{_CLOSE}" if is_answer else text)
        return "".join(pieces)

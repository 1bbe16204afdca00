"""A trained causal language model and its verbs: what `lmtrain.load` returns for one."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import BeforeValidator, Field

from lmtrain.core.settings import Count, Natural, NonNegative, Positive, Share, build, checked
from lmtrain.core.stored import scored_on
from lmtrain.errors import UserError, refuses_unknown_options
from lmtrain.files.paths import StrPath, user_path
from lmtrain.files.text import split_at
from lmtrain.nn.sampling import sample
from lmtrain.text.chat.conversations import as_plain_text, read_conversation
from lmtrain.text.chat.token_files import conversations_of
from lmtrain.text.config import is_encoder_config
from lmtrain.text.corpus.sources import source_of
from lmtrain.text.examples import SCORING_TOKENS
from lmtrain.text.generation import Continuation, continue_prompts
from lmtrain.text.losses import losses_by_row
from lmtrain.text.trained import BASELINE, TrainedTextModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

log = logging.getLogger(__name__)

PROMPTS_AT_ONCE = 64


def _as_several(stop: Any) -> Any:
    return (stop,) if isinstance(stop, str) else stop or ()


@dataclass(frozen=True)
class Sampling:
    max_tokens: Natural = 200
    temperature: NonNegative = 0.8  # 0: always the likeliest token
    top_k: Count | None = None
    top_p: Annotated[Share, Field(gt=0)] = 1.0
    seed: Natural | None = None  # None: other text each time
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_several)] = ()
    repetition_penalty: Positive = 1.0


class TrainedLanguageModel(TrainedTextModel):
    """A causal language model. Its verbs are `generate`, `chat`, `score`, `evaluate` and, with recursions, `depths`."""

    published: ClassVar = {"transformer_lm": "a causal language model, such as HuggingFaceTB/SmolLM2-135M-Instruct"}

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return "model_type" in config and not is_encoder_config(config)

    @refuses_unknown_options
    def generate(
        self,
        prompt: str | Sequence[str] = "",
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        repetition_penalty: float = 1.0,
    ) -> Any:
        """Continue a prompt, or each of a list of prompts, until an end token or `max_tokens`.

        Args:
            prompt: The start of the text. Of a long one, the model reads as much of the end as fits its context.
            max_tokens: The most tokens to add.
            temperature: Divides the logits. 0 takes the likeliest token.
            top_k: Sample from this many of the likeliest tokens.
            top_p: Sample from the likeliest tokens that hold this much probability.
            seed: The same seed gives the same text. By default the text differs each time.
            stop: A text, or several, before which the continuation ends.
            repetition_penalty: Above 1, makes each token that the model can see less likely to come again.

        Returns:
            The prompt with its continuation, or a list of those.

        Example:
            >>> model.generate("ROMEO:", max_tokens=50, seed=1)
        """
        sampling = build(Sampling, locals())
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        endings = self.continue_tokens([*map(self._prompt_tokens, prompts)], sampling)
        texts = [start + ending for start, ending in zip(prompts, endings, strict=True)]
        return texts[0] if isinstance(prompt, str) else texts

    @refuses_unknown_options
    def stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        repetition_penalty: float = 1.0,
    ) -> Iterator[str]:
        """Continue a prompt as `generate` does, and yield the text as it comes.

        Args:
            prompt, max_tokens, temperature, top_k, top_p, seed, stop, repetition_penalty: As in `generate`.

        Returns:
            An iterator over the pieces of the continuation, without the prompt.

        Example:
            >>> for piece in model.stream("ROMEO:"):
            ...     print(piece, end="")
        """
        sampling = build(Sampling, locals())
        return (piece for _, piece in self._pieces([self._prompt_tokens(prompt)], sampling))

    @refuses_unknown_options
    def chat(
        self,
        messages: Any,
        system: str | None = None,
        *,
        max_tokens: int = 512,
        temperature: float = 0.2,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        repetition_penalty: float = 1.0,
    ) -> Any:
        """Answer a conversation, or each of a list of conversations.

        Args:
            messages: The user's message, or a list of messages such as `{"role": "user", "content": "Hello"}`.
            system: A system message, for a conversation that has none.
            max_tokens, temperature, top_k, top_p, seed, stop, repetition_penalty: As in `generate`.

        Returns:
            The assistant's answer alone, or a list of those.

        Example:
            >>> model.chat("What is a GARCH model?", system="Answer in one sentence.")
        """
        sampling = build(Sampling, locals())
        is_batch = isinstance(messages, list | tuple) and messages and not isinstance(messages[0], Mapping)
        rows = [self._chat_tokens(one, system) for one in (messages if is_batch else [messages])]
        answers = self.continue_tokens(rows, sampling, is_chat=True)
        return answers if is_batch else answers[0]

    @refuses_unknown_options
    def stream_chat(
        self,
        messages: Any,
        system: str | None = None,
        *,
        max_tokens: int = 512,
        temperature: float = 0.2,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        repetition_penalty: float = 1.0,
    ) -> Iterator[str]:
        """Answer one conversation as `chat` does, and yield the text as it comes.

        Args:
            messages, system, max_tokens, temperature, top_k, top_p, seed, stop, repetition_penalty: As in `chat`.

        Returns:
            An iterator over the pieces of the answer.

        Example:
            >>> for piece in model.stream_chat("Hello"):
            ...     print(piece, end="")
        """
        sampling = build(Sampling, locals())
        return (piece for _, piece in self._pieces([self._chat_tokens(messages, system)], sampling, is_chat=True))

    @refuses_unknown_options
    def score(self, source: Any, encoding: str = "utf-8", text_column: str | None = None) -> "DataFrame":
        """Give each line of a text file, or each document or conversation, its own loss.

        Args:
            source, encoding, text_column: As in `evaluate`. In a folder, each text file is one document.

        Returns:
            A table of the `text`, its scored `tokens`, their mean `loss` in nats, and the `perplexity`. A blank
            text has a row with no loss, and a DataFrame's index is kept.

        Example:
            >>> model.score(["The cat sat.", "Sat cat the."])["perplexity"]
        """
        import pandas as pd  # slow to import

        found = source_of(source, encoding, text_column or self.data.get("text_column", "text"), keeps_blanks=True)
        if self.holds_chats(found, text_column):
            chats = [*conversations_of(found)]
            texts = [as_plain_text(chat) for _, chat in chats]
            rows = [self.chat_tokenizer.encode_answers(chat, where) for where, chat in chats]
        else:
            documents = found.documents()
            texts = [*split_at("\n", next(documents))] if found.is_one_text else [*map("".join, documents)]
            rows = [self._scored_tokens(text) for text in texts]
        if not texts:
            raise UserError(f"There is no text in {found.name}. Give some to score.")
        with self.autocast():
            nats, counts = losses_by_row(self.network, rows, min(self.positions, max(self.context, SCORING_TOKENS)))
        loss = pd.Series(nats) / counts
        table = pd.DataFrame({"text": texts, "tokens": counts, "loss": loss, "perplexity": np.exp(loss)})
        return table.set_axis(source.index) if isinstance(source, pd.DataFrame | pd.Series) else table

    def export(self, folder: StrPath, overwrite: bool = False, dtype: str | None = None) -> Path:
        """Write the model as a folder that `lmtrain.load` and transformers open, or as a file for llama.cpp.

        Args:
            folder: Where to write. A name that ends in `.gguf` gives one file in that format.
            overwrite: Whether to write over a file, or into a folder that is not empty.
            dtype: The type of the matrices in a GGUF file: `f32`, `f16` (the default) or `q8_0`.

        Returns:
            The folder or file.

        Example:
            >>> lmtrain.load("runs/chat").export("mine.gguf", dtype="q8_0")
        """
        path = user_path(folder)
        if path.suffix.lower() != ".gguf":
            if dtype:
                raise UserError(
                    "A folder is always in float32. Leave out the dtype, or name a file that ends in .gguf."
                )
            return super().export(folder, overwrite)
        from lmtrain.text.formats import gguf_file  # slow to import

        if path.exists() and not overwrite:
            raise UserError(f"{path} exists. Name a new file, or pass --overwrite (overwrite=True in Python).")
        options = checked(gguf_file.write, {"dtype": (dtype or "f16").lower()})
        favours_chat = self.is_foreign or self.data["mode"] == "chats"
        gguf_file.write(path, self.network, self.tokenizer, self.positions, self._start, favours_chat, **options)
        return path

    @torch.no_grad()
    def depths(self, text: str) -> list[tuple[str, int]]:
        """Show how many recursions each token of a text takes in a Mixture-of-Recursions model.

        Args:
            text: Any text.

        Returns:
            Each token's text, with its number of recursions.

        Example:
            >>> model.depths("To be, or not to be")
        """
        tokens, depths = self.tokenizer.encode(text), []
        start = self._start
        for row in torch.tensor(start + tokens, device=self.network.device).split(self.context) if tokens else ():
            depth_N = self.network.hidden(row[None], row.new_tensor([len(row)])).depth_N
            if depth_N is None:
                raise UserError(f"A {self.kind} model gives every token the same depth. Train experiment=mor_lm.")
            depths += depth_N.tolist()
        return list(zip(self.tokenizer.decode_stream(tokens), depths[len(start) :], strict=False))

    def depth_figure(self, text: str) -> "Figure":
        """Draw a text with each token coloured by its number of recursions.

        Args:
            text: Any text. The picture has room for about a thousand characters.

        Returns:
            A matplotlib figure.

        Example:
            >>> model.depth_figure("To be, or not to be").savefig("depth.png")
        """
        from lmtrain.text import pictures  # matplotlib is slow to import

        return pictures.depth_use(self.depths(text), self.network_config().get("recursions", 1))

    def describe(self, metrics: dict[str, Any]) -> str:
        depth = f" A token takes {metrics['mean_depth']:.2f} recursions on average." if "mean_depth" in metrics else ""
        return (
            f"On {scored_on(metrics, 'this text')} ({metrics['tokens']:,} tokens) the model needs "
            f"{metrics['bits_per_byte']:.3f} bits a byte, "
            f"beside {metrics['baseline_bits_per_byte']:.3f} for {BASELINE}.{depth}"
        )

    def continue_tokens(self, rows: list[list[int]], sampling: Sampling, is_chat: bool = False) -> list[str]:
        texts = [""] * len(rows)
        for row, piece in self._pieces(rows, sampling, is_chat):
            texts[row] += piece
        return texts

    def _pieces(self, rows: list[list[int]], sampling: Sampling, is_chat: bool = False) -> Iterator[tuple[int, str]]:
        """Yield pieces of the continuations as they come, each after its row."""
        generator = torch.Generator()  # the CPU's, so that a seed draws the same numbers for every device
        generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
        pick = partial(
            sample, temperature=sampling.temperature, top_k=sampling.top_k, top_p=sampling.top_p, generator=generator
        )
        ends = {*self.tokenizer.ends, *([self.chat_tokenizer.template.turn_end] if is_chat else [])}
        word_start = b" " if is_chat and not self.chat_tokenizer.is_byte_level else b""  # SentencePiece's is no text
        for first in range(0, len(rows), PROMPTS_AT_ONCE):
            prompts, stopped = rows[first : first + PROMPTS_AT_ONCE], set[int]()
            texts = [Continuation(sampling.stop) for _ in prompts]
            steps = continue_prompts(
                self.network,
                prompts,
                self.positions,
                ends,
                sampling.max_tokens,
                pick,
                sampling.repetition_penalty,
                stopped,
                self.autocast,
            )
            for number, step in enumerate(steps):
                for row, token in step.items():
                    if piece := texts[row].add(
                        self.tokenizer.token_bytes[token].removeprefix(word_start * (not number))
                    ):
                        yield first + row, piece
                    if texts[row].is_stopped:
                        stopped.add(row)
            yield from ((row, piece) for row, text in enumerate(texts, first) if (piece := text.add(b"", final=True)))

    @property
    def _start(self) -> list[int]:
        """A model of lines or documents always saw the end token first. One of packed text began anywhere."""
        return [self.tokenizer.end] if self.data["mode"] in ("lines", "documents") else self.tokenizer.start

    def _prompt_tokens(self, prompt: str) -> list[int]:
        tokens = self._warn_if_long(self.tokenizer.encode(prompt))
        return self._start + tokens or [self.tokenizer.end]

    def _chat_tokens(self, messages: Any, system: str | None) -> list[int]:
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        conversation = read_conversation({"messages": turns, "system": system}, "The conversation")
        if not conversation.messages or conversation.messages[-1]["role"] in ("system", "assistant"):
            raise UserError("The conversation has nothing to answer. End it with a message of the user's.")
        return self._warn_if_long(self.chat_tokenizer.encode_prompt(conversation, "The conversation"))

    def _scored_tokens(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The first token has nothing to follow from, so a text of only one gets the end token before it."""
        tokens = self._start + self.tokenizer.encode(text)
        tokens = tokens if len(tokens) > 1 or self._start else [self.tokenizer.end, *tokens]
        return np.array(tokens), np.ones(len(tokens), bool)

    def _warn_if_long(self, tokens: list[int]) -> list[int]:
        if len(tokens) > self.positions:
            log.warning(f"The prompt has {len(tokens):,} tokens, and the model reads only the last {self.positions:,}.")
        return tokens

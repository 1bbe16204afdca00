"""A trained causal language model: what `lmtrain.load` returns for one. It generates, chats and scores text."""

import copy
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack
from unicodedata import east_asian_width

import numpy as np
import torch

from lmtrain.core.settings import Count, Share, build, checked
from lmtrain.core.stored import scored_on
from lmtrain.errors import UserError, refuses_unknown_options
from lmtrain.files.paths import StrPath, user_path
from lmtrain.files.writing import sole_writer
from lmtrain.text import ppmd
from lmtrain.text.chat.conversations import as_plain_text, read_conversation
from lmtrain.text.chat.probes import features_of
from lmtrain.text.chat.template import pieces_of
from lmtrain.text.chat.token_files import records_of, samples_to_learn
from lmtrain.text.config import is_encoder_config
from lmtrain.text.corpus.prepare import PreparedCorpus
from lmtrain.text.corpus.sources import Source
from lmtrain.text.examples import SCORING_TOKENS, Examples, losses_by_row
from lmtrain.text.generation import PROMPTS_AT_ONCE, Continuation, Sampling, SamplingOptions, continue_prompts
from lmtrain.text.networks.recursions import MixtureOfRecursions
from lmtrain.text.trained import BASELINE, TableOptions, TrainedTextModel, open_texts, rows_of_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

log = logging.getLogger(__name__)

_CHAT_DEFAULTS = {"max_tokens": 512, "temperature": 0.2}
_PICTURE_COLUMNS, _PICTURE_ROWS = 80, 16


class TrainedLanguageModel(TrainedTextModel):
    """A causal language model. Its methods are `generate`, `chat`, `score`, `evaluate` and `depths`."""

    published: ClassVar = {"transformer_lm": "a causal language model, such as HuggingFaceTB/SmolLM2-135M-Instruct"}

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return "model_type" in config and not is_encoder_config(config)

    @refuses_unknown_options
    def generate(self, prompt: str | Sequence[str] = "", **options: Unpack[SamplingOptions]) -> Any:
        """Continue a prompt, or each of a list of prompts, until an end token or `max_tokens`.

        Args:
            prompt: The start of the text. Of a long one, the model reads as much of the end as fits its context.
            max_tokens: The most tokens to add, 200 by default.
            temperature: Divides the logits, and is 0.8 by default. 0 takes the likeliest token.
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
        sampling = build(Sampling, options)
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        endings = self.continue_tokens([self._prompt_tokens(one) for one in prompts], sampling)
        texts = [start + ending for start, ending in zip(prompts, endings, strict=True)]
        return texts[0] if isinstance(prompt, str) else texts

    @refuses_unknown_options
    def stream(self, prompt: str = "", **options: Unpack[SamplingOptions]) -> Iterator[str]:
        """Continue a prompt as `generate` does, and yield the text as it comes.

        Args:
            prompt, max_tokens, temperature, top_k, top_p, seed, stop, repetition_penalty: As in `generate`.

        Returns:
            An iterator over the pieces of the continuation, without the prompt.

        Example:
            >>> for piece in model.stream("ROMEO:"):
            ...     print(piece, end="")
        """
        sampling = build(Sampling, options)
        return (piece for _, piece in self._pieces([self._prompt_tokens(prompt)], sampling))

    @refuses_unknown_options
    def chat(
        self, messages: Any, system: str | None = None, tools: Any = None, **options: Unpack[SamplingOptions]
    ) -> Any:
        """Answer a conversation, or each of a list of conversations.

        Args:
            messages: The user's message, or a list of messages such as `{"role": "user", "content": "Hello"}`.
            system: A system message, for a conversation that has none.
            tools: The tools that the model may call, as a list of JSON schemas. A call is part of the answer's text.
            max_tokens, temperature: As in `generate`, but 512 and 0.2 by default.
            top_k, top_p, seed, stop, repetition_penalty: As in `generate`.

        Returns:
            The assistant's answer alone, or a list of those.

        Example:
            >>> model.chat("What is a GARCH model?", system="Answer in one sentence.")
        """
        sampling = build(Sampling, {**_CHAT_DEFAULTS, **options})
        is_batch = isinstance(messages, list | tuple) and messages and not isinstance(messages[0], Mapping)
        rows = [self._chat_tokens(one, system, tools) for one in (messages if is_batch else [messages])]
        answers = self.continue_tokens(rows, sampling, is_chat=True)
        return answers if is_batch else answers[0]

    @refuses_unknown_options
    def stream_chat(
        self, messages: Any, system: str | None = None, tools: Any = None, **options: Unpack[SamplingOptions]
    ) -> Iterator[str]:
        """Answer one conversation as `chat` does, and yield the text as it comes.

        Args:
            messages, system, tools: As in `chat`.
            max_tokens, temperature, top_k, top_p, seed, stop, repetition_penalty: The same.

        Returns:
            An iterator over the pieces of the answer.

        Example:
            >>> for piece in model.stream_chat("Hello"):
            ...     print(piece, end="")
        """
        sampling = build(Sampling, {**_CHAT_DEFAULTS, **options})
        rows = [self._chat_tokens(messages, system, tools)]
        return (piece for _, piece in self._pieces(rows, sampling, is_chat=True))

    @refuses_unknown_options
    def score(self, source: Any, **options: Unpack[TableOptions]) -> "DataFrame":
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

        found = open_texts(source, self.data, keeps_blanks=True, **options)
        if self.holds_chats(found, options.get("text_column")):
            texts, samples = self._scored_chats(found)
        else:
            texts = rows_of_text(found)
            samples = [[self._scored_tokens(text)] for text in texts]
        if not texts:
            raise UserError(f"There is no text in {found.name}. Give some to score.")
        context = min(self.positions, max(self.context, SCORING_TOKENS))
        with self.autocast():
            nats, counts = losses_by_row(self.network, [one for of_text in samples for one in of_text], context)
        text_of_sample = np.repeat(np.arange(len(texts)), [len(of_text) for of_text in samples])
        nats = np.bincount(text_of_sample, nats, len(texts))
        counts = np.bincount(text_of_sample, counts, len(texts)).astype(int)
        loss = pd.Series(nats) / counts
        table = pd.DataFrame({"text": texts, "tokens": counts, "loss": loss, "perplexity": np.exp(loss)})
        return table.set_axis(source.index) if isinstance(source, pd.DataFrame | pd.Series) else table

    def export(self, folder: StrPath, overwrite: bool = False, dtype: str | None = None) -> Path:
        """Write the model as a folder that `lmtrain.load` and transformers open, or as a file for llama.cpp.

        Args:
            folder: Where to write. A name that ends in `.gguf` gives a file in that format, and beside it one that
                ends in `.Modelfile`, for Ollama.
            overwrite: Whether to write over a file, or into a folder that is not empty.
            dtype: The type of the matrices in a GGUF file: `f32`, `f16` (the default) or `q8_0`.

        Returns:
            The folder or file.

        Example:
            >>> lmtrain.load("runs/chat").export("mine.gguf", dtype="q8_0")
        """
        if isinstance(self.network, MixtureOfRecursions) and self.network.is_dialled:
            raise UserError("An export keeps every depth. Export the whole model, and call at_depth once you load it.")
        path = user_path(folder)
        if path.suffix.lower() != ".gguf":
            if dtype:
                raise UserError(
                    "A folder is always in float32. Leave out the dtype, or name a file that ends in .gguf."
                )
            return super().export(folder, overwrite)
        from lmtrain.text.formats import gguf_file, modelfile  # slow to import

        options = checked(gguf_file.write, {"dtype": (dtype or "f16").lower()})
        favours_chat = self.is_foreign or self.data["mode"] == "chats"
        with sole_writer(path):
            for file in (path, modelfile.path_beside(path)):
                if file.exists() and not overwrite:
                    raise UserError(f"{file} exists. Name a new file, or pass --overwrite (overwrite=True in Python).")
            start = gguf_file.write(
                path, self.network, self.tokenizer, self.positions, self._start, favours_chat, **options
            )
            modelfile.write(path, self.tokenizer, start, _CHAT_DEFAULTS["temperature"])
        return path

    def at_depth(self, recursions: Count | None = None, threshold: Share | None = None) -> Self:
        """Set the cost of a Mixture-of-Recursions model: fewer recursions are faster, and more predict better.

        Args:
            recursions: The most that a token takes. By default, as many as in training.
            threshold: The router's probability over which a token goes deeper, 0.5 by default. At 0 all do.

        Returns:
            A model on the same weights, whose methods all run at that depth. This one stays as it is.

        Example:
            >>> model.at_depth(recursions=1).generate("ROMEO:")
        """
        if not isinstance(self.network, MixtureOfRecursions):
            raise UserError(f"A {self.kind} model gives every token the same depth. Train experiment=mor_lm.")
        model = copy.copy(self)
        model.network = self.network.at_depth(
            **checked(self.at_depth, {"recursions": recursions, "threshold": threshold})
        )
        return model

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
        tokens = self.tokenizer.encode(text)
        if not tokens:
            return []
        start = self._start
        depths = []
        for row in torch.tensor(start + tokens, device=self.network.device).split(self.context):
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
        return _draw_depths(self.depths(text), self.network_config().get("recursions", 1))

    def _rivals(self, corpus: PreparedCorpus, held_out: Examples) -> dict[str, float]:
        if self.data["mode"] == "chats":
            return {}
        rival = ppmd.Ppmd(corpus, self.data.get("ppmd_megabytes", ppmd.MEGABYTES))
        return {"ppmd_bits_per_byte": rival.bits_per_byte(held_out, np.arange(len(held_out)))}

    def describe(self, metrics: dict[str, Any]) -> str:
        depth = f" A token takes {metrics['mean_depth']:.2f} recursions on average." if "mean_depth" in metrics else ""
        rival_bits = metrics.get("ppmd_bits_per_byte")
        rival = "" if rival_bits is None else f"{rival_bits:.3f} for the compressor PPMd and "
        return (
            f"On {scored_on(metrics, 'this text')} ({metrics['tokens']:,} tokens) the model needs "
            f"{metrics['bits_per_byte']:.3f} bits a byte, "
            f"beside {rival}{metrics['baseline_bits_per_byte']:.3f} for {BASELINE}.{depth}"
        )

    def continue_tokens(self, rows: list[list[int]], sampling: Sampling, is_chat: bool = False) -> list[str]:
        texts = [""] * len(rows)
        for row, piece in self._pieces(rows, sampling, is_chat):
            texts[row] += piece
        return texts

    def _pieces(self, rows: list[list[int]], sampling: Sampling, is_chat: bool = False) -> Iterator[tuple[int, str]]:
        """Yield pieces of the continuations as they come, each after its row."""
        pick = sampling.picker()
        ends = set(self.tokenizer.ends)
        if is_chat:
            ends.update(self.chat_tokenizer.template.ends)
        markers = self.chat_tokenizer.template.markers if is_chat else {}  # Other special tokens are not shown.
        # SentencePiece spells an answer's first word with a space before it, which is no part of the text.
        drops_first_space = is_chat and not self.chat_tokenizer.is_byte_level

        for first in range(0, len(rows), PROMPTS_AT_ONCE):
            prompts = rows[first : first + PROMPTS_AT_ONCE]
            texts = [Continuation(sampling.stop) for _ in prompts]
            stopped: set[int] = set()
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
            for step, new_tokens in enumerate(steps):
                for row, token in new_tokens.items():
                    spelling = markers.get(token, self.tokenizer.token_bytes[token])
                    if step == 0 and drops_first_space:
                        spelling = spelling.removeprefix(b" ")
                    piece = texts[row].add(spelling)
                    if piece:
                        yield first + row, piece
                    if texts[row].is_stopped:
                        stopped.add(row)
            for row, text in enumerate(texts):
                held_back = text.add(b"", final=True)
                if held_back:
                    yield first + row, held_back

    @property
    def _start(self) -> list[int]:
        """A model of lines or documents always saw the end token first. One of packed text began anywhere."""
        return [self.tokenizer.end] if self.data["mode"] in ("lines", "documents") else self.tokenizer.start

    def _prompt_tokens(self, prompt: str) -> list[int]:
        tokens = self._warn_if_long(self.tokenizer.encode(prompt))
        return (self._start + tokens) or [self.tokenizer.end]  # The network needs a token to continue from.

    def _chat_tokens(self, messages: Any, system: str | None, tools: Any) -> list[int]:
        where = "The conversation"
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        conversation = read_conversation({"messages": turns, "tools": tools}, where)
        if not conversation.messages or conversation.messages[-1]["role"] in ("system", "assistant"):
            raise UserError("The conversation has nothing to answer. End it with a message of the user's.")
        if not any(message["role"] == "system" for message in conversation.messages):
            conversation = read_conversation({"messages": turns, "tools": tools, "system": system}, where)
        tokens = self.chat_tokenizer.encode_prompt(conversation, where)
        lacking = self.chat_tokenizer.template.drops_from_prompts(features_of(conversation))
        if lacking:
            raise UserError(
                f"This model's chat template cannot show {', '.join(lacking)}. Leave those out, or fine-tune it on "
                "conversations that have them, which gives it a template that can."
            )
        return self._warn_if_long(tokens)

    def _scored_chats(self, source: Source) -> tuple[list[str], list[list[Any]]]:
        """Return each record's text and its samples. An answer that is marked as bad has a loss like any other."""
        texts, samples = [], []
        for where, record in records_of(source):
            chat = read_conversation(record, where)
            texts.append(as_plain_text(chat))
            samples.append(samples_to_learn(chat, self.chat_tokenizer, self.positions, where, Counter()))
        return texts, samples

    def _scored_tokens(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The first token has nothing to follow from, so a text of only one gets the end token before it."""
        pieces = [np.array(self.tokenizer.encode(piece), np.int64) for piece in pieces_of(text)]
        tokens = np.concatenate([np.array(self._start, np.int64), *pieces])
        if len(tokens) <= 1 and not self._start:
            tokens = np.append(self.tokenizer.end, tokens)
        return tokens, np.ones(len(tokens), bool)

    def _warn_if_long(self, tokens: list[int]) -> list[int]:
        if len(tokens) > self.positions:
            log.warning(f"The prompt has {len(tokens):,} tokens, and the model reads only the last {self.positions:,}.")
        return tokens


def _draw_depths(tokens: list[tuple[str, int]], recursions: int) -> "Figure":
    """Draw text coloured by each token's depth, beside the share of tokens at each depth as its legend."""
    from matplotlib import colormaps  # slow to import
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(12, 4.4), layout="constrained")
    text, bars = figure.subplots(1, 2, width_ratios=[3, 1])
    colours = colormaps["YlOrRd"](np.linspace(0.03, 0.62, recursions))
    depths = range(1, recursions + 1)
    shares = [sum(taken == depth for _, taken in tokens) / max(len(tokens), 1) for depth in depths]
    _draw_text(text, tokens, colours)
    bars.bar(depths, shares, color=colours, edgecolor="grey")
    bars.set(xticks=depths, xlabel="recursions", title="Share of its tokens")
    bars.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _draw_text(axes: "Axes", tokens: list[tuple[str, int]], colours: np.ndarray) -> None:
    from matplotlib.patches import Rectangle

    axes.set(xlim=(0, _PICTURE_COLUMNS), ylim=(_PICTURE_ROWS, 0), title="Text, by the recursions that each token took")
    axes.axis("off")
    row = column = 0
    for token, depth in tokens:
        letters = [letter if letter.isprintable() else " " for letter in token.replace("\n", "↵")]
        widths = [2 if east_asian_width(letter) in ("W", "F") else 1 for letter in letters]
        if column + sum(widths) > _PICTURE_COLUMNS:
            row, column = row + 1, 0
        if row >= _PICTURE_ROWS:
            return
        axes.add_patch(
            Rectangle((column, row + 0.05), sum(widths), 0.9, facecolor=colours[depth - 1], edgecolor="white")
        )
        for letter, width in zip(letters, widths, strict=True):  # one by one, so that no `$` starts a formula
            axes.text(column + width / 2, row + 0.7, letter, ha="center", family="monospace", fontsize=12)
            column += width
        if "\n" in token:
            row, column = row + 1, 0

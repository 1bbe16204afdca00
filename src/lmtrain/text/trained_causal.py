"""A trained causal language model and its verbs: what `lmtrain.load` returns for one."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import torch
from pydantic import Field

from lmtrain.core.settings import Count, Natural, NonNegative, Share, build
from lmtrain.core.stored import scored_on
from lmtrain.errors import UserError, refuses_unknown_options
from lmtrain.nn.sampling import sample
from lmtrain.text.generation import continue_prompts
from lmtrain.text.trained import BASELINE, TrainedTextModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

PROMPTS_AT_ONCE = 64


@dataclass(frozen=True)
class Sampling:
    max_tokens: Natural = 200
    temperature: NonNegative = 0.8  # 0: always the likeliest token
    top_k: Count | None = None
    top_p: Annotated[Share, Field(gt=0)] = 1.0
    seed: Natural | None = None  # None: other text each time


class TrainedLanguageModel(TrainedTextModel):
    """A causal language model. Its verbs are `generate`, `stream`, `evaluate` and, with recursions, `depths`."""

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
    ) -> Any:
        """Continue a prompt, or each of a list of prompts, until the end token or `max_tokens`.

        Args:
            prompt: The start of the text. Of a long one, the model reads as much of the end as fits its context.
            max_tokens: The most tokens to add.
            temperature: Divides the logits. 0 takes the likeliest token.
            top_k: Sample from this many of the likeliest tokens.
            top_p: Sample from the likeliest tokens that hold this much probability.
            seed: The same seed gives the same text. By default the text differs each time.

        Returns:
            The prompt with its continuation, or a list of those.

        Example:
            >>> model.generate("ROMEO:", max_tokens=50, seed=1)
        """
        sampling = build(Sampling, locals())
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        continuations: list[list[int]] = [[] for _ in prompts]
        for step in self._steps(prompts, sampling):
            for row, token in step.items():
                continuations[row].append(token)
        texts = [start + self.tokenizer.decode(tokens) for start, tokens in zip(prompts, continuations, strict=True)]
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
    ) -> Iterator[str]:
        """Continue a prompt as `generate` does, and yield the text as it comes.

        Args:
            prompt, max_tokens, temperature, top_k, top_p, seed: As in `generate`.

        Returns:
            An iterator over the pieces of the continuation, without the prompt.

        Example:
            >>> for piece in model.stream("ROMEO:"):
            ...     print(piece, end="")
        """
        steps = self._steps([prompt], build(Sampling, locals()))
        return filter(None, self.tokenizer.decode_stream(step[0] for step in steps))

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
        start = [self.tokenizer.end] * (self.data["mode"] != "packed")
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

    def _steps(self, prompts: list[str], sampling: Sampling) -> Iterator[dict[int, int]]:
        """Check the prompts at once, and return an iterator that generates as it is read."""
        rows = [self._prompt_tokens(prompt) for prompt in prompts]
        generator = torch.Generator(self.network.device)
        generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
        pick = partial(
            sample, temperature=sampling.temperature, top_k=sampling.top_k, top_p=sampling.top_p, generator=generator
        )
        return (
            {first + row: token for row, token in step.items()}
            for first in range(0, len(rows), PROMPTS_AT_ONCE)
            for step in continue_prompts(
                self.network,
                rows[first : first + PROMPTS_AT_ONCE],
                self.context,
                self.tokenizer.end,
                sampling.max_tokens,
                pick,
            )
        )

    def _prompt_tokens(self, prompt: str) -> list[int]:
        tokens = self.tokenizer.encode(prompt)
        if len(tokens) > self.context:
            log.warning(f"The prompt has {len(tokens):,} tokens, and the model reads only the last {self.context:,}.")
        # A model of lines or documents always saw the end token first. One of packed text began anywhere.
        return tokens if tokens and self.data["mode"] == "packed" else [self.tokenizer.end, *tokens]

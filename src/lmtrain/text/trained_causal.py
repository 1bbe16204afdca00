"""A trained causal language model and its verbs: what `lmtrain.load` returns for one."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, overload

import torch
from pydantic import Field

from lmtrain.core.errors import UserError
from lmtrain.core.settings import Count, Natural, NonNegative, Share, checked, parameters
from lmtrain.nn.sampling import sample
from lmtrain.text.generation import continue_prompts
from lmtrain.text.trained import BASELINE, TrainedTextModel, scored_text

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
    @overload
    def generate(self, prompt: str = "", **sampling: Any) -> str: ...
    @overload
    def generate(self, prompt: Sequence[str], **sampling: Any) -> list[str]: ...
    def generate(self, prompt: str | Sequence[str] = "", **sampling: Any) -> str | list[str]:
        """The prompt with its continuation, or each of a list's. The options are those of `Sampling`."""
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        continuations: list[list[int]] = [[] for _ in prompts]
        for step in self._steps(prompts, sampling):
            for row, token in step.items():
                continuations[row].append(token)
        texts = [start + self.tokenizer.decode(tokens) for start, tokens in zip(prompts, continuations, strict=True)]
        return texts[0] if isinstance(prompt, str) else texts

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """The continuation alone, in pieces as they come."""
        return filter(None, self.tokenizer.decode_stream(step[0] for step in self._steps([prompt], sampling)))

    @torch.no_grad()
    def depths(self, text: str) -> list[tuple[str, int]]:
        """Each token of the text, with the number of recursions that it took."""
        tokens, depths = self.tokenizer.encode(text), []
        start = [self.tokenizer.end] * (self.data["mode"] != "packed")
        for row in torch.tensor(start + tokens, device=self.network.device).split(self.context) if tokens else ():
            depth_N = self.network.hidden(row[None], row.new_tensor([len(row)])).depth_N
            if depth_N is None:
                raise UserError(f"A {self.kind} model gives every token the same depth. Train experiment=mor_lm.")
            depths += depth_N.tolist()
        return list(zip(self.tokenizer.decode_stream(tokens), depths[len(start) :], strict=False))

    def depth_figure(self, text: str) -> "Figure":
        from lmtrain.text import pictures  # matplotlib is slow to import

        return pictures.depth_use(self.depths(text), self.network_config().get("recursions", 1))

    def describe(self, metrics: dict[str, Any]) -> str:
        depth = f" A token takes {metrics['mean_depth']:.2f} recursions on average." if "mean_depth" in metrics else ""
        return (
            f"On {scored_text(metrics)} ({metrics['tokens']:,} tokens) the model needs {metrics['bits_per_byte']:.3f} "
            f"bits a byte, beside {metrics['baseline_bits_per_byte']:.3f} for {BASELINE}.{depth}"
        )

    def _steps(self, prompts: list[str], options: dict[str, Any]) -> Iterator[dict[int, int]]:
        """Checks its input at once, and generates as it is read."""
        if unknown := options.keys() - (known := parameters(Sampling)):
            raise UserError(f"There is no option {min(unknown)}. The options are {', '.join(known)}.")
        sampling, rows = Sampling(**checked(Sampling, options)), [self._prompt_tokens(prompt) for prompt in prompts]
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

"""The rule that sizes a new language model from its budget in FLOPs and the length of its text.

It takes the network that the budget can train on six to twelve tokens a weight, of which repeated ones count for less.
A small text runs out of passes before the budget does, so it gets more regularisation and an early end, and its network
stops growing. docs/language-models.md says which of the numbers were fitted, by `python benchmarks sizing`, and which
are from published recipes.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_MOST_PASSES = 5  # On Shakespeare, six and more scored worse than four in the same time.
_SMALL_TEXT_BYTES = 4e6
_AMPLE_FLOPS_A_BYTE = 1e7  # With these, a run on a small text comes near the most passes.
_WIDTHS = (*range(64, 256, 32), *range(256, 512, 64), *range(512, 4097, 128))
_WIDEST_FOR_SHAMPOO = 256  # Its gain is in small batches, and its cost grows faster with the width than Muon's.
_MICRO_BATCH = 1 << 23  # the most tokens times width, which a GPU of 16 GB holds


@dataclass(frozen=True)
class Job:
    """What a network is sized for."""

    flops: float
    text_bytes: int
    given: Mapping[str, Any]  # the settings that the user chose, by dotted name
    on_gpu: bool = False
    ranks: int = 1
    sample_bytes: float = math.inf  # the mean length of a line or a document, where each is a sample
    predicted: float = 1.0  # the share of the tokens that have a target
    recursions: int = 1
    end_layers: int = 0  # that Mixture-of-Recursions runs once, at both ends together

    @property
    def has_compute_to_spare(self) -> bool:
        """Whether the text is small, and the budget goes through it many times."""
        return self.text_bytes < min(_SMALL_TEXT_BYTES, self.flops * self.predicted / _AMPLE_FLOPS_A_BYTE)


def usual_flops(text_bytes: int, on_gpu: bool) -> float:
    """The budget of a run that is given none. Two cores take a minute or two on a megabyte, and at most about ten."""
    return 1e16 if on_gpu else _rounded(min(3.5e13, 5e12 * (text_bytes / 1e6) ** 0.6))


def sized(job: Job) -> dict[str, Any]:
    """Return the settings for the job, by dotted name."""
    return min(_candidates(job), key=lambda recipe: recipe.misfit).settings()


def _candidates(job: Job) -> Iterator["_Recipe"]:
    """Yield each width at its usual depth. The narrow ones lie far apart, so those also come with a layer less."""
    multiple = 2 * (job.given.get("model.heads") or job.given.get("model.kv_heads") or 1)
    widths = [math.ceil(width / multiple) * multiple for width in _WIDTHS]
    for width in [job.given["model.width"]] if "model.width" in job.given else widths:
        usual = min(width // 32, 2 + width // 64)
        if job.has_compute_to_spare:
            usual += usual // 2  # Depth learns less by heart than width does.
        for depth in (usual, usual - 1) if width <= 128 else (usual,):
            shared = round((max(2, depth) - job.end_layers) / ((job.recursions + 1) / 2))
            layers = job.end_layers + max(1, shared) * job.recursions
            yield _Recipe(job, width, job.given.get("model.layers") or layers, is_shallow=depth < usual)


@dataclass(frozen=True)
class _Recipe:
    """All that follows from a width and a depth."""

    job: Job
    width: int
    layers: int
    is_shallow: bool

    @property
    def layers_run(self) -> float:
        """By the mean token, which takes a little over half of the recursions."""
        job = self.job
        return job.end_layers + max(1, self.layers - job.end_layers) * (job.recursions + 1) / (2 * job.recursions)

    @property
    def weights(self) -> float:
        return 10 * self.width**2 * self.layers_run

    @property
    def ideal_targets(self) -> float:
        """Fewer for each weight in a narrow network, whose small matmuls are slow for their FLOPs."""
        return self.weights * min(12, 6 * (self.width / 128) ** (1 / 3)) / self.repetition

    @property
    def passes(self) -> float:
        return self.targets / self.text_tokens

    @property
    def repetition(self) -> float:
        """From 1 to 3. Another pass teaches less than new text would, so the compute is better spent on weights."""
        return min(max(1, 1.5 * self.passes - 1), 3)

    @property
    def misfit(self) -> float:
        """How far it is from the tokens that suit it. A shallow network has to fit clearly better to be chosen."""
        return abs(math.log(self.targets / self.ideal_targets)) + (0.25 if self.is_shallow else 0)

    @property
    def vocab_size(self) -> int:
        """Each token needs enough occurrences to be learnt, and enough width to be told from the others."""
        wanted = min(2048 * max(1, self.job.text_bytes / 1e6) ** 0.45, 128 * self.width, 32768)
        if self.job.has_compute_to_spare:
            wanted /= 2  # Over many passes, rare tokens are learnt by heart.
        return self.job.given.get("data.vocab_size", 2 ** round(math.log2(wanted)))

    @property
    def bytes_a_token(self) -> float:
        """As a BPE gives on English."""
        return 1 if self.vocab_size <= 257 else 0.45 * math.log2(self.vocab_size) - 2

    @property
    def context(self) -> int:
        widths = 4 if self.job.has_compute_to_spare else 2
        return self.job.given.get("data.context", min(max(128, widths * self.width), 2048))

    @property
    def batch_tokens(self) -> float:
        return max(1024, 1024 * (self.weights / 1.5e5) ** 0.75)

    @property
    def sampled_softmax(self) -> int | None:
        size = max(1024, 256 * round(self.batch_tokens / 512))
        return size if self.vocab_size >= 4 * size and not self.job.on_gpu else None

    @property
    def text_tokens(self) -> float:
        return self.job.text_bytes / self.bytes_a_token

    @property
    def targets(self) -> float:
        """The tokens that training predicts, before it is out of FLOPs or of passes."""
        attention = 2 * self.layers_run * self.width * self.context
        output = self.job.predicted * self.width * (self.sampled_softmax or self.vocab_size)
        tokens = self.job.flops / (6 * (self.weights + attention + output))
        return min(tokens * self.job.predicted, _MOST_PASSES * self.text_tokens)

    @property
    def heads(self) -> int:
        """Heads of 32 channels, or 64 in a wide network, or the nearest that fit."""
        wanted = self.width / (32 if self.width <= 256 else 64)
        step = self.job.given.get("model.kv_heads") or 1
        fitting = [heads for heads in range(step, self.width + 1, step) if self.width % (2 * heads) == 0]
        return min(fitting, key=lambda heads: abs(heads - wanted), default=step)

    def settings(self) -> dict[str, Any]:
        job = self.job
        sample_tokens = min(self.context, job.sample_bytes / self.bytes_a_token + 1)
        # Smaller batches and a higher rate keep repeated text from being learnt by heart.
        noise = self.repetition**0.75
        rows = max(1024, self.batch_tokens / noise) / sample_tokens / job.ranks
        parts = job.given.get("trainer.accumulate_grad_batches")
        if parts is None:
            parts = 1 if "data.batch_size" in job.given else math.ceil(rows * sample_tokens * self.width / _MICRO_BATCH)
        batch_size = job.given.get("data.batch_size", max(1, round(rows / parts)))
        steps = max(1, self.targets / job.predicted / (batch_size * parts * job.ranks * sample_tokens))
        takes_shampoo = self.width <= _WIDEST_FOR_SHAMPOO
        rate = _rounded(8e-3 * noise) if takes_shampoo else 1.2e-2
        validate_every = max(200, 100 * round(steps / 1000))
        return {
            "model.width": self.width,
            "model.layers": self.layers,
            "model.heads": self.heads,
            "model.dropout": round(max(0.0, 0.03 * (self.passes - 3)), 2),
            "data.vocab_size": self.vocab_size,
            "data.context": self.context,
            "data.batch_size": batch_size,
            "trainer.accumulate_grad_batches": parts,
            "sampled_softmax": self.sampled_softmax,
            "optim._target_": "lmtrain.core.optim.shampoo" if takes_shampoo else "lmtrain.core.optim.muon",
            "optim.lr": rate,
            "optim.momentum": 0.97 if takes_shampoo else 0.95,
            "optim.adamw_lr_ratio": _rounded(7e-3 * (128 / self.width) ** (1 / 3) / rate),
            # The rate times the decay times the steps is how often the weights are forgotten in a run.
            "optim.weight_decay": _rounded(min(0.5, max(0.3 + 0.5 * self.passes, 0.8 * self.passes) / (rate * steps))),
            "epoch_limit": round(_MOST_PASSES / job.predicted),
            "eval_every": validate_every,
            "checkpoint_every": validate_every,
        }


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")

"""The translator's `defaults`: under `flops=` or `minutes=`, sizes and recipe follow the compute and the corpus.

Each is a power law through two recipes that were tuned on Multi30k: `seq2seq`, which trains on 600,000 target tokens,
and `seq2seq_long`, on 5.5 million. An hour of a GPU on a corpus of WMT's size then gets a width of about 1,000 and
16,000 subwords, as published recurrent translators have. No run of that size has been tested.
"""

import math
from typing import Any

from lmtrain.core.settings import Values, build
from lmtrain.files.archives import is_pipe
from lmtrain.files.paths import user_path
from lmtrain.translation.corpus.splits import Corpus
from lmtrain.translation.trained import TrainedTranslator

_WIDTH, _VOCABULARY = 256, 4000
_FLOPS, _CORPUS_TOKENS = 2.5e13, 4e5  # for which that width suits
_WIDEST = 1024
_DEEP_FROM = 640  # the width. More than two layers would need residual connections.
_TOKENS, _BATCH_TOKENS, _STEPS = 6e5, 1000, 700  # of `seq2seq`
_BYTES_A_TOKEN = 4.2
_REAL_SHARE = 0.86  # the target's tokens in a batch, over `batch_tokens`
_MOST_PASSES = 30


def translator_defaults(values: Values, source: TrainedTranslator | None) -> dict[str, Any]:
    if not values["flops"] or not values.get("model.attention"):  # the classic recipe is a fixed point of comparison
        return {}
    return recipe(values["flops"], _count_tokens(values, source), values, source)


def recipe(flops: float, corpus_tokens: float, values: Values, source: TrainedTranslator | None) -> dict[str, Any]:
    """Return the settings for this compute and corpus. What the user gives, or a model has, goes into the others."""

    def given_or(name: str, default: Any) -> Any:
        return values[name] if name in values["given"] else default

    if source:
        sizes = {}
        width, layers, vocabulary = values["model.width"], values["model.layers"], source.vocabularies.target.size
    else:
        # A small corpus gets more passes and dropout, as a wider network would only learn it by heart sooner.
        growth = min((flops / _FLOPS) ** 0.2, (corpus_tokens / _CORPUS_TOKENS) ** 0.25, _WIDEST / _WIDTH)
        unit = 16 * values["model.heads"]
        width = given_or("model.width", unit * max(1, round(_WIDTH * growth / unit)))
        layers = given_or("model.layers", 1 if width < _DEEP_FROM else 2)
        vocabulary = given_or("data.vocab_size", max(1000, _rounded(_VOCABULARY * growth)))
        sizes = {"model.width": width, "model.layers": layers, "data.vocab_size": vocabulary}

    weights = (10.5 * layers + 5) * width**2 + vocabulary * width  # in matmuls: the GRUs, attention and the output
    tokens = min(flops / (6 * weights), _MOST_PASSES * corpus_tokens)
    batch_tokens = given_or("data.batch_tokens", max(250, _rounded(_BATCH_TOKENS * (tokens / _TOKENS) ** 0.31)))
    steps = tokens / (_REAL_SHARE * (batch_tokens or _BATCH_TOKENS))
    passes = tokens / corpus_tokens
    defaults = sizes | {
        "data.batch_tokens": batch_tokens,
        "model.dropout": round(min(0.3, 0.09 * math.log2(max(passes / 2, 1))), 2),
        "epoch_limit": _MOST_PASSES,
        "eval_every": max(200, _rounded(steps / 5)),
        "checkpoint_every": max(200, _rounded(steps / 20)),
    }
    if source or values["optim._target_"] != "lmtrain.core.optim.muon":
        return defaults
    haste = (_STEPS / max(steps, _STEPS)) ** 0.7  # A short run needs a high rate, and a momentum that soon forgets.
    return defaults | {
        "optim.lr": float(f"{max(3e-2 * haste, 2e-3):.2g}"),
        "optim.momentum": round(1 - max(0.15 * haste, 0.05), 2),
    }


def _count_tokens(values: Values, source: TrainedTranslator | None) -> float:
    """Estimate the tokens of the training targets. A pipe can be read only once, and is taken to be long."""
    corpus = build(Corpus, values["data"])
    if any(is_pipe(user_path(path)) for path in (*corpus.paths, *corpus.held_out_paths.values())):
        return math.inf
    splits, _ = corpus.read(source.data["languages"] if source else ())
    return sum(len(target.encode()) for target in splits["train"].targets) / _BYTES_A_TOKEN


def _rounded(number: float) -> int:
    """Round to two digits."""
    return int(float(f"{number:.2g}"))

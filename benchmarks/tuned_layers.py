"""What each hand-tuned layer is worth: the same work with it, and with torch's plain form in its place.

python benchmarks tuned_layers DATA, where DATA holds btcusdt_1m.csv and tinyshakespeare.txt. It downloads SmolLM2-135M.
"""

import argparse
import random
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch.nn.functional as F
from speed_text import LLAMA, VOCABULARY, decode
from timing import US, compare, in_turn, watch

import lmtrain
from lmtrain.nn import tuned
from lmtrain.text.config import TransformerConfig
from lmtrain.text.networks.transformer import Transformer


def without_folding(module):
    return mock.patch.object(module.network, "folds", False)


def with_plain_norm(module):
    return mock.patch.object(tuned._Normalise, "apply", lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps))


def training(name: str, turn_off, rounds: int, experiment: str, data: Path) -> None:
    """Each pair of steps has one with the layer and one without, in a random order, so that noise falls on both."""
    rng = random.Random(0)
    is_off = [off for _ in range(rounds + 1) for off in rng.sample([False, True], 2)]
    upcoming = iter([*is_off, False])
    with ExitStack() as patches:

        def set_up_next_step(module, batch) -> None:
            patches.close()
            if next(upcoming):
                patches.enter_context(turn_off(module))

        def peers(module) -> dict:
            return {"switch": partial(set_up_next_step, module)}

        stopwatch = watch(experiment, f"data.path={data}", "data.val_limit=8", steps=len(is_off) + 1, peers=peers)
    steps = list(zip(is_off, stopwatch.times[US][1:], strict=True))[2:]  # the first pair warms up
    compare(name, [seconds for off, seconds in steps if off], [seconds for off, seconds in steps if not off])


def decoding(name: str, network, tokens: int) -> None:
    job = partial(decode, network, [[1] * 16], tokens)

    def unsliced() -> None:
        with mock.patch.object(tuned, "ON_AMD", False):
            job()

    times = in_turn({"unsliced": unsliced, US: job}, 7)
    compare(name, times["unsliced"], times[US])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    print("Times are those without the layer / with it.")
    training("folding, kline_tokenizer_classic", without_folding, 8, "kline_tokenizer_classic", data / "btcusdt_1m.csv")
    for experiment in ("transformer_lm", "mor_lm"):
        training(f"RMSNorm, {experiment}", with_plain_norm, 60, experiment, data / "tinyshakespeare.txt")
    decoding("slices, the small Llama", Transformer(TransformerConfig(**LLAMA), VOCABULARY).eval(), 128)
    decoding("slices, SmolLM2-135M", lmtrain.load("HuggingFaceTB/SmolLM2-135M-Instruct").network, 16)


if __name__ == "__main__":
    main()

"""Mixture-of-Recursions beside a plain Transformer of the same width and layers run, at equal training FLOPs.

python benchmarks/recursions.py tinyshakespeare.txt OUT
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from omegaconf import OmegaConf
from processes import report, train
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import lmtrain
from lmtrain.core import hardware, optim
from lmtrain.nn.fast.loss import cross_entropy
from lmtrain.text.examples import Batch
from lmtrain.text.scoring import scored_states

SEEDS = (0, 1, 2)


def backward(network: torch.nn.Module, batch: Batch, bf16: bool = False) -> None:
    with torch.autocast("cpu", enabled=bf16):
        states, targets, hidden = scored_states(network.train(), batch)
        loss = cross_entropy(network.logits(states), targets) + hidden.penalty
    loss.backward()


def flops(network: torch.nn.Module, batch: Batch) -> int:
    """Of every matmul in a forward and backward pass. The counter cannot see into the fused attention."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        backward(network, batch)
    return counter.get_total_flops()


def step_seconds(networks: dict[str, torch.nn.Module], batch: Batch, bf16: bool, rounds: int = 200) -> dict[str, float]:
    """The median of whole optimiser steps, taken in turn so that the machine's noise falls on both alike."""
    hardware.keep_freed_memory()
    optimizers = {name: optim.muon(lr=1e-6)(network, True) for name, network in networks.items()}
    times = {name: [] for name in networks}
    for name, network in [*networks.items()] * rounds:
        began = time.perf_counter()
        network.zero_grad()
        backward(network, batch, bf16)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizers[name].step()
        times[name].append(time.perf_counter() - began)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the runs; finished ones are kept")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    def run(name: str, *overrides: str) -> dict:
        return train(arguments.out / name, f"data.path={arguments.text}", *overrides)

    runs = {"mor": [run(f"mor{seed}", "experiment=mor_lm", f"seed={seed}") for seed in SEEDS]}
    model, steps = lmtrain.load(arguments.out / "mor0"), runs["mor"][0]["step"]
    sizes = model.network.config.sizes
    plain = "experiment=transformer_lm", *(f"model.{size}={sizes[size]}" for size in ("width", "heads", "layers"))
    rows = OmegaConf.load(arguments.out / "mor0/config.yaml").data.batch_size
    plain += f"data.context={model.context}", f"data.batch_size={rows}"
    run("probe", *plain, "trainer.max_steps=1")
    networks = {"mor": model.network, "plain": lmtrain.load(arguments.out / "probe").network}

    tokens = torch.randint(model.tokenizer.size, (rows, model.context))
    batch = Batch(tokens, torch.full((rows,), model.context), tokens)
    cost = {name: flops(network, batch) for name, network in networks.items()}
    budget = f"trainer.max_steps={round(steps * cost['mor'] / cost['plain'])}"
    runs["plain"] = [run(f"plain{seed}", *plain, budget, f"seed={seed}") for seed in SEEDS]

    networks["plain"] = lmtrain.load(arguments.out / "plain0").network
    loss, weights = {}, {}
    for name, results in runs.items():
        losses = [result["metrics"]["val/loss"] for result in results]
        loss[name], weights[name] = (
            statistics.mean(losses),
            results[0]["parameters"] - model.network.embed.weight.numel(),
        )
        bits = statistics.mean(result["metrics"]["val/bits_per_byte"] for result in results)
        print(
            f"{name:5} {results[0]['step']} steps of {cost[name] / 1e9:.2f} GFLOP; "
            f"{weights[name]:,} weights outside the embedding; val/loss {', '.join(f'{x:.4f}' for x in losses)}, "
            f"mean {loss[name]:.4f}; {bits:.4f} bits a byte"
        )
    report("loss, over the plain Transformer's", loss["mor"] / loss["plain"], 1.01)
    report("weights outside the embedding, likewise", weights["mor"] / weights["plain"], 0.6)
    for bf16 in sorted({False, hardware.has_fast_bf16("cpu")}):
        mor, plain = step_seconds(networks, batch, bf16).values()
        name = f"a step in {'bf16' if bf16 else 'float32'}, {mor * 1e3:.0f} ms over {plain * 1e3:.0f} ms"
        report(name, mor / plain, 1 / 1.15)


if __name__ == "__main__":
    main()

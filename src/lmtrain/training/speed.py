"""Floating-point operations: how many an example takes, and how many this machine does in a second."""

import math
import re
import time
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lmtrain.config.settings import Section
from lmtrain.config.trainer import count_ranks
from lmtrain.core import hardware
from lmtrain.core.batches import evenly_spaced

# The makers' figures for dense 16-bit matmuls. Lightning's table would take an L40S for an L4, and an A4000 for an A40.
_PEAK_TERAFLOPS = {
    "H100 80GB HBM3": 989,
    "H100 PCIe": 756,
    "H200$": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "V100-SXM2": 125,
    "T4": 65,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
}
_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16}
_PROBE_SECONDS = 0.3
_WHOLE_STEP = 0.55  # a Transformer's rate in whole steps, with attention and the optimiser, over that of the probe


def flops_per_example(module: Any, examples: Any, count: int = 8) -> float:
    """Count the FLOPs in the matmuls of a forward and a backward pass, with attention unfused to be seen."""
    chosen = evenly_spaced(len(examples), count)
    with torch.random.fork_rng([]), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for index in chosen[:, None]:
            module.losses(examples[index])["loss"].backward()
    module.zero_grad()
    return counter.get_total_flops() / len(chosen)


def training_flops_per_second(trainer: Section) -> float:
    """Estimate what all the devices of these resolved `trainer` settings achieve together, from a feed-forward layer.

    The fastest of many short tries is what the machine can do, whatever else it is busy with. It is rounded to a half
    of a doubling, so that a machine seldom gives two answers.
    """
    listed = trainer["devices"]
    is_listed_gpu = trainer["accelerator"] == "cuda" and not isinstance(listed, int)
    device = torch.device(f"cuda:{listed[0]}" if is_listed_gpu else trainer["accelerator"])
    dtype = _DTYPES.get(str(trainer["precision"]).removesuffix("-mixed"))
    rows, width = (1024, 192) if device.type == "cpu" else (16384, 768)
    hardware.keep_freed_memory()
    with torch.random.fork_rng([]):
        layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))
        x_ND = torch.randn(rows, width).to(device)
    layers.to(device)
    tries: list[float] = []
    while len(tries) < 3 or sum(tries[1:]) < _PROBE_SECONDS:  # the first try loads the kernels
        began = time.perf_counter()
        with hardware.tf32(device.type == "cuda"):
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = (x_ND + layers(x_ND)).square().mean()
            loss.backward()
        loss.item()  # which waits for a GPU
        tries.append(time.perf_counter() - began)
    if device.type == "cuda":
        del layers, x_ND, loss
        torch.cuda.empty_cache()  # other processes may do the training
    rate = _WHOLE_STEP * 6 * rows * 8 * width**2 / min(tries)
    devices = trainer["num_nodes"] if device.type == "cpu" else count_ranks(trainer)  # a CPU's ranks share its cores
    return devices * 2 ** (round(2 * math.log2(rate)) / 2)


def peak_flops_per_second(device_name: str, precision: str) -> float | None:
    """Return the most that a GPU of this name can do, if it is known for this precision."""
    if precision.removesuffix("-mixed") not in _DTYPES or "MIG" in device_name:
        return None
    peaks = (peak for name, peak in _PEAK_TERAFLOPS.items() if re.search(rf"\b{name}\b", device_name))
    return next((1e12 * peak for peak in peaks), None)

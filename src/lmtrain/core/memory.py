"""Running out of memory: how to tell, and what to advise."""

import math
import shlex

import torch


def ran_out(error: BaseException) -> bool:
    """On a CPU, torch raises a bare RuntimeError."""
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def advice(batch_sizes: dict[str, int], accumulation: int, run_dir: str) -> str:
    """The nearest smaller micro-batch that leaves a step's examples as they are."""
    common = math.gcd(*batch_sizes.values())
    if common == 1:
        return "The batch cannot be divided further, so try a smaller model or shorter examples, in a new run folder."
    factor = next(factor for factor in range(2, common + 1) if common % factor == 0)
    settings = {name: size // factor for name, size in batch_sizes.items()}
    settings["trainer.accumulate_grad_batches"] = accumulation * factor
    overrides = " ".join(f"{name}={value}" for name, value in settings.items())
    return f"For the same effective batch in less memory, go on with {overrides} run_dir={shlex.quote(run_dir)}"

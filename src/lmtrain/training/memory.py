"""Running out of memory: how to tell, and what to advise."""

import math
import re
import shlex

import torch

# Only CUDA's own allocator raises torch.OutOfMemoryError. The CPU, the driver, its libraries and MPS say it in words.
_MESSAGES = re.compile(r"DefaultCPUAllocator|(CUDA error:|MPS backend) out of memory|CU\w+_ALLOC(ATION)?_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    in_words = isinstance(error, RuntimeError) and bool(_MESSAGES.search(str(error)))
    return in_words or isinstance(error, torch.OutOfMemoryError | MemoryError)


def advice(batch_sizes: dict[str, int], accumulation: int, run_dir: str, below: int | None = None) -> str:
    """Suggest the next smaller micro-batch that leaves a step's examples as they are.

    A stage takes over a batch size that the user types, so for its sake the size must also be `below` its own.
    """
    common, size = math.gcd(*batch_sizes.values()), batch_sizes["data.batch_size"]
    factors = (factor for factor in range(2, common + 1) if common % factor == 0 and size // factor < (below or size))
    factor = next(factors, None)
    if factor is None:
        return "The batch cannot be divided further, so try a smaller model or shorter examples, in a new run folder."
    settings = {name: size // factor for name, size in batch_sizes.items()}
    settings["trainer.accumulate_grad_batches"] = accumulation * factor
    overrides = " ".join(f"{name}={value}" for name, value in settings.items())
    return f"For the same effective batch in less memory, resume with {overrides} run_dir={shlex.quote(run_dir)}"

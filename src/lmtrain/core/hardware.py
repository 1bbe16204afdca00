"""Choices that depend on the machine."""

import ctypes
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def best_accelerator() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def has_fast_bf16(device_type: str) -> bool:
    """Whether the device has native bf16. Emulated, it is over 100 times slower than float32 on an AVX2 CPU."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY can hold torch to less
    return device_type == "cpu" and allowed and torch.cpu._is_avx512_bf16_supported()


def best_precision(device_type: str) -> str:
    if has_fast_bf16(device_type):
        return "bf16-mixed"
    # fp16 pays from Volta on, the first GPUs with tensor cores.
    return "16-mixed" if device_type == "cuda" and torch.cuda.get_device_capability() >= (7, 0) else "32-true"


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid a GPU to round the inputs of float32 matmuls to 10 bits."""
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++" if platform.system() == "Linux" else "clang++")) is not None


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's tensors back to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)

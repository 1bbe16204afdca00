"""Choices that depend on the machine."""

import ctypes
import importlib.util
import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lmtrain.errors import UserError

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


def find_device(name: str | torch.device) -> torch.device:
    """Return the device of a name such as `auto`, `cpu`, `cuda:1` or `mps`, or refuse one that is not there."""
    try:
        device = torch.device({"auto": best_accelerator(), "gpu": "cuda"}.get(str(name), name))
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda", "mps"):
        raise UserError(f"There is no device {name}. Name auto, cpu, cuda, cuda:1 and so on, or mps.")
    count = torch.get_device_module(device.type).device_count()
    if (device.index or 0) >= count:
        raise UserError(
            f"The device {name} is not here: torch {torch.__version__} sees {count} of its kind. "
            "Name another, or install a build of torch that supports it."
        )
    return device


def seed_generators(device: torch.device, seed: int) -> None:
    """Seed the CPU and this device. `torch.manual_seed` takes milliseconds, as it visits every kind of device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device.type).manual_seed(seed)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid a GPU to round the inputs of float32 matmuls, convolutions and RNNs to 10 bits.

    A CPU never rounds them. torch has an old switch and new ones, and raises when the old one is read while they
    disagree, as Lightning reads it. So they agree inside the block, and each gets the user's own value back.
    """
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    new = gpu.fp32_precision, cpu.fp32_precision
    gpu.fp32_precision = cpu.fp32_precision = "ieee"  # with which the old switch can always be read
    old = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    cpu.fp32_precision = "ieee"
    cudnn: Any = torch.backends.cudnn  # It has switches of its own, which are on by default.
    cudnn_before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = allowed
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32 = "tf32" in cudnn_before
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = cudnn_before
        torch.set_float32_matmul_precision(old)
        gpu.fp32_precision, cpu.fp32_precision = new


@contextmanager
def attention_for(steady_shapes: bool) -> Iterator[None]:
    """Keep cuDNN's attention to work whose shapes repeat, because it makes a new plan for each shape."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(before and steady_shapes)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def missing_to_compile(device_type: str) -> str | None:
    """Name what `torch.compile` needs for this kind of device, and this machine lacks."""
    if device_type == "mps":
        return "a CPU or a CUDA GPU"
    if device_type == "cuda":
        if torch.cuda.get_device_capability() < (7, 0):
            return "a GPU of capability 7.0 or more"
        if importlib.util.find_spec("triton") is None:
            return "the package triton"
    compilers = {"Windows": ("cl", "cl"), "Darwin": ("clang", "clang++")}.get(platform.system(), ("gcc", "g++"))
    # Triton builds its launchers in C, and a CPU's kernels are C++.
    compiler = os.environ.get("CC", compilers[0]) if device_type == "cuda" else os.environ.get("CXX", compilers[1])
    if shutil.which(compiler) is None:
        return f"the compiler {compiler}"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers, which Debian and Ubuntu have as python3-dev"
    return None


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

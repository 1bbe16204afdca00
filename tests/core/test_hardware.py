from pathlib import Path

import pytest
import torch

from lmtrain.core import hardware


@pytest.mark.parametrize(
    ("device", "bf16", "capability", "precision"),
    [
        ("cpu", True, "AVX512", "bf16-mixed"),
        ("cpu", True, "AVX2", "32-true"),
        ("cpu", False, "AVX512", "32-true"),
        ("cuda", True, (9, 0), "bf16-mixed"),
        ("cuda", False, (7, 5), "16-mixed"),
        ("cuda", False, (6, 1), "32-true"),
    ],
)
def test_precision_follows_the_hardware(monkeypatch, device, bf16, capability, precision):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: bf16 or including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert hardware.best_precision(device) == precision


def matmul_switches():
    try:
        old = torch.get_float32_matmul_precision()
    except RuntimeError:
        old = "unreadable"
    return old, torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize(("old", "new"), [("highest", "none"), ("highest", "tf32"), ("medium", None), ("high", "ieee")])
def test_tf32_is_readable_inside_and_as_the_user_set_it_afterwards(old, new, allowed):
    with hardware.tf32(False):  # for the sake of the other tests
        torch.set_float32_matmul_precision(old)
        if new:
            torch.backends.cuda.matmul.fp32_precision = new
        before = matmul_switches()
        with hardware.tf32(allowed):
            assert matmul_switches() == (("high", "tf32", "ieee") if allowed else ("highest", "ieee", "ieee"))
            assert torch.backends.cuda.matmul.allow_tf32 == allowed
        assert matmul_switches() == before


@pytest.mark.parametrize(
    ("system", "device", "absent", "missing"),
    [
        ("Linux", "cpu", None, None),
        ("Linux", "cuda", "g++", None),
        ("Linux", "cpu", "g++", "g++"),
        ("Linux", "cpu", "Python.h", "headers"),
        ("Linux", "cuda", "Python.h", "headers"),
        ("Linux", "cuda", "triton", "triton"),
        ("Linux", "cuda", "Volta", "capability 7"),
        ("Windows", "cpu", "cl", "compiler cl"),
        ("Windows", "cpu", "g++", None),
        ("Darwin", "mps", None, "a CPU or a CUDA GPU"),
    ],
)
def test_what_compiling_lacks_is_named(monkeypatch, system, device, absent, missing):
    Path("other.h" if absent == "Python.h" else "Python.h").touch()
    for name in ("CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(hardware.platform, "system", lambda: system)
        patch.setattr(hardware.sysconfig, "get_path", lambda name: ".")
        patch.setattr(hardware.shutil, "which", lambda name: None if name == absent else name)
        patch.setattr(hardware.importlib.util, "find_spec", lambda name: None if name == absent else name)
        patch.setattr(torch.cuda, "get_device_capability", lambda: (6, 0) if absent == "Volta" else (7, 0))
        found = hardware.missing_to_compile(device)
    assert missing in found if missing else found is None


def test_cudnns_attention_is_only_for_steady_shapes():
    for steady in (False, True):
        with hardware.attention_for(steady):
            assert torch.backends.cuda.cudnn_sdp_enabled() == steady
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_seeding_touches_only_the_cpu_and_the_device(monkeypatch):
    seeded = []
    for kind in ("cuda", "mps", "xpu"):
        monkeypatch.setattr(getattr(torch, kind), "manual_seed", lambda seed, kind=kind: seeded.append((kind, seed)))
    hardware.seed_generators(torch.device("cuda"), 5)
    assert (seeded, torch.initial_seed()) == ([("cuda", 5)], 5)


def test_cudnns_rnns_follow_tf32_too():
    cudnn = torch.backends.cudnn
    before = cudnn.allow_tf32, cudnn.rnn.fp32_precision
    with hardware.tf32(False):
        assert (cudnn.allow_tf32, cudnn.rnn.fp32_precision) == (False, "ieee")
    assert (cudnn.allow_tf32, cudnn.rnn.fp32_precision) == before

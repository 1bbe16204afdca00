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

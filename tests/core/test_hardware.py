import pytest
import torch

from lmtrain.core import hardware


@pytest.mark.parametrize(
    ("native", "capability", "precision"),
    [(True, "AVX512", "bf16-mixed"), (True, "AVX2", "32-true"), (False, "AVX512", "32-true")],
)
def test_a_cpu_gets_bf16_only_if_it_has_the_instructions_and_may_use_them(native, capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert hardware.best_precision("cpu") == precision

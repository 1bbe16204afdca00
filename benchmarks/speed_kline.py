"""The tokenizer beside upstream Kronos. `speed.py` runs these."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import US, compare, matmul_limit, steps_beside

from lmtrain.core import hardware
from lmtrain.kline import TokenizerConfig
from lmtrain.kline.upstream import folders
from lmtrain.training.speed import flops_per_example


class Upstream:
    """Its tokenizer at the published size, with the recipe of its `train_tokenizer.py`, which is in float32."""

    def __init__(self, checkout: Path, steps: int, device: torch.device | str = "cpu") -> None:
        sys.path.insert(0, str(checkout))
        from model import KronosTokenizer

        torch.manual_seed(0)
        self.network = KronosTokenizer(**folders.tokenizer_format(TokenizerConfig()).settings).to(device)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), 2e-4, weight_decay=0.1)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 2e-4, steps, pct_start=0.03, div_factor=10)

    @hardware.tf32(False)  # it does not ask for it
    def step(self, x: torch.Tensor) -> None:
        rebuilt, quantiser_loss, *_ = self.network(x)
        ((quantiser_loss + sum(F.mse_loss(version, x) for version in rebuilt)) / 2).backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 2.0)
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()


def classic_step(data: Path, peers: Path, out: Path, *overrides: str) -> None:
    """The classic's own budget is long enough for `compile=auto` to compile."""
    on_gpu, bf16, work = torch.cuda.is_available(), hardware.has_fast_bf16("cpu"), []

    def upstream(module) -> dict:
        if not on_gpu and not work:
            with torch.compiler.set_stance("force_eager"):
                work.append(module.data.batch_size * flops_per_example(module, module.data.splits["train"]))
        return {"upstream": Upstream(peers / "Kronos", 1000, module.device).step}

    for compiled in ("false", "auto"):
        settings = f"data.path={data / 'btcusdt_1m.csv'}", f"compile={compiled}", *overrides
        times = steps_beside(upstream, 100 if on_gpu else 12, "kline_tokenizer_classic", *settings)
        compare(f"a step of kline_tokenizer_classic, compile={compiled}", times["upstream"], times[US])
    if work:
        rate, limit = work[0] * len(times[US]) / sum(times[US]), matmul_limit(torch.bfloat16 if bf16 else torch.float32)
        print(
            f"  {work[0] / 1e9:.0f} GFLOP a step: {rate / limit:.0%} of the matmul limit of {limit / 1e9:.0f} GFLOP/s"
        )

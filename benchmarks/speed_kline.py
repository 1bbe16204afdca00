"""The tokenizer beside upstream Kronos. `speed.py` runs these."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import US, compare, matmul_limit, steps_beside, timed, watch

from lmtrain.core import hardware
from lmtrain.core.batches import TrainingBatches, scoring_batches
from lmtrain.kline import TokenizerConfig
from lmtrain.kline.data import KlineData
from lmtrain.kline.upstream import folders
from lmtrain.training.budget import flops_per_example

SCORED_WINDOWS = 256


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


@torch.no_grad()
def _mse(rebuild: Callable, windows) -> float:
    batches = [windows[indices] for indices in scoring_batches(len(windows), 32, SCORED_WINDOWS)]
    return float(sum(F.mse_loss(rebuild(x), x) for x in batches) / len(batches))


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


def time_to_mse(data: Path, peers: Path, out: Path) -> None:
    """Ours is the default recipe with the least budget of 100, 110, ... steps that is as good."""
    path, upstream = data / "btcusdt_1m.csv", Upstream(peers / "Kronos", 300)
    windows = KlineData(str(path)).windows
    batches = TrainingBatches(len(windows["train"]), 32, 300, seed=0)
    theirs = sum(timed(lambda indices=indices: upstream.step(windows["train"][indices])) for indices in batches)
    goal = _mse(lambda x: upstream.network.eval()(x)[0][1], windows["val"])

    def soonest(*settings: str) -> list[float]:
        for steps in range(100, 1000, 10):
            run = watch("kline_tokenizer", *settings, f"trainer.max_steps={steps}", steps=steps)
            if _mse(lambda x, network=run.module.network: network.eval()(x).full, windows["val"]) <= goal:
                return run.times[US]
        sys.exit(f"No budget under 1,000 steps reaches {goal:.4f}.")

    for size in ("base", "small"):
        settings = f"data.path={path}", "data.val_limit=8", f"model=kline_tokenizer_{size}"
        runs = [soonest(*settings, f"seed={seed}") for seed in range(3)]
        name = f"to val/mse {goal:.4f}, {size} size, in {', '.join(str(len(run)) for run in runs)} steps"
        compare(name, [theirs], list(map(sum, runs)))

"""Made-up candles, small networks and short runs for the tests."""

import subprocess
import sys

import numpy as np
import pandas as pd
import torch

import lmtrain
from lmtrain.kline import KlineTokenizer, TokenizerConfig

SHORT_WINDOWS = ("data.lookback=12", "data.horizon=3")  # windows of 16
# No loss term over the whole batch, and no optimiser that magnifies rounding: dividing a batch changes nothing.
DIVISIBLE = (
    "model.zeta=0",
    "model.decorrelation=0",
    "model.evenness=0",
    "trainer.max_steps=3",
    "optim=adamw",
    "optim.eps=1e-3",
)


def random_candles(rows=400, symbol="ACME", seed=0, start="2020-01-01", price=100.0):
    rng = np.random.default_rng(seed)
    path = price * np.exp(rng.normal(0, 0.01, rows + 1).cumsum())
    open_, close, volume = path[:-1], path[1:], rng.lognormal(8, 0.4, rows).round()
    return pd.DataFrame(
        {
            "symbol": symbol,
            "timestamps": pd.date_range(start, periods=rows, freq="h").as_unit("us"),
            "open": open_,
            "high": np.maximum(open_, close) * (1 + rng.uniform(0, 0.004, rows)),
            "low": np.minimum(open_, close) * (1 - rng.uniform(0, 0.004, rows)),
            "close": close,
            "volume": volume,
            "amount": volume * close,
        }
    )


def save(table, path):
    table.to_csv(path, index=False)
    return path


def random_tokenizer(**settings):
    """With no weight at zero, so that every block takes part."""
    torch.manual_seed(0)
    network = KlineTokenizer(TokenizerConfig(**{"width": 16, "heads": 2, "layers": 2} | settings))
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return network.eval()


def smoke_overrides(path, run_dir, *overrides):
    folder = [f"run_dir={run_dir}"] if run_dir else []
    fixed = ["debug=smoke", "model.layers=1", "trainer.accelerator=cpu", "trainer.precision=32-true", *SHORT_WINDOWS]
    return [*fixed, f"data.path={path}", *folder, *overrides]


def train(path, run_dir, *overrides, experiment="kline_tokenizer"):
    return lmtrain.train(experiment, *smoke_overrides(path, run_dir, *overrides))


def weights(run, name="last"):
    return torch.load(run.path / f"checkpoints/{name}.ckpt", weights_only=True)["state_dict"]


def command(module, *arguments, **options):
    line = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, **options)

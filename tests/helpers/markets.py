"""Made-up markets with a known truth, and short runs on them."""

import numpy as np
import pandas as pd
import torch
from samples import random_candles, random_tokenizer, train

from lmtrain.kline import KlinePredictor, PredictorConfig
from lmtrain.kline.predictor_trained import TrainedPredictor
from lmtrain.kline.tokenizer_trained import TrainedTokenizer


def cycle(rows=1500, period=8.3, noise=0.3, seed=0, **labels):
    """A price of 100 that swings by 5, out of step with the clock."""
    candles, rng = random_candles(rows, seed=seed, **labels), np.random.default_rng(seed)
    path = 100 + 5 * np.sin(2 * np.pi * np.arange(rows + 1) / period) + rng.normal(0, noise, rows + 1)
    open_, close = path[:-1], path[1:]
    high, low = np.maximum(open_, close) + noise / 2, np.minimum(open_, close) - noise / 2
    return candles.assign(open=open_, high=high, low=low, close=close, amount=candles["volume"] * close)


def later(rows=300, symbol="NEW", seed=5):
    """Candles from after those of the shared runs."""
    return random_candles(rows, symbol, seed, start="2022-01-01")


def stormy(rows=3000, symbol="ACME", seed=0, start="2020-01-01", loading=0.0):
    """Hourly candles of eight ticks, whose volatility wanders and triples each afternoon.

    The symbols of one length share a market, and follow it by their `loading`, from -1 to 1.
    """
    candles, rng = random_candles(rows, symbol, seed, start), np.random.default_rng(seed)
    level = pd.Series(rng.normal(size=rows)).ewm(alpha=0.02, adjust=False).mean().clip(-0.3, 0.3).to_numpy()
    sizes = 0.001 * np.exp(4 * level) * np.where(candles["timestamps"].dt.hour.between(13, 16), 3, 1)
    market = np.random.default_rng(99).normal(size=(rows, 8))
    ticks = sizes[:, None] * (loading * market + (1 - loading**2) ** 0.5 * rng.normal(size=(rows, 8)))
    prices = 100 * np.exp(np.r_[0, ticks.cumsum()])
    spans = np.column_stack([prices[:-1:8], prices[1:].reshape(rows, 8)])
    candles = candles.assign(open=spans[:, 0], high=spans.max(1), low=spans.min(1), close=spans[:, -1])
    return candles.assign(amount=candles["volume"] * candles["close"])


def panel(rows=600, start="2022-01-01"):
    """Four symbols that move with or against each other."""
    loadings = {"A": 0.9, "B": -0.8, "C": 0.5, "D": 0.0}
    parts = [stormy(rows, name, seed, start, loadings[name]) for seed, name in enumerate(loadings, 1)]
    return pd.concat(parts, ignore_index=True)


def random_predictor(bits=(10, 10), **settings):
    """With no weight at zero, so that every layer takes part."""
    torch.manual_seed(1)
    network = KlinePredictor(PredictorConfig(**{"width": 16, "heads": 2, "layers": 2} | settings), *bits)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return network.eval()


def random_model(**data):
    return TrainedPredictor(random_predictor(), data, TrainedTokenizer(random_tokenizer(), {}))


def train_predictor(path, run_dir, *overrides):
    return train(path, run_dir, *overrides, experiment="kline_predictor")


def train_forecaster(path, run_dir, *overrides):
    spans = ("data.lookback=256", "data.context=32")
    return train(path, run_dir, *spans, *overrides, experiment="kline_forecaster")

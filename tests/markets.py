"""Made-up markets with a known truth, and short predictor runs on them."""

import numpy as np
import torch
from samples import random_candles, random_tokenizer, train

from lmtrain.kline import KlinePredictor, PredictorConfig
from lmtrain.kline.predictor.trained import TrainedPredictor
from lmtrain.kline.tokenizer.trained import TrainedTokenizer


def cycle(rows=1500, period=8.3, noise=0.3, seed=0, **labels):
    """A price of 100 that swings by 5, out of step with the clock."""
    candles, rng = random_candles(rows, seed=seed, **labels), np.random.default_rng(seed)
    path = 100 + 5 * np.sin(2 * np.pi * np.arange(rows + 1) / period) + rng.normal(0, noise, rows + 1)
    open_, close = path[:-1], path[1:]
    high, low = np.maximum(open_, close) + noise / 2, np.minimum(open_, close) - noise / 2
    return candles.assign(open=open_, high=high, low=low, close=close, amount=candles["volume"] * close)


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

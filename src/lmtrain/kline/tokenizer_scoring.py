"""How well a tokenizer rebuilds windows and uses its codebooks, beside its rival, residual k-means.

It stands apart from the trained model, which imports it late, because torchmetrics is slow to import.
"""

import warnings

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lmtrain.core.batches import evenly_spaced, scoring_batches
from lmtrain.kline.tokenizer_config import TokenizerConfig
from lmtrain.kline.tokenizer_network import KlineTokenizer
from lmtrain.kline.windows import CLOSE, HIGH, LOW, OPEN, Windows, make_valid, unscale

_ERRORS = ("mse", "mae", "coarse_mse", "coarse_mae", "baseline_mse")
_KMEANS_CANDLES = 60_000
_KMEANS_ROUNDS = 15
_KMEANS_STAGE_BITS = 10
_CHECKED_CANDLES = 50_000  # for the scores of a round trip


class TokenCounts(Metric):
    """The base of the metrics that count how often each coarse and fine token occurs."""

    full_state_update = False
    coarse_counts: Tensor
    fine_counts: Tensor

    def __init__(self, s1_bits: int, s2_bits: int) -> None:
        super().__init__()
        self.add_state("coarse_counts", torch.zeros(2**s1_bits, dtype=torch.long), "sum")
        self.add_state("fine_counts", torch.zeros(2**s2_bits, dtype=torch.long), "sum")

    def count(self, s1: Tensor, s2: Tensor) -> None:
        for counts, tokens in ((self.coarse_counts, s1), (self.fine_counts, s2)):
            counts += tokens.flatten().bincount(minlength=len(counts))


def entropy(counts: Tensor) -> Tensor:
    return torch.special.entr(counts / counts.sum()).sum()


class TokenizerScores(TokenCounts):
    """The errors in scaled units, where 1 is the variance of a window's lookback, and the use of the codes."""

    error_sums: Tensor
    kmeans_sum: Tensor
    pairs: list[Tensor]
    kmeans: list[Tensor] | None = None  # the centres of each stage. Once they are set, the rival is scored too.

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__(config.s1_bits, config.s2_bits)
        self.add_state("error_sums", torch.zeros(len(_ERRORS)), "sum")
        self.add_state("kmeans_sum", torch.zeros(()), "sum")
        self.add_state("pairs", [], "cat")

    def update(self, network: KlineTokenizer, x_BTC: Tensor) -> None:
        coarse_BTC, full_BTC, z_BTL = network(x_BTC)
        previous_BTC = F.pad(x_BTC, (0, 0, 1, -1))  # each candle moved one step later
        full = full_BTC - x_BTC
        coarse = coarse_BTC - x_BTC
        baseline = previous_BTC - x_BTC
        errors = torch.stack([full.square(), full.abs(), coarse.square(), coarse.abs(), baseline.square()])
        self.error_sums += errors.mean(-1).sum((1, 2))
        s1_BT, s2_BT = network.tokens(z_BTL)
        self.count(s1_BT, s2_BT)
        self.pairs.append((s1_BT * len(self.fine_counts) + s2_BT).flatten())
        if self.kmeans:
            self.kmeans_sum += float(kmeans_errors(self.kmeans, x_BTC.flatten(0, 1).cpu()).sum())

    def compute(self) -> dict[str, Tensor]:
        candles = self.coarse_counts.sum()
        scores = dict(zip(_ERRORS, self.error_sums / candles, strict=True))
        if self.kmeans:
            scores = {"mse": scores["mse"], "kmeans_mse": self.kmeans_sum / candles} | scores
        _, pair_counts = dim_zero_cat(self.pairs).cpu().unique(return_counts=True)
        scores["pairs_used"] = torch.tensor(float(len(pair_counts)))
        scores["pair_perplexity"] = entropy(pair_counts).exp()
        for name, counts in (("coarse", self.coarse_counts), ("fine", self.fine_counts)):
            scores[f"{name}_use"] = (counts > 0).float().mean()
            scores[f"{name}_perplexity"] = entropy(counts).exp()
            scores[f"{name}_counts"] = counts
        return scores


def fit_kmeans(windows: Windows, bits: int) -> list[Tensor]:
    """Fit k-means to scaled candles, and again to what each stage leaves, until the stages have these bits together."""
    from sklearn.cluster import KMeans  # slow to import
    from sklearn.exceptions import ConvergenceWarning

    rng = np.random.default_rng(0)
    x_NC = windows[evenly_spaced(len(windows), 20 * _KMEANS_CANDLES // windows.spec.length + 1)].flatten(0, 1).numpy()
    x_NC = x_NC[rng.permutation(len(x_NC))[:_KMEANS_CANDLES]]
    stages = []
    for done in range(0, bits, _KMEANS_STAGE_BITS):
        count = min(2 ** min(_KMEANS_STAGE_BITS, bits - done), len(x_NC))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # few candles leave centres idle
            fitted = KMeans(count, init="random", n_init=1, max_iter=_KMEANS_ROUNDS, random_state=0).fit(x_NC)
        x_NC = x_NC - fitted.cluster_centers_[fitted.labels_]
        stages.append(torch.from_numpy(fitted.cluster_centers_))
    return stages


def kmeans_errors(stages: list[Tensor], x_NC: Tensor) -> Tensor:
    """Return each candle's mean squared error under residual k-means."""
    for centres_KC in stages:
        offsets_K = -0.5 * centres_KC.square().sum(1)
        # A few rows at a time stay in the cache, and numpy's argmax is several times as fast as torch's.
        nearest = [torch.addmm(offsets_K, part, centres_KC.T).numpy().argmax(1) for part in x_NC.split(256)]
        x_NC = x_NC - centres_KC[np.concatenate(nearest)]
    return x_NC.square().mean(1)


@torch.no_grad()
def round_trip_scores(network: KlineTokenizer, windows: Windows) -> dict[str, float]:
    """Compare real candles with those that `decode` gives back, in what a trader would look at."""
    spec = windows.spec
    real, rebuilt = [], []
    for indices in scoring_batches(len(windows), spec.inference_batch_size, _CHECKED_CANDLES // spec.length + 1):
        raw_BTC = windows.raw(indices)
        mean, std = spec.statistics(raw_BTC)
        scaled_BTC = network(spec.scale(raw_BTC).to(network.head.weight.device)).full.cpu().numpy()
        # In units of each window's own deviation, or the ranks would mostly tell wild times from calm ones.
        unit_B11 = np.where(std[..., CLOSE, None] > 0, std[..., CLOSE, None], 1)
        real.append(raw_BTC / unit_B11)
        rebuilt.append(make_valid(unscale(scaled_BTC, mean, std)) / unit_B11)
    before, after = _shapes(np.concatenate(real)), _shapes(np.concatenate(rebuilt))
    moved = before["return"] != 0
    scores = {}
    if moved.any():
        scores["sign_kept"] = float(np.mean(np.sign(before["return"][moved]) == np.sign(after["return"][moved])))
    for name in before:
        if np.ptp(before[name]) and np.ptp(after[name]):  # a series of closes alone has no ranges to rank
            pair = pd.DataFrame({"before": before[name], "after": after[name]})
            scores[f"{name}_correlation"] = float(pair.corr("spearman").to_numpy()[0, 1])
    return scores


def _shapes(candles_BTC: np.ndarray) -> dict[str, np.ndarray]:
    open_, high, low, close = (candles_BTC[..., channel] for channel in (OPEN, HIGH, LOW, CLOSE))
    wicks = np.stack([high - np.maximum(open_, close), np.minimum(open_, close) - low])
    return {"return": np.diff(close).ravel(), "range": (high - low).ravel(), "wick": wicks.ravel()}

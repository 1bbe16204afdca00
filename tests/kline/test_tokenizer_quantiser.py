"""The default tokenizer: its fitted quantiser, its rival, and what it keeps of a candle."""

import numpy as np
import pandas as pd
import pytest
import torch
from samples import random_candles, save, weights
from sklearn.cluster import KMeans

import lmtrain
from lmtrain.kline import KlineTokenizer, TokenizerConfig
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.tokenizer_quantiser import fit_quantiser, previous, write_quantiser
from lmtrain.kline.tokenizer_scoring import kmeans_errors, round_trip_scores
from lmtrain.kline.windows import Windows, WindowSpec

QUICK = ("trainer.max_steps=6", "eval_every=3", "data.batch_size=4", "data.val_limit=16", "trainer.accelerator=cpu")


def windows_of(candles, lookback=90, horizon=10, count=100):
    windows = Windows.over(candles, WindowSpec(lookback, horizon))
    return windows[np.linspace(0, len(windows) - 1, count).astype(int)]


def written(x, **sizes):
    network = KlineTokenizer(TokenizerConfig(**{"width": 32, "heads": 1, "ff_width": 128} | sizes)).eval()
    write_quantiser(network, x, seed=0)
    return network


def error(network, x):
    return (network.decode(*network.encode(x)) - x).square().mean().item()


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    return save(random_candles(1500), tmp_path_factory.mktemp("data") / "market.csv")


@pytest.fixture(scope="module")
def fitted(market, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return lmtrain.train("kline_tokenizer", f"data.path={market}", *QUICK, f"run_dir={folder}")


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"s1_bits": 3, "s2_bits": 5, "width": 16, "heads": 2, "layers": 2, "ff_width": 32},
        {"s1_bits": 14, "s2_bits": 10, "heads": 4, "layers": 4},
        {"ff_width": 16},  # too few units for all its bits
    ],
)
def test_the_network_computes_its_quantiser_with_attention_as_without(sizes):
    x = windows_of(random_candles(1000, seed=len(sizes)))
    network = written(x, **sizes)
    config = network.config
    quantiser = fit_quantiser(x, config.bits, (config.layers - 1) * config.ff_width)
    assert error(network, x) == pytest.approx(quantiser.mse, rel=0.01)

    inputs = torch.cat([x, previous(x)[..., 3:4]], -1).double().numpy()
    bits = network.latent(x).detach().numpy() > 0
    for component, places, codes in quantiser.components():
        cells = abs((inputs @ quantiser.axes_CI[component])[..., None] - quantiser.centres[component]).argmin(-1)
        assert ((codes[cells] > 0) == bits[..., places]).mean() > 0.999
        assert (abs(np.diff(codes, axis=0)).sum(1) == 2).all()  # neighbours differ in one bit

    tokens = network.encode(x)
    network.has_quantiser = False  # as upstream runs it
    assert (torch.stack(network.encode(x)) == torch.stack(tokens)).float().mean() > 0.9995


def test_a_long_window_is_rebuilt_at_every_position():
    candles = random_candles(3000)
    network = written(windows_of(candles[:2000]))
    network.has_quantiser = False
    x = windows_of(candles[2000:], 400, 111, 20)
    rebuilt = network.decode(*network.encode(x))
    assert (rebuilt - x)[:, :400].square().mean() < 2 * error(network, windows_of(candles[2000:]))
    torch.testing.assert_close(network.decode(*network.encode(x[:, 400:]))[:, 2:], rebuilt[:, 402:], atol=1e-3, rtol=0)


def test_a_market_with_gaps_or_without_volume_gets_a_quantiser_that_suits_it():
    smooth, rng = random_candles(1000), np.random.default_rng(0)
    shuffled = smooth.assign(**smooth[CHANNELS].iloc[rng.permutation(1000)].reset_index(drop=True))
    with_context, without = (fit_quantiser(windows_of(candles), 20, 256) for candles in (smooth, shuffled))
    assert with_context.axes_CI[:, -1].any() and not without.axes_CI[:, -1].any()
    assert fit_quantiser(windows_of(smooth.assign(volume=0.0, amount=0.0)), 20, 256).mse < with_context.mse / 2


@pytest.mark.parametrize("opens_at_last_close", [False, True])
def test_a_series_of_closes_alone_gets_all_the_cells_that_fit(opens_at_last_close):
    candles = random_candles(1000).assign(volume=0.0, amount=0.0)
    if not opens_at_last_close:
        candles["open"] = candles["close"]
    ends = candles[["open", "close"]]
    x = windows_of(candles.assign(high=ends.max(axis=1), low=ends.min(axis=1)))
    assert error(written(x), x) == pytest.approx(fit_quantiser(x, 20, 256).mse, rel=0.02)
    assert error(written(x), x) < 3e-4


def test_constant_candles_come_back():
    assert error(written(torch.zeros(8, 20, 6)), torch.zeros(2, 20, 6)) < 1e-5


def test_the_run_and_evaluate_beat_kmeans_and_say_so(fitted, market):
    metrics = fitted.metrics
    assert metrics["test/mse"] < metrics["test/kmeans_mse"] and metrics["test/sign_kept"] > 0.9
    assert "The tokenizer wins" in fitted.summary
    model = lmtrain.load(fitted.path / "best_model")
    scores = model.evaluate()
    for name in ("mse", "kmeans_mse", "sign_kept", "return_correlation", "wick_correlation", "pairs_used"):
        assert scores[name] == pytest.approx(metrics[f"test/{name}"], rel=2e-3)
    assert "K-means wins, with 50% less error" in model.describe(scores | {"kmeans_mse": scores["mse"] / 2})
    assert "by a factor of 100.0" in model.describe(scores | {"kmeans_mse": scores["mse"] / 100})


def test_the_rival_is_residual_kmeans():
    x = windows_of(random_candles(300)).flatten(0, 1)
    rest, stages = x.numpy(), []
    for _ in range(2):
        kmeans = KMeans(16, n_init=1, random_state=0).fit(rest)
        rest = rest - kmeans.cluster_centers_[kmeans.predict(rest)]
        stages.append(torch.from_numpy(kmeans.cluster_centers_))
    assert kmeans_errors(stages, x).mean().item() == pytest.approx(np.square(rest).mean(), rel=1e-4)


def test_pairs_are_counted_as_pairs(fitted):
    model, candles = lmtrain.load(fitted), random_candles(101, seed=5)
    assert model.evaluate(candles)["pairs_used"] == len(model.encode(candles)[["s1", "s2"]].drop_duplicates())


def test_the_scores_of_a_round_trip_are_those_of_decode(fitted):
    model, candles = lmtrain.load(fitted), random_candles(101, seed=5)
    before, after = (table["close"].diff()[1:] for table in (candles, model.decode(model.encode(candles))))
    scores = round_trip_scores(model.network, Windows.over(candles, model.spec))
    assert scores["sign_kept"] == pytest.approx((np.sign(before) == np.sign(after)).mean())
    assert scores["return_correlation"] == pytest.approx(before.corr(after, "spearman"), abs=1e-4)


@pytest.mark.parametrize("experiment", ["kline_tokenizer", "kline_tokenizer_classic"])
def test_a_fine_tune_keeps_the_codes_of_a_quantiser(fitted, experiment):
    other = random_candles(1500, seed=9)
    run = lmtrain.train(experiment, f"data.path={save(other, 'other.csv')}", *QUICK, f"init_from={fitted}")
    tuned, source = lmtrain.load(run.last_checkpoint), lmtrain.load(fitted)
    pd.testing.assert_frame_equal(tuned.encode(other)[["s1", "s2"]], source.encode(other)[["s1", "s2"]])
    assert run.results["fine_tune"]["last"] < 1.05 * run.results["fine_tune"]["before"]


def test_a_fine_tune_keeps_learnt_codes_and_trains_their_decoder(trained, candle_file):
    run = lmtrain.train(
        "kline_tokenizer", f"data.path={candle_file}", *QUICK, f"init_from={trained}", "model.dropout=0.1"
    )
    before, after = weights(trained, "best"), weights(run)
    changed = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"from_coarse", "from_full", "decoder", "head"}


def test_a_resume_is_exact(market):
    settings = "kline_tokenizer", f"data.path={market}", *QUICK, "run_dir=run", "schedule=constant"
    unbroken = lmtrain.train(*settings, "run_dir=unbroken")
    lmtrain.train(*settings, "trainer.max_steps=3")
    torch.testing.assert_close(weights(lmtrain.train(*settings)), weights(unbroken), rtol=0, atol=0)


def test_more_bits_get_a_larger_network_and_less_error(market, fitted):
    run = lmtrain.train("kline_tokenizer", f"data.path={market}", *QUICK, "model.s1_bits=13", "model.s2_bits=13")
    assert run.metrics["val/mse"] < fitted.metrics["val/mse"] / 2


def test_a_network_too_small_for_a_quantiser_learns_its_codes_and_says_so(market, capsys):
    run = lmtrain.train("kline_tokenizer", f"data.path={market}", *QUICK, "model.width=16")
    assert "learns its codes by the gradient" in capsys.readouterr().err
    assert not lmtrain.load(run).network.has_quantiser


@pytest.mark.parametrize("price", [1e-3, 1e-5, 1e-9])
def test_tiny_prices_come_back_as_well_as_ordinary_ones(fitted, price):
    model = lmtrain.load(fitted)

    def relative_error(candles):
        return (model.decode(model.encode(candles))["close"] / candles["close"] - 1).abs().mean()

    ordinary, tiny = (relative_error(random_candles(500, seed=3, price=level)) for level in (100.0, price))
    assert tiny == pytest.approx(ordinary, rel=0.15)


def test_tokens_of_format_1_keep_the_epsilon_that_they_were_scaled_with(fitted):
    model = lmtrain.load(fitted)
    tokens = model.encode(random_candles(101, price=1e-5))
    new, old = (model.decode(tokens.assign(format_version=version))["close"] for version in (2, 1))
    mean, std = tokens["close_mean"], tokens["close_std"]
    np.testing.assert_allclose((old - mean) / (std + 1e-5), (new - mean) / std, atol=1e-6)


def test_a_third_of_the_windows_is_scaled_by_a_longer_history_of_its_own_symbol():
    candles = pd.concat([random_candles(60, "A"), random_candles(60, "B", seed=1, price=5.0)], ignore_index=True)
    plain = Windows.over(candles, WindowSpec(10, 1))
    mixed = Windows(plain.values_NC, plain.starts, plain.spec, longest_lookback=30)
    for index, start in enumerate(plain.starts):
        more = min(20, start % 60) if index % 3 == 0 else 0
        expected = WindowSpec(10 + more, 1).scale(plain.values_NC[None, start - more : start + 12])[:, more:]
        torch.testing.assert_close(mixed[np.array([index])], expected)


@pytest.mark.parametrize("fall", [0.6, 0.9, 1.0, 1.5])
def test_a_predictors_tail_keeps_its_spread_after_a_crash(predictor_run, fall):
    candles = random_candles(200, seed=4)
    candles.loc[199, "close"] *= fall
    candles.loc[199, ["low", "high"]] = sorted(candles.loc[199, ["open", "close"]])
    first = lmtrain.load(predictor_run).forecast(candles, quantiles=[0.01, 0.05], lookback=90).iloc[0]
    assert first["close_q01"] < first["close_es05"] < first["close_q05"] < first["close"]
    usual_move = candles["close"].diff().tail(89).std()
    assert first["close_q05"] - first["close_q01"] > 0.2 * usual_move

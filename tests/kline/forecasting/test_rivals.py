import numpy as np
import pandas as pd
import pytest
from arch import arch_model
from markets import panel, stormy

import lmtrain
from lmtrain.kline.candles import CHANNELS, PRICES
from lmtrain.kline.forecasting import rivals
from lmtrain.kline.forecasting.moves import to_moves

CANDLES = stormy(1500)
SERIES = rivals.Series(to_moves(CANDLES[CHANNELS].to_numpy()), CANDLES["timestamps"].dt.hour.to_numpy(), 1000)
ORIGINS = np.arange(999, 1490)


def test_garch_gives_the_variances_that_arch_forecasts():
    fitted = arch_model(100 * SERIES.returns_N, mean="Zero", dist="t", rescale=False).fit(last_obs=1000, disp="off")
    expected = fitted.forecast(horizon=5, start=999).variance.to_numpy()[: len(ORIGINS)].cumsum(1) ** 0.5 / 100
    np.testing.assert_allclose(rivals.garch(SERIES, ORIGINS, 5).deviations_BS, expected, rtol=0.01)


def test_garch_does_not_collapse_when_most_returns_are_0():
    rng = np.random.default_rng(0)
    moves = np.zeros((1500, 4))
    moves[:, 1] = rng.normal(0, 0.01, 1500) * (rng.random(1500) < 0.3)
    deviations, sample = rivals.garch(SERIES._replace(moves_N4=moves), ORIGINS, 1)
    assert deviations.mean() * sample.std() == pytest.approx(0.01 * 0.3**0.5, rel=0.1)
    assert deviations.mean() * np.quantile(sample, 0.01) == pytest.approx(-0.01 * 1.83, rel=0.2)


def test_har_knows_the_wild_hours():
    deviations = rivals.har(SERIES, ORIGINS, 1).deviations_BS[:, 0]
    is_wild = pd.Series(SERIES.hours_N[ORIGINS + 1]).between(13, 16)
    assert deviations[is_wild].mean() / deviations[~is_wild].mean() == pytest.approx(3, rel=0.15)


def test_no_contender_sees_past_its_origin(forecaster_run):
    model, candles, tables = lmtrain.load(forecaster_run), stormy(600, "NEW", 3, "2022-01-01"), []
    changed = candles.copy()
    changed.loc[400:, PRICES] = changed.loc[400:, PRICES] ** 3 / candles["close"][399] ** 2
    for table in (candles, changed):
        model.evaluate(table, stride=1, output="origins.csv")
        tables.append(pd.read_csv("origins.csv", parse_dates=["origin"]))
    early = tables[0]["origin"] <= candles["timestamps"][399]
    said = [f"{who}{what}" for who in ("", "garch_", "har_", "random_walk_") for what in ("close_q05", "volatility")]
    pd.testing.assert_frame_equal(tables[0][early][said], tables[1][early][said], rtol=1e-6)
    assert (tables[0][said] != tables[1][said])[~early].all(axis=None)


def test_all_symbols_share_the_origins_dates(either_run):
    metrics = lmtrain.load(either_run).evaluate(panel(260), stride=7, output="origins.csv", paths=10)
    table = pd.read_csv("origins.csv")
    assert {*table.groupby("origin")["symbol"].nunique()} == {4}
    assert ([*metrics["by_symbol"]], [*metrics["by_step"]]) == ([*"ABCD"], [*"123"])
    assert [*metrics["rivals"]] == ["random_walk", "garch", "har"]
    own = table[table["symbol"] == "B"]
    assert metrics["by_symbol"]["B"]["mae"] == pytest.approx((own["close"] - own["outcome"]).abs().mean())

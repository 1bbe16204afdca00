import pandas as pd
import pytest
from markets import later
from samples import save

import lmtrain
from lmtrain.kline.candles import PRICES


@pytest.fixture(params=["forecaster_run", "predictor_run", "trained"])
def run(request):
    return request.getfixturevalue(request.param)


def test_appending_candles_never_changes_a_row(run):
    model, candles = lmtrain.load(run), later(700)
    whole = model.features(candles)
    for rows in (1, 9, 33, 48, 300):
        pd.testing.assert_frame_equal(model.features(candles[:rows]), whole[:rows], check_exact=True)
    candles.loc[200, PRICES] *= 1.01
    changed = (model.features(candles) != whole).any(axis=1)
    assert changed.idxmax() == 200


def test_the_command_writes_numbers_for_each_candle_of_each_symbol(run, verb):
    candles = pd.concat([later(50, "B"), later(5, "A", seed=6)])
    assert verb("features", run, save(candles, "new.csv"), "-o", "out.csv")[0] == 0
    table = pd.read_csv("out.csv")
    assert table["symbol"].tolist() == candles["symbol"].tolist()
    assert [*table.select_dtypes(exclude="number")] == [*table][:2] == ["symbol", "timestamps"]
    assert table.notna().all(axis=None)
    assert table["hidden_0"][1:].is_unique
    alone = lmtrain.load(run).features(later(5, "A", seed=6))
    assert table["hidden_0"][50:].tolist() == pytest.approx(alone["hidden_0"].tolist(), abs=1e-6)

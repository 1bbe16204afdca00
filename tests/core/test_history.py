import pytest

from lmtrain.core.history import EarlyStopping, History


def history(*scores):
    return History("val/mse", [{"step": 10 * place, "val/mse": score} for place, score in enumerate(scores)])


def test_a_tie_goes_to_the_earlier_step():
    assert history(3, 2, 2, 4).best["step"] == 10


@pytest.mark.parametrize(
    ("stopping", "scores", "stops"),
    [
        (EarlyStopping(), (1, 2, 3, 4), False),
        (EarlyStopping(patience=2), (3, 2, 2.5), False),
        (EarlyStopping(patience=2), (3, 2, 2.5, 2), True),
        (EarlyStopping(patience=2), (3, 2, 2.5, 1.9, 2), False),
        (EarlyStopping(target=1.8), (3, 1.9), False),
        (EarlyStopping(target=1.8), (3, 1.7), True),
        (EarlyStopping(patience=1, target=1.8), (), False),
    ],
)
def test_early_stopping(stopping, scores, stops):
    assert (stopping.reason(history(*scores)) is not None) == stops


def test_the_recent_gain_is_that_of_the_last_quarter():
    assert history(9, 5, 4, 2, 1.5).recent_gain() == 0.25
    assert history(9, 1, 4, 2, 1.5).recent_gain() == 0

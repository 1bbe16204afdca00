import pytest

from lmtrain.config.trainer import EarlyStopping
from lmtrain.training.checkpoints import History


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
    assert (history(*scores).stop_reason(stopping) is not None) == stops


def test_the_recent_gain_is_that_of_the_last_quarter():
    assert history(9, 5, 4, 2, 1.5).recent_gain() == 0.25
    assert history(9, 1, 4, 2, 1.5).recent_gain() == 0


def test_a_score_may_be_better_when_higher():
    rising = History("val/mse", history(0.5, 0.9, 0.7).rows, rises=True)
    assert rising.best["step"] == 10
    assert [rising.stop_reason(EarlyStopping(target=target)) is not None for target in (0.8, 0.95)] == [True, False]

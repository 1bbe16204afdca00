import numpy as np
import pytest

from lmtrain import UserError
from lmtrain.core.batches import TrainingBatches, scoring_batches


@pytest.mark.parametrize("seed", range(20))
def test_a_step_sees_the_same_examples_however_it_is_divided(seed):
    examples, size, accumulation, ranks = np.random.default_rng(seed).integers(1, [60, 6, 4, 4])
    whole = list(TrainingBatches(examples, size * accumulation * ranks, 7, seed))
    parts = [list(TrainingBatches(examples, size, 7, seed, 0, accumulation, rank, ranks)) for rank in range(ranks)]
    for step, batch in enumerate(whole):
        dealt = np.concatenate([b for part in parts for b in part[step * accumulation : (step + 1) * accumulation]])
        assert sorted(dealt) == sorted(batch)


@pytest.mark.parametrize("seed", range(20))
def test_every_pass_holds_each_example_once(seed):
    examples, size = np.random.default_rng(seed).integers(1, 40, 2)
    stream = np.concatenate(list(TrainingBatches(examples, size, 3 * examples, seed)))
    assert (np.sort(stream.reshape(-1, examples)) == np.arange(examples)).all()


def test_a_resumed_order_is_the_tail_of_the_unbroken_one():
    unbroken, resumed = (TrainingBatches(50, 4, 30, seed=1, first_step=step, accumulation=2) for step in (0, 11))
    assert np.array_equal(list(resumed), list(unbroken)[22:])
    assert len(resumed) == 60


def test_passes_and_seeds_have_orders_of_their_own():
    first, second = TrainingBatches(50, 50, 2, seed=0)
    (other,) = TrainingBatches(50, 50, 1, seed=1)
    assert len({tuple(first), tuple(second), tuple(other)}) == 3


@pytest.mark.parametrize("seed", range(30))
def test_scoring_counts_each_example_once_and_keeps_ranks_in_step(seed):
    extra, size, ranks = np.random.default_rng(seed).integers(1, [50, 9, 5])
    parts = [scoring_batches(ranks + extra - 1, size, None, rank, ranks) for rank in range(ranks)]
    batches = [batch for part in parts for batch in part]
    assert sorted(np.concatenate(batches)) == list(range(ranks + extra - 1))
    assert len({len(part) for part in parts}) == 1
    assert min(map(len, batches)) > 0


def test_a_capped_subset_spans_the_split():
    assert np.concatenate(scoring_batches(100, 3, limit=5)).tolist() == [0, 20, 40, 60, 80]


def test_fewer_examples_than_ranks_are_refused():
    with pytest.raises(UserError, match="too few"):
        scoring_batches(1, 8, ranks=2)

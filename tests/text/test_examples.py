from pathlib import Path

import numpy as np
import pytest
import torch

from lmtrain.text.corpus.token_files import TokenFile
from lmtrain.text.examples import UNSCORED, Examples, Masked


@pytest.fixture(params=range(5))
def file(request):
    """Documents of uneven length, in which no token but the end token, 0, comes twice."""
    lengths = np.random.default_rng(request.param).integers(1, 30, 20)
    tokens = np.insert(np.arange(1, lengths.sum() + 1), [0, *lengths.cumsum()], 0)
    tokens.astype("<u2").tofile("tokens")
    file = TokenFile(Path("tokens"), 1000, 0)
    file.write_ends(np.flatnonzero(np.fromfile("tokens", "<u2") == 0))
    return file


def scored(batch):
    return batch.targets[batch.targets != UNSCORED].tolist()


def test_scoring_has_each_token_once_after_the_one_before_it(file):
    for examples in (Examples.of(file, mode, 8) for mode in ("packed", "lines", "documents")):
        batch = examples[np.arange(len(examples))]
        assert scored(batch) == file[slice(1, None)].tolist()
        assert batch.tokens[batch.targets != UNSCORED].tolist() == file[slice(0, -1)].tolist()
        assert batch.lengths.equal((batch.targets != UNSCORED).sum(1))
        assert batch.tokens.size(1) == 8


def test_each_training_pass_covers_everything_with_new_cuts(file):
    examples, firsts = Examples.of(file, "packed", 16, training=True), set()
    for number in range(5):
        batch = examples[np.arange(len(examples)) + number * len(examples)]
        assert set(scored(batch)) == set(file[slice(None)])
        assert batch.tokens[:, 1:].equal(batch.targets[:, :-1])
        firsts.add(tuple(batch.tokens[0].tolist()))
    assert len(firsts) == 5


def test_a_row_is_one_document_with_its_end_token_if_that_fits(file):
    examples = Examples.of(file, "documents", 16, training=True)
    batch = examples[np.arange(20)]
    assert len(examples) == 20
    assert not batch.tokens[:, 0].any()
    assert (batch.targets == 0).sum(1).tolist() == (np.diff(file.ends()) <= 16).tolist()


def test_a_long_line_goes_on_in_further_samples(file):
    examples = Examples.of(file, "lines", 8, training=True)
    assert len(examples) == np.ceil(np.diff(file.ends()) / 8).sum()
    assert scored(examples[np.arange(len(examples))]) == file[slice(1, None)].tolist()


def test_masks_follow_the_seed_and_the_index_alone(file):
    examples, indices = Examples.of(file, "lines", 32), np.arange(20)
    text, batch = examples[indices].targets, Masked(examples)[indices]
    hidden = batch.targets != UNSCORED
    assert hidden.sum(1).tolist() == [max(1, round(0.15 * (length - 1))) for length in batch.lengths.tolist()]
    assert hidden.equal(batch.tokens == 1000)
    assert torch.where(hidden, batch.targets, batch.tokens).equal(text.clamp(min=0))
    assert scored(batch) == [token for index in indices for token in scored(Masked(examples)[index[None]])]
    assert scored(Masked(examples, seed=1)[indices]) != scored(batch) != scored(Masked(examples)[indices + 20])

import itertools
import math

import pytest
import torch

from lmtrain.translation.search import beam_search

A, B = 1, 2


class Table:
    """A decoder whose chances of (end, A, B) are looked up by the sentence and the tokens so far."""

    def __init__(self, lookups):
        self.rows = [(lookup, [()]) for lookup in lookups]

    def next_log_probs(self, tokens_BK):
        self.rows = [
            (lookup, [(*prefix, token) for prefix, token in zip(prefixes, tokens, strict=True)])
            for (lookup, prefixes), tokens in zip(self.rows, tokens_BK.tolist(), strict=True)
        ]
        return torch.tensor([[lookup(prefix[1:]) for prefix in prefixes] for lookup, prefixes in self.rows]).log()

    def keep(self, sentences, parents_BK):
        kept = [self.rows[sentence] for sentence in sentences]
        self.rows = [(row[0], [row[1][k] for k in parents]) for row, parents in zip(kept, parents_BK, strict=True)]


def best_tokens(*arguments):
    return [best.tokens for (best,) in beam_search(*arguments)]


def search(probabilities, beam, length_penalty=0.0, limit=10):
    table = Table([lambda prefix: probabilities.get(prefix, (1.0, 0.0, 0.0))])
    return best_tokens(table, torch.tensor([limit]), beam, length_penalty)[0]


def random_lookup(seed):
    def lookup(prefix):
        generator = torch.Generator().manual_seed(hash((seed, *prefix)) % 2**31)
        return (2 * torch.randn(3, generator=generator)).softmax(0).tolist()

    return lookup


def test_a_beam_finds_what_greedy_passes_by():
    probabilities = {(): (0.0, 0.6, 0.4), (A,): (0.4, 0.3, 0.3), (B,): (0.9, 0.05, 0.05)}
    assert search(probabilities, beam=1) == [A]  # 0.24
    assert search(probabilities, beam=2) == [B]  # 0.36


def test_the_length_penalty_prefers_the_longer():
    probabilities = {(): (0.0, 0.45, 0.55), (B,): (0.0, 0.9, 0.1), (B, A): (0.8, 0.1, 0.1)}
    assert search(probabilities, 2, length_penalty=0) == [A]  # ln 0.45 = -0.80 beats ln 0.396 = -0.93
    assert search(probabilities, 2, length_penalty=1) == [B, A]  # -0.93 / 3 beats -0.80 / 2


def test_poor_hypotheses_that_end_early_do_not_end_the_search():
    probabilities = {(A,) * length: (0.02, 0.97, 0.01) for length in range(6)}
    assert search(probabilities, beam=2, length_penalty=1) == [A] * 6


def test_a_translation_is_never_empty_and_stops_at_its_limit():
    assert search({(): (0.9, 0.06, 0.04)}, beam=3) == [A]
    assert search({(A,) * length: (0.0, 0.9, 0.1) for length in range(9)}, beam=1, limit=4) == [A] * 4


@pytest.mark.parametrize("seed", range(20))
def test_beam_one_is_greedy(seed):
    lookup = random_lookup(seed)
    tokens = [max((A, B), key=lookup(()).__getitem__)]
    while len(tokens) < 8 and (token := max(range(3), key=lookup(tuple(tokens)).__getitem__)):
        tokens.append(token)
    assert best_tokens(Table([lookup]), torch.tensor([8]), 1, 1.0) == [tokens]


@pytest.mark.parametrize("seed", range(20))
def test_a_wide_beam_finds_the_likeliest_of_all(seed):
    lookup = random_lookup(seed)

    def probability(tokens):
        return math.prod(lookup(tokens[:time])[token] for time, token in enumerate((*tokens, 0)[:4]))

    everything = [tokens for length in range(1, 5) for tokens in itertools.product((A, B), repeat=length)]
    assert best_tokens(Table([lookup]), torch.tensor([4]), 40, 0.0) == [list(max(everything, key=probability))]


def test_a_sentence_does_not_depend_on_its_batch():
    lookups, limits = [random_lookup(seed) for seed in range(30)], torch.arange(30) % 7 + 2
    alone = [
        best_tokens(Table([lookup]), limit[None], 3, 1.0)[0] for lookup, limit in zip(lookups, limits, strict=True)
    ]
    assert best_tokens(Table(lookups), limits, 3, 1.0) == alone


@pytest.mark.parametrize("seed", range(10))
def test_a_list_of_the_best_is_ranked_and_scored_by_the_tables_probabilities(seed):
    lookup = random_lookup(seed)
    (found,) = beam_search(Table([lookup]), torch.tensor([4]), 40, 0.0, 5)
    assert len({tuple(tokens) for _, tokens in found}) == 5
    assert [score for score, _ in found] == sorted((score for score, _ in found), reverse=True)
    for score, tokens in found:
        steps = [*tokens, 0][:4]
        assert math.exp(score) == pytest.approx(
            math.prod(lookup(tuple(steps[:i]))[t] for i, t in enumerate(steps)), rel=1e-4
        )


@pytest.mark.parametrize("seed", range(20))
def test_the_best_does_not_depend_on_how_many_are_asked_for(seed):
    one, several = (beam_search(Table([random_lookup(seed)]), torch.tensor([9]), 3, 1.0, count)[0] for count in (1, 5))
    assert one[0] == several[0]

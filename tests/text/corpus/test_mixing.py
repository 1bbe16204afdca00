from collections import Counter

import pytest
from texts import train_text, write

import lmtrain
from lmtrain.text.corpus.prepare import Corpus


def words_by_split(weights):
    prepared = Corpus(["old.txt", "new.txt"], weights=weights, mode="lines", vocab_size=300).prepare()
    return {
        split: Counter(
            prepared.tokenizer.decode([t for t in file[0 : len(file)] if t != prepared.tokenizer.end]).split()
        )
        for split, file in prepared.splits.items()
    }


@pytest.fixture(autouse=True)
def _corpora():
    for name, count in (("old", 900), ("new", 100)):
        write(f"{name}.txt", [f" {name} {name}{number:03}" for number in range(count)])


@pytest.mark.parametrize(("weights", "share"), [(None, 0.1), ([1, 1], 0.5), ([3, 1], 0.25), ([19, 1], 0.05)])
def test_each_corpus_gets_its_share_and_nothing_held_out_is_repeated_into_training(weights, share):
    train, val = map(words_by_split(weights).get, ("train", "val"))
    assert train["new"] / (train["new"] + train["old"]) == pytest.approx(share, abs=0.01)
    assert train.keys() & val.keys() == {"old", "new"}
    assert val["new"] / val["old"] == pytest.approx(1 / 9, abs=0.03)


def test_a_run_on_a_mix_scores_its_held_out_text_again():
    run = train_text("transformer_lm", "[old.txt,new.txt]", "run", "data.weights=[1,2]")
    assert lmtrain.load(run).evaluate()["loss"] == pytest.approx(run.metrics["val/loss"], rel=1e-4)

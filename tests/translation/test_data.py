import json
import random
import re
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from parallel import reversed_numbers, write_aligned
from texts import random_string, write

from lmtrain import UserError
from lmtrain.core.batches import LengthBatches
from lmtrain.core.upgrade import upgrade
from lmtrain.translation.copying import Copier
from lmtrain.translation.corpus.sample import in_words
from lmtrain.translation.corpus.splits import Corpus
from lmtrain.translation.data import TranslationData
from lmtrain.translation.sentences import SentenceRules
from lmtrain.translation.tokens import END, Vocabulary
from lmtrain.translation.trained import tokenizer_for


@pytest.mark.parametrize("seed", range(10))
def test_a_source_falls_into_one_split_whatever_its_case_or_the_order(seed):
    rng = random.Random(seed)
    pairs = [(rng.choice(["é ", "É  ", "e\u0301 "]) + str(rng.randrange(150)), f"target {i}") for i in range(400)]
    splits, _ = Corpus(write_aligned("a", pairs), val_ratio=0.1).read()
    numbers = [{source.split()[1] for source in split.sources} for split in splits.values()]
    assert sum(map(len, numbers)) == len(set.union(*numbers))
    assert sorted(target for split in splits.values() for target in split.targets) == sorted(t for _, t in pairs)
    assert len(splits["val"]) == pytest.approx(40, abs=1)
    shuffled, _ = Corpus(write_aligned("b", rng.sample(pairs, 400)), val_ratio=0.1).read()
    assert {*shuffled["test"].targets} == {*splits["test"].targets}


def test_a_split_that_we_make_shares_no_source_with_a_given_one():
    pairs = [(f"source {i}", "target") for i in range(20)]
    splits, _ = Corpus(write_aligned("a", pairs), val_path=write_aligned("b", pairs[1:])).read()
    assert splits["test"].sources == ["source 0"]


def test_too_few_sources_to_split_are_refused():
    with pytest.raises(UserError, match="50 pairs with 1 different sources"):
        Corpus(write_aligned("a", [("ja", "yes")] * 50)).read()


def test_long_pairs_leave_training_alone_and_vocabularies_come_from_it():
    long = ("eins " * 50, "one")
    write_aligned("data/train", [*reversed_numbers(50), long, long[::-1], ("", "one")])
    write_aligned("data/val", [long, *[("Zebra", "zebra")] * 50])
    data = TranslationData("data", test_ratio=0, max_length=20, vocabulary="words")
    assert {split: len(examples) for split, examples in data.splits.items()} == {"train": 50, "val": 51}
    assert "50 pairs, 1 dropped for a blank side, 2 dropped for over 20 tokens" in "\n".join(data.describe())
    assert "1 with a source that is also in training" in "\n".join(data.describe())
    assert data.vocabularies.target.decode(*data.vocabularies.target.encode(["one zebra two"])) == "one <unk> two"
    with pytest.raises(UserError, match="Every training pair has over"):
        TranslationData("data", max_length=2).describe()


def test_a_held_out_file_that_runs_the_other_way_is_refused():
    val = write("val.tsv", [f"{target}\t{source}" for source, target in reversed_numbers(5)])
    with pytest.raises(UserError, match=r"val.tsv, read as column 1 -> 2, runs the other way"):
        TranslationData(write_aligned("a", reversed_numbers(50)), val).describe()


def test_subwords_give_any_sentence_back():
    vocabulary = Vocabulary.train([target for _, target in reversed_numbers(50)], "subwords", 300, 2)
    for seed in range(50):
        sentence = " ".join(random_string(random.Random(seed), 20).replace("\ufeff", "").replace("\u0301", "").split())
        (tokens,) = vocabulary.encode([sentence])
        assert vocabulary.decode(tokens) == sentence
        assert tokens.index(END) == len(tokens) - 1


def length_batches(lengths, tokens, steps, seed, rows=1000, **plan):
    return list(LengthBatches(len(lengths), rows, steps, seed, **plan, lengths=lengths, batch_tokens=tokens))


@pytest.mark.parametrize("seed", range(20))
def test_a_pass_holds_each_pair_once_in_full_batches_under_the_limits(seed):
    rng = np.random.default_rng(seed)
    lengths, tokens, rows = rng.integers(2, 30, 500), int(rng.integers(60, 200)), int(rng.integers(10, 50))
    steps = round(500 / LengthBatches(500, rows, 1, seed, lengths=lengths, batch_tokens=tokens).examples_per_step)
    batches = length_batches(lengths, tokens, 2 * steps, seed, rows)
    passes = np.concatenate(batches).reshape(2, 500)
    assert (np.sort(passes) == np.arange(500)).all()
    assert (passes[0] != passes[1]).any()
    padded = [len(batch) * lengths[batch].max() for batch in batches]
    assert max(padded) <= tokens
    assert max(map(len, batches)) <= rows
    assert sum(padded) < 1.1 * 2 * lengths.sum()


@pytest.mark.parametrize("seed", range(20))
def test_a_step_sees_the_same_pairs_however_it_is_divided_or_resumed(seed):
    rng = np.random.default_rng(seed)
    lengths, (accumulation, ranks) = rng.integers(2, 30, 60), rng.integers(1, 4, 2)
    whole = length_batches(lengths, 40 * accumulation * ranks, 50, seed)
    plan = {"first_step": 13, "accumulation": accumulation, "ranks": ranks}
    parts = [length_batches(lengths, 40, 50, seed, rank=rank, **plan) for rank in range(ranks)]
    for step, batch in enumerate(whole[13:]):
        dealt = np.concatenate([b for part in parts for b in part[step * accumulation : (step + 1) * accumulation]])
        assert sorted(dealt) == sorted(batch)


def test_the_sample_spells_its_dates():
    assert in_words(datetime(1999, 12, 21, 0, 5)) == (
        "five past twelve a.m. on the twenty-first of December, nineteen ninety-nine"
    )
    assert in_words(datetime(2000, 3, 30, 14, 0)) == "two p.m. on the thirtieth of March, two thousand"


@pytest.mark.parametrize(
    ("sentence", "tokenizer"),
    [("A dog runs to 北京.", "13a"), ("一只狗在跑。", "zh"), ("犬が走っている。", "char"), ("สุนัขกำลังวิ่ง", "char")],
)
def test_bleu_counts_words_as_the_script_has_them(sentence, tokenizer):
    assert tokenizer_for([sentence]) == tokenizer


def test_training_goes_without_the_sources_of_a_given_split_however_they_are_punctuated():
    pairs = [(f"Satz {i}, ja.", f"sentence {i}") for i in range(40)]
    given = [(f"satz {i} JA", "one") for i in range(10)]
    data = TranslationData(
        write_aligned("a", pairs), test_path=write_aligned("b", given), val_path="b", drop_leaks=True
    )
    assert (data.pairs["train"].targets, len(data.pairs["test"])) == ([target for _, target in pairs[10:]], 10)
    assert "10 dropped because a held-out split has their source" in "\n".join(data.describe())


def test_the_record_holds_no_word_of_the_text_nor_does_an_old_one_once_it_is_read():
    source = "Kundin Ottilie zahlt lt. Vertrag {} an ottilie@example.org 48151623"
    pairs = [(source.format(i), f"Customer pays {i} to ottilie@example.org 48151623") for i in range(200)]
    record = TranslationData(write_aligned("a", pairs), copy=True).record()
    rules = {"starters": ["Kundin"], "openers": ["Kundin"], "followers": {"Kundin": ["Ottilie"]}}
    old = {"sentences": rules, "copying": {"words": "kundin ottilie zahlt ottilie@example.org 48151623"}}
    upgraded = upgrade({"format_version": 1, "kind": "seq2seq", "data": old}, Path("a"))["data"]
    for data in (record, upgraded):
        assert not re.search("(?i)kundin|ottilie|zahlt|vertrag|48151623", json.dumps(data))
        copier = Copier(**data["copying"])
        assert copier.knows("zahlt") and not copier.knows("48151623") and not copier.knows("ottilie@example.org")
        assert SentenceRules(**data["sentences"]).split("Es ist Nr. Kundin zahlt") == ["Es ist Nr.", "Kundin zahlt"]

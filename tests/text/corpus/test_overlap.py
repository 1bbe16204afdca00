import json
import random

import pytest
from texts import documents, write

from lmtrain.errors import UserError
from lmtrain.text.corpus import overlap
from lmtrain.text.data import TextData


def paragraphs(count, seed=0):
    rng = random.Random(seed)
    return [
        "".join(f"é{number} {rng.randbytes(rng.randrange(20, 40)).hex()}\n" for _ in range(5))
        for number in range(count)
    ]


def table(name, texts):
    return write(name, [json.dumps({"text": text}) for text in texts])


def test_a_document_that_is_held_out_leaves_training_and_the_run_says_so():
    texts = paragraphs(50)
    found = documents(table("twice.jsonl", texts * 2), drop_held_out=True)
    assert found["train"] == [text for text in texts if text not in found["val"]] * 2
    dropped = len("".join(found["val"]).encode())
    data = TextData(path="twice.jsonl", vocab_size=300, drop_held_out=True)
    assert f"has them too: {dropped:,} bytes" in "".join(data.describe())


@pytest.mark.parametrize("block", [1 << 20, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_a_long_text_loses_exactly_the_passages_that_are_held_out(monkeypatch, block, seed):
    monkeypatch.setattr(overlap, "_BLOCK", block)
    texts = paragraphs(80, seed)
    val, test = random.Random(seed).sample(texts, 8), [texts[0], texts[-1]]
    held_out = {"val_path": write("v.txt", "".join(val)), "test_path": table("t.jsonl", test)}
    found = documents(write("book.txt", "".join(texts)), **held_out, drop_held_out=True)
    assert found["train"] == ["".join(text for text in texts if text not in val + test)]


def test_short_replies_and_a_common_template_are_still_learnt():
    template, *bodies = paragraphs(31)
    texts = [text for body in bodies for text in (template + body, "Thank you.")]
    found = documents(table("forms.jsonl", texts), drop_held_out=True)
    assert found["train"] + found["val"] == texts


def test_validation_that_repeats_nearly_all_of_training_is_refused():
    with pytest.raises(UserError, match=r"repeats 100% .* data.drop_held_out=false"):
        documents(table("same.jsonl", paragraphs(2) * 20), drop_held_out=True)

"""Which tokens of a conversation are learnt, and how `inspect` shows them."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from chats import calling, pretrained, turns, write_chats
from texts import write

import lmtrain
from lmtrain.text.chat.choice import for_chats
from lmtrain.text.chat.conversations import Conversation
from lmtrain.text.chat.probes import features_of
from lmtrain.text.chat.token_files import samples_to_learn


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return pretrained(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def tokenizer(base):
    return lmtrain.load(base).tokenizer


@pytest.mark.parametrize("seed", range(5))
def test_every_answer_of_a_long_chat_is_learnt_once_after_its_question(tokenizer, seed):
    rng = random.Random(seed)
    contents = [f"{'QA'[at % 2]}{at}." + " the owl" * rng.choice([0, 3, 70 if at % 2 else 9]) for at in range(40)]
    chat = Conversation([{"role": "system", "content": "Hoot."}, *turns(*contents)])
    samples = samples_to_learn(chat, tokenizer, 80, "it", Counter())
    decode = tokenizer.template.decode
    assert "".join(decode(tokens[is_answer]) for tokens, is_answer in samples) == "<|over|>".join([*contents[1::2], ""])
    for tokens, is_answer in samples:
        assert len(tokens) <= 81
        assert not is_answer[0]
        if decode(tokens).startswith("<s>"):
            asked = [f"Q{int(at) - 1}." for at in re.findall(r"A(\d+)\.", decode(tokens[is_answer]))]
            assert all(words in decode(tokens) for words in ["Hoot.", *asked])


def test_the_text_that_is_rendered_grows_in_step_with_the_messages(tokenizer, monkeypatch):
    sizes, exchange = [], tokenizer.template.exchange
    monkeypatch.setattr(
        tokenizer.template, "exchange", lambda chat, where: sizes.append(len(chat.messages)) or exchange(chat, where)
    )
    samples_to_learn(Conversation(turns(*["the owl"] * 400)), tokenizer, 100, "it", Counter())
    assert len(sizes) < 400
    assert max(sizes) < 20


def test_a_template_that_ends_no_answer_gives_way_to_chatml():
    bare = lmtrain.load(pretrained(template="{% for one in messages %}{{ one.content }}{% endfor %}")).tokenizer
    chosen, notice = for_chats(bare, features_of(Conversation(turns("a", "b"))), None)
    assert chosen.name_of(chosen.end) == "<|im_end|>"
    assert "cannot show answers that end in a special token" in notice


def test_inspect_marks_what_is_learnt_and_its_output_reads_as_the_same_chats(base, verb):
    messages = [*turns("feed it"), calling("feed", who="owl"), {"role": "tool", "content": "ok"}, turns("", "fed")[1]]
    write_chats("a.jsonl", [{"messages": messages, "tools": [{"name": "feed"}]}, turns("the cat", "purrs")])
    status, out, _ = verb("inspect", "a.jsonl", "--as", "text", "--model", base, "-o", "b.jsonl")
    assert status == 0
    assert "the cat<|over|>\n<|turn|>assistant\n\u27e6purrs<|over|>\u27e7" in out
    assert "cannot show tools" in out
    rows = [json.loads(line) for line in Path("b.jsonl").read_text("utf-8").splitlines()]
    call = '<tool_call>\n{"name": "feed", "arguments": {"who": "owl"}}\n</tool_call>'
    assert [row["learnt"] for row in rows] == [f"{call}<|over|>fed<|over|>", "purrs<|over|>"]

    assert verb("inspect", "b.jsonl", "--as", "text", "--model", base, "-o", "c.jsonl")[0] == 0
    assert Path("c.jsonl").read_bytes() == Path("b.jsonl").read_bytes()
    assert "Leave out --model" in verb("inspect", write("a.txt", "the owl"), "--as", "text", "--model", base)[0]
    assert "Name one with --model" in verb("inspect", "a.jsonl", "--as", "text", "--context", 9)[0]

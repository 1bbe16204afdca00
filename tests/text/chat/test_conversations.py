import csv
import json
import random
from pathlib import Path

import pandas as pd
import pytest
from chats import turns, write_chats
from texts import random_string, write

from lmtrain import UserError
from lmtrain.text.chat.token_files import conversations_of
from lmtrain.text.corpus.sources import source_of

FORMS = [
    lambda asked, said: {"messages": turns(asked, said)},
    lambda asked, said: {"id": 1, "conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": said}]},
    lambda asked, said: {"Prompt": asked, "Completion": said},
    lambda asked, said: {"prompt": turns(asked), "completion": turns(asked, said)[1:]},
    lambda asked, said: {"instruction": asked, "input": "", "output": said},
    lambda asked, said: {"messages": turns(*([{"type": "text", "text": text}] for text in (asked, said)))},
]


def read(path):
    source = source_of(path, "utf-8", "text")
    assert source.holds_chats("text")
    return [chat.messages for _, chat in conversations_of(source)]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv"])
@pytest.mark.parametrize("seed", range(len(FORMS)))
def test_every_form_in_every_format_gives_the_same_conversations(seed, suffix):
    rng, path = random.Random(seed), Path(f"chats.{suffix}")
    pairs = [[f"a{random_string(rng, 9)}".replace("\r", "") for _ in range(2)] for _ in range(5)]
    records = [FORMS[seed](*pair) for pair in pairs]
    if suffix == "parquet":
        pd.DataFrame(records).to_parquet(path)
    elif suffix == "csv":
        cells = pd.DataFrame(records).map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)
        cells.to_csv(path, index=False, quoting=csv.QUOTE_ALL)
    else:
        write(path, json.dumps(records, indent=1)) if suffix == "json" else write_chats(path, records)
    assert read(path) == [turns(*pair) for pair in pairs]


def test_an_input_follows_its_instruction_and_a_system_field_comes_first():
    (messages,) = read(
        write_chats("a.jsonl", [{"system": "Be brief", "instruction": "Add", "input": "1 1", "output": 2}])
    )
    assert messages == [{"role": "system", "content": "Be brief"}, *turns("Add\n\n1 1", "2")]


def test_a_record_with_a_text_stays_text():
    path = write_chats("a.jsonl", [{"instruction": "a", "output": "b", "text": "a b"}])
    assert not source_of(path, "utf-8", "text").holds_chats("text")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "hello"}, "is no conversation: it has text"),
        ({"messages": "hello"}, "not a list of messages"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "the role narrator"),
        ({"messages": [{"role": "user"}]}, "whose content is None"),
        ({"messages": turns([{"type": "image"}])}, "whose content is"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(record, message):
    with pytest.raises(UserError, match=f"Line 2 of a.jsonl .*{message}"):
        read(write_chats("a.jsonl", [turns("a", "b"), record]))

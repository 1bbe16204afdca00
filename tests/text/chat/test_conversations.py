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
    lambda asked, said: {"messages": turns(*([{"type": "text", "value": text}] for text in (asked, said)))},
    lambda asked, said: {"Question": asked, "Answer": said},
    lambda asked, said: {"prompt": asked, "chosen": said, "rejected": "no"},
    lambda asked, said: {"chosen": turns(asked, said), "rejected": turns(asked, "no")},
    lambda asked, said: {"prompt": asked, "completion": said, "label": True},
    lambda asked, said: {"input": {"messages": turns(asked)}, "preferred_output": turns(asked, said)[1:]},
    lambda asked, said: {"text": "spelt out", "messages": turns(asked, said)},
]


def read(path):
    source = source_of(path, "utf-8", "text")
    assert source.holds_chats(None)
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
        cells = pd.DataFrame(records).map(lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell)
        cells.to_csv(path, index=False, quoting=csv.QUOTE_ALL)
    else:
        write(path, json.dumps(records, indent=1)) if suffix == "json" else write_chats(path, records)
    assert read(path) == [turns(*pair) for pair in pairs]


def test_an_input_follows_its_instruction_and_a_system_field_comes_first():
    (messages,) = read(
        write_chats("a.jsonl", [{"system": "Be brief", "instruction": "Add", "input": "1 1", "output": 2}])
    )
    assert messages == [{"role": "system", "content": "Be brief"}, *turns("Add\n\n1 1", "2")]


@pytest.mark.parametrize(
    "record",
    [
        {"system_prompt": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"},
        {"system": "s", "history": turns("a", "b"), "messages": turns("c", "d")},
        {"systemInstruction": {"parts": [{"text": "s"}]}, "contents": turns(*"abcd")},
        {
            "system": "s",
            "conversations": turns("a", "b", "c"),
            "chosen": {"from": "gpt", "value": "d"},
            "rejected": "e",
        },
    ],
)
def test_the_history_the_system_prompt_and_the_chosen_answer_are_kept(record):
    assert read(write_chats("a.jsonl", [record])) == [[{"role": "system", "content": "s"}, *turns(*"abcd")]]


def test_an_answer_marked_as_bad_is_left_out_and_nan_is_no_answer():
    records = [{"prompt": "a", "completion": "b", "label": False}, {"prompt": "c", "completion": float("nan")}]
    assert read(write_chats("a.jsonl", records)) == [turns("c")]


def test_a_tables_missing_cell_is_no_answer_and_an_empty_list_is_one():
    path = write("a.csv", ["instruction,input,output,history", "a,NaN,[],[]", "b,,NaN,[]", "c,,#N/A,[]"])
    assert read(path) == [turns("a", "[]"), turns("b"), turns("c")]


def test_a_tools_list_of_results_stays_a_list():
    [[result]] = read(write_chats("a.jsonl", [{"messages": [{"role": "tool", "content": ["Oslo", "Bergen"]}]}]))
    assert result["content"] == '["Oslo", "Bergen"]'


def test_a_call_after_an_answer_keeps_its_reasoning_and_its_weight():
    call = {"role": "assistant", "tool_calls": [{"name": "add"}]}
    own = [{"reasoning_content": "", "reasoning": "hm"}, {"weight": 0}]
    thought, unlearnt = read(write_chats("a.jsonl", [{"messages": [*turns("a", "b"), call | more]} for more in own]))
    assert [message.get("reasoning_content") for message in thought] == [None, "hm"]
    assert [("tool_calls" in message, message.get("weight")) for message in unlearnt[1:]] == [(False, None), (True, 0)]


def test_the_conversation_wins_over_a_text_unless_that_is_named():
    source = source_of(write_chats("a.jsonl", [{"messages": turns("a", "b"), "text": "a b"}]), "utf-8", "text")
    assert (source.holds_chats(None), source.holds_chats("text")) == (True, False)


CALL_FORMS = [
    lambda call: {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]},
    lambda call: {
        "role": "assistant",
        "tool_calls": [{"function": call | {"arguments": json.dumps(call["arguments"])}}],
    },
    lambda call: {"role": "assistant", "content": "", "function_call": call},
    lambda call: {"role": "function_call", "content": json.dumps(call)},
    lambda call: {"from": "function-call", "value": json.dumps(call)},
]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("form", CALL_FORMS)
def test_a_call_has_just_its_own_arguments_as_an_object(form, suffix):
    calls = [{"name": "add", "arguments": {"a": 1, "b": 'say "é"'}}, {"name": "ring", "arguments": {"who": "Ana"}}]
    records = [{"messages": [*turns("q"), form(call), {"role": "function", "content": "ok"}]} for call in calls]
    pd.DataFrame(records).to_parquet("a.parquet")
    write_chats("a.jsonl", records)
    assert read(f"a.{suffix}") == [
        [
            *turns("q"),
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": "ok"},
        ]
        for call in calls
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "hello"}, "is no conversation: it has text"),
        ({"messages": "hello"}, "not a list of messages"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "the role narrator"),
        ({"messages": [{"type": "human", "content": "a"}]}, "which has no role"),
        ({"question": "a", "answer": ["Oslo", "Bergen"]}, "Join its texts"),
        ({"prompt": str(turns("a")), "completion": "b"}, "as Python prints them"),
        ({"messages": [{"role": "user"}]}, "whose content is None"),
        ({"messages": turns([{"type": "image"}])}, "whose content is"),
        ({"messages": [{"role": "function_call", "content": "add(1)"}]}, "the tool call"),
        ({"messages": [{"role": "function_call", "content": '{"name": ""}'}]}, "the tool call"),
        ({"messages": turns("a", "b"), "tools": ["add"]}, "the tool 'add'"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(record, message):
    with pytest.raises(UserError, match=f"Line 2 of a.jsonl .*{message}"):
        read(write_chats("a.jsonl", [turns("a", "b"), record]))

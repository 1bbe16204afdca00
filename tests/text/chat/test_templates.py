"""What is learnt under the real templates that the trl package ships."""

import re
from collections import Counter
from importlib.metadata import files

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lmtrain.text.chat.choice import for_chats
from lmtrain.text.chat.conversations import Conversation, read_conversation
from lmtrain.text.chat.probes import features_of
from lmtrain.text.chat.token_files import samples_to_learn
from lmtrain.text.model_tokenizer import ModelTokenizer

TEMPLATES = {file.stem: file for file in files("trl") if file.match("chat_templates/*.jinja")}
QUICK = ("smollm2", "qwen2_5", "qwen3", "mistral_7b_v0_3", "gptoss", "glm4moe", "deepseekv3")
MARKER = r"<[|\uff5c][^\s<>'\"]+?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?s>|</assistant>"
TOOL = {
    "name": "count",
    "description": "Counts.",
    "parameters": {"type": "object", "properties": {"item": {"type": "string", "description": "a"}}},
}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*items, content=None, **fields):
    calls = [
        {"id": f"id{at}", "function": {"name": "count", "arguments": f'{{"item": "{item}"}}'}}
        for at, item in enumerate(items)
    ]
    return said("assistant", content, tool_calls=calls, **fields)


# Each word that starts with Yes is to be learnt once, and each that starts with No is to be read and not learnt.
PLAIN = [said("user", "NoA"), said("assistant", "YesA"), said("user", "NoB"), said("assistant", "YesB")]
CHATS = [
    {"messages": PLAIN},
    {"messages": [said("system", "NoS"), *PLAIN]},
    {"messages": [PLAIN[0], said("assistant", "<think>YesT</think>9"), PLAIN[2], PLAIN[3] | {"reasoning": "YesU"}]},
    {
        "messages": [PLAIN[0], calling("YesI"), said("tool", "NoR"), *PLAIN[1:]],
        "tools": [TOOL | {"description": "NoD"}],
    },
    {
        "messages": [
            PLAIN[0],
            calling("YesI", "YesJ", content="YesC", thinking="YesT"),
            said("tool", "NoR"),
            said("tool", "NoQ"),
            PLAIN[1],
        ]
    },
]


def tokenizer_for(name):
    """It has a token for each byte, and a special one for each marker of the template."""
    source = TEMPLATES[name].read_text("utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *re.findall(MARKER, source)])
    settings = {"chat_template": source, "bos_token": "<s>", "eos_token": "</s>"}
    conventions = {"config": {}, "generation": {}, "settings": settings, "size": backend.get_vocab_size()}
    return ModelTokenizer(backend.to_str(), conventions)


def learn(tokenizer, record):
    """Return the text that is learnt, all that is read, and the notice."""
    chat = read_conversation(record, "it")
    chosen, notice = for_chats(tokenizer, features_of(chat), None)
    samples = samples_to_learn(chat, chosen, 8000, "it", Counter())
    learnt = "".join(chosen.template.decode(tokens[is_answer]) for tokens, is_answer in samples)
    assert all(tokens[-1] in chosen.ends for tokens, _ in samples)
    return learnt, "".join(chosen.template.decode(tokens) for tokens, _ in samples), notice


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TEMPLATES]
)
def test_every_part_of_an_answer_is_learnt_once_and_every_other_part_is_read(name):
    tokenizer = tokenizer_for(name)
    assert "NoA" in tokenizer.decode(tokenizer.encode_prompt(Conversation(PLAIN[:1]), "it"))
    for record in CHATS:
        learnt, read, _ = learn(tokenizer, record)
        assert sorted(re.findall(r"(?:Yes|No)[A-Z]", learnt)) == sorted(set(re.findall("Yes[A-Z]", str(record))))
        assert all(word in read for word in re.findall("No[A-Z]", str(record)))
        assert '\\"' not in learnt


def test_a_short_answer_after_reasoning_is_learnt_in_an_earlier_turn_too():
    learnt, _, notice = learn(tokenizer_for("qwen3"), CHATS[2])
    assert learnt == "<think>\nYesT\n</think>\n\n9<|im_end|><think>\nYesU\n</think>\n\nYesB<|im_end|>"
    assert not notice


@pytest.mark.parametrize(
    ("name", "call", "markers"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "count", "arguments": {"item": "YesI"}}\n</tool_call><|im_end|>', []),
        ("mistral_7b_v0_3", '[TOOL_CALLS] [{"name": "count", "arguments": {"item": "YesI"}, "id": ', [b"[TOOL_CALLS]"]),
    ],
)
def test_a_template_that_has_calls_keeps_its_own_way_to_write_them(name, call, markers):
    tokenizer = tokenizer_for(name)
    learnt, _, notice = learn(tokenizer, CHATS[3])
    assert learnt.startswith(call)
    assert not notice
    assert list(tokenizer.template.markers.values()) == markers

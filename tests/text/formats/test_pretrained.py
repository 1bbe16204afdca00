"""Models of transformers, beside transformers itself."""

import json
from collections import Counter
from pathlib import Path

import huggingface_hub
import pytest
import torch
from chats import pretrained, their_answer, turns
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmtrain
from lmtrain import UserError
from lmtrain.text.chat.conversations import Conversation
from lmtrain.text.chat.token_files import samples_to_learn

LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("settings", "network"),
    [
        ({"rope_parameters": LLAMA3}, "Transformer"),
        ({"model_type": "qwen2"}, "Transformer"),
        ({"byte_level": False}, "Transformer"),
        ({"model_type": "gpt2", "initializer_range": 0.2}, "TransformersModel"),
        ({"model_type": "mistral", "sliding_window": 6}, "TransformersModel"),
        ({"attention_bias": True}, "TransformersModel"),
    ],
)
def test_a_model_answers_as_in_transformers_and_an_export_changes_nothing(settings, network):
    folder = pretrained(**settings)
    exported = lmtrain.load(folder).export("exported")
    theirs, vocabulary = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chats, tokens = [turns("the owl"), turns("the cat purrs", "and then", "the bee")], torch.arange(80).view(2, 40)
    for ours in map(lmtrain.load, (folder, exported)):
        assert (type(ours.network).__name__, ours.tokenizer.ends, ours.positions) == (network, [1, 3], 256)
        torch.testing.assert_close(ours.network(tokens), theirs(tokens).logits, atol=1e-4, rtol=1e-4)
        answers = ours.chat(chats, temperature=0, max_tokens=4, repetition_penalty=1.5)
        assert answers == [their_answer(theirs, vocabulary, chat, 4, repetition_penalty=1.5) for chat in chats]
    assert torch.equal(AutoModelForCausalLM.from_pretrained(exported)(tokens).logits, theirs(tokens).logits)
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert json.loads((exported / name).read_text()) == json.loads((folder / name).read_text())
    assert AutoTokenizer.from_pretrained(exported).chat_template == vocabulary.chat_template


def test_a_prompt_gets_the_start_token_and_any_end_token_stops_it():
    ours, theirs = lmtrain.load(pretrained()), AutoModelForCausalLM.from_pretrained("theirs")
    vocabulary, prompt = AutoTokenizer.from_pretrained("theirs"), "<|turn|>the e\u0301"
    made = theirs.generate(**vocabulary(prompt, return_tensors="pt"), max_new_tokens=6, do_sample=False)[
        0, -6:
    ].tolist()
    assert ours.generate(prompt, temperature=0, max_tokens=6) == prompt + ours.tokenizer.decode(made)
    Path("theirs/generation_config.json").write_text(json.dumps({"eos_token_id": [1, made[-1]]}))
    assert lmtrain.load("theirs").generate(prompt, temperature=0) == prompt + ours.tokenizer.decode(
        made[: made.index(made[-1])]
    )


def test_the_code_that_a_model_names_is_never_run():
    path = pretrained(model_type="gpt2") / "config.json"
    Path("theirs/trap.py").write_text("open('sprung', 'w')")
    traps = {"auto_map": {"AutoConfig": "trap.A", "AutoModelForCausalLM": "trap.B"}}
    settings = (
        json.loads(path.read_text()) | traps | dict.fromkeys(("_attn_implementation", "attn_implementation"), "a/b")
    )
    path.write_text(json.dumps(settings))
    assert lmtrain.load("theirs").generate("a", max_tokens=2)
    path.write_text(json.dumps(settings | {"model_type": "trap"}))
    with pytest.raises(UserError, match="own code is never run"):
        lmtrain.load("theirs")
    assert not Path("sprung").exists()


def test_a_short_name_and_a_revision_reach_the_hub_and_a_refusal_comes_before_the_weights(monkeypatch):
    folder, calls = pretrained("0123abc"), []

    def snapshot_download(name, allow_patterns, revision=None):
        calls.append((name, revision, "safetensors" in str(allow_patterns)))
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert lmtrain.load("gpt2@refs/pr/1").location == "openai-community/gpt2@0123abc"
    assert calls == [("openai-community/gpt2", "refs/pr/1", weights) for weights in (False, True)]
    (folder / "config.json").write_text(
        json.dumps({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]})
    )
    with pytest.raises(UserError, match="holds a t5 model"):
        lmtrain.load("owner/t5")
    assert calls[2:] == [("owner/t5", None, False)]


@pytest.mark.slow
def test_smollm2_has_the_ids_and_the_answers_of_transformers(smollm2):
    ours, vocabulary = lmtrain.load(smollm2), AutoTokenizer.from_pretrained(smollm2)
    theirs = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    question = turns("What is the capital of France?")
    prompt = vocabulary.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    assert ours.tokenizer.encode(prompt) == vocabulary(prompt).input_ids
    assert (ours.tokenizer.ends, ours.positions) == ([2], 8192)
    answer = ours.chat(question, temperature=0, max_tokens=20)
    assert (answer, "Paris" in answer) == (their_answer(theirs, vocabulary, question, 20), True)
    chat = Conversation(turns("a", "Yes.", "b", "No."))
    ((tokens, is_answer),) = samples_to_learn(chat, ours.tokenizer, 1000, "it", Counter())
    assert vocabulary.decode(tokens[is_answer]) == "Yes.<|im_end|>No.<|im_end|>"


def test_an_export_over_another_model_takes_neither_its_template_nor_its_end_tokens(language_model):
    folder, model = pretrained(), lmtrain.load(language_model)
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (folder / "notes.txt").write_text("mine")
    fresh = {file.name for file in model.export("fresh").iterdir()}
    assert {file.name for file in model.export(folder, overwrite=True).iterdir()} == fresh | {"notes.txt"}
    assert AutoTokenizer.from_pretrained(folder).chat_template is None


def change_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def assert_logits_survive(folder):
    tokens = torch.arange(80).view(2, 40)
    expected = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    ours = lmtrain.load(folder)
    rebuilt = type(ours).from_record(ours.record() | {"tokenizer": ours.tokenizer.definition})  # as a fine-tune is
    rebuilt.network.eval().load_state_dict(ours.network.state_dict())
    exported = AutoModelForCausalLM.from_pretrained(rebuilt.export("exported"))(tokens).logits
    for logits in (ours.network(tokens), exported, lmtrain.load("exported").network(tokens)):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_stored_head_is_kept_though_the_config_calls_it_tied(model_type):
    change_json(pretrained(model_type=model_type, tie_word_embeddings=False) / "config.json", tie_word_embeddings=True)
    assert_logits_survive("theirs")
    assert json.loads(Path("exported/config.json").read_text())["tie_word_embeddings"] is False


def test_rotary_settings_that_disagree_are_read_as_transformers_reads_them():
    change_json(pretrained() / "config.json", rope_scaling=LLAMA3, rope_theta=5.0)
    assert_logits_survive("theirs")


def test_tokens_that_only_the_settings_list_are_tokens_and_an_export_cuts_text_as_we_do():
    folder = pretrained()
    size = len(AutoTokenizer.from_pretrained(folder))
    listed = {size: {"content": "<call>", "special": False}, size + 1: {"content": "<|note|>", "special": True}}
    change_json(folder / "tokenizer_config.json", added_tokens_decoder=listed, pad_token="<pad>")
    text = "the <call>owl<|note|> at 12 <pad>"
    expected = AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False).input_ids
    assert {size, size + 1, size + 2} < set(expected)
    assert lmtrain.load(folder).tokenizer.encode(text) == expected

    steps = [
        {"type": "Digits", "individual_digits": True},
        json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"],
    ]
    change_json(folder / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    change_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    ours = lmtrain.load(folder)
    text += " ".join(map(str, range(100)))
    theirs = AutoTokenizer.from_pretrained(ours.export("exported"))
    assert theirs(text, add_special_tokens=False).input_ids == ours.tokenizer.encode(text)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "modernbert", "architectures": ["ModernBertForMaskedLM"]}, "an encoder .* Name a BERT"),
        ({"model_type": "t5"}, "no pretrained encoder-decoder"),
        ({"model_type": "gemma3", "text_config": {}, "vision_config": {}}, "also takes images"),
        ({"model_type": "llava", "vocab_size": 9, "vision_config": {}}, "also takes images"),
        (None, "weights in pytorch_model.bin, .* save_pretrained"),
    ],
)
def test_a_model_that_does_not_open_is_told_why(config, message):
    folder = pretrained()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        lmtrain.load(folder)

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from breaks import assert_same, broken_at, crash
from chats import calling, pretrained, quiz, their_answer, train_chats, turns, write_chats
from samples import command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from texts import SOUNDS, sentences, write
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmtrain
from lmtrain import UserError
from lmtrain.core.stored import read_checkpoint
from lmtrain.core.weights import weights_fingerprint
from lmtrain.text.chat.choice import CHATML
from lmtrain.text.modules import LanguageModule

LEARN = ("trainer.max_steps=120", "eval_every=60", "checkpoint_every=60", "data.batch_size=8", "optim.lr=1e-2")
GPT2 = {"initializer_range": 0.1, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
QUESTIONS = [turns(f"at 7 the {animal}") for animal in SOUNDS]
ANSWERS = [f"it {sound}" for sound in SOUNDS.values()]


@pytest.fixture(scope="module")
def chat_file(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl", quiz(300))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return pretrained(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def run(chat_file, base, tmp_path_factory):
    return train_chats(chat_file, tmp_path_factory.mktemp("chat"), f"init_from={base}", "lora.rank=8", *LEARN)


def answers_in_transformers(folder):
    network, vocabulary = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return [their_answer(network, vocabulary, question, 12) for question in QUESTIONS]


def fingerprint(run):
    return weights_fingerprint(lmtrain.load(run.path / "checkpoints/last.ckpt").network)


def test_adapters_learn_to_answer_and_the_merged_export_answers_alike(run, base):
    assert lmtrain.load(run).chat(QUESTIONS, temperature=0) == ANSWERS
    assert answers_in_transformers(run.path / "best_model") == ANSWERS
    assert weights_fingerprint(lmtrain.load(run).network) == weights_fingerprint(
        lmtrain.load(run.path / "best_model").network
    )
    assert torch.equal(lmtrain.load(run).network.embed.weight, lmtrain.load(base).network.embed.weight)
    assert lmtrain.load(run).evaluate()["loss"] == pytest.approx(run.metrics["val/loss"], rel=1e-3)
    for name in ("best", "last"):
        weights = torch.load(run.path / f"checkpoints/{name}.ckpt", weights_only=True)["state_dict"]
        assert {name.rpartition(".")[2] for name in weights} == {"lora_a", "lora_b"}


def test_tensorboard_has_the_answers_before_and_after(run):
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    texts = {
        event.step: event.tensor_proto.string_val[0].decode() for event in board.Tensors("samples/chat_1/text_summary")
    }
    answer = texts[0].split("\n")[-2].strip()
    assert (texts[0].count(answer), texts[120].count(answer)) == (1, 2)


@pytest.mark.parametrize("start", ["nothing", "own", "gpt2"])
def test_a_model_without_a_template_learns_chatml(start, chat_file, language_model):
    source = {
        "own": language_model,
        "gpt2": start == "gpt2" and pretrained("theirs", "gpt2", None, spare=0, **GPT2),
    }.get(start)
    run = train_chats(chat_file, "run", *LEARN, f"init_from={source}" if source else "model.width=32")
    assert lmtrain.load(run).chat(QUESTIONS, temperature=0) == ANSWERS
    assert lmtrain.load(run.path / "best_model").chat(QUESTIONS, temperature=0) == ANSWERS
    assert answers_in_transformers(run.path / "best_model") == ANSWERS


def test_the_loss_is_that_of_transformers_on_the_answers_of_each_conversation_alone(base):
    chats = [turns("the cat", "purrs"), turns("the owl and then the bee", "hoots", "and then", "hums at 3")]
    network, vocabulary, nats = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base), []
    for chat in chats:
        made = vocabulary.apply_chat_template(
            chat, return_dict=True, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        labels = made["input_ids"].masked_fill(made["assistant_masks"] == 0, -100)
        nats.append((network(made["input_ids"], labels=labels).loss.item(), made["assistant_masks"].sum().item()))
    model, (losses, tokens) = lmtrain.load(base), np.array(nats).T
    np.testing.assert_allclose(model.score(chats)[["loss", "tokens"]].to_numpy(), nats, 1e-5)
    assert model.evaluate(write_chats("a.jsonl", chats))["loss"] == pytest.approx(np.average(losses, weights=tokens))


def test_the_run_says_what_it_left_out_and_stores_a_template_that_shows_tools(base, verb, capsys):
    odd = [
        turns("the cat"),
        turns("the cat", " "),
        turns("the cat " * 200, "purrs"),
        {"prompt": "the cat", "completion": "barks", "label": False},
        {"id": 7, "messages": [*turns("the owl"), calling("feed", who="owl")], "tools": [{"name": "feed"}]},
    ]
    path = write_chats("a.jsonl", [{"text": "a", "messages": turns("b", "c")}, *quiz(30), *odd])
    run = train_chats(path, "run", f"init_from={base}", "trainer.max_steps=1")
    log = (run.path / "train.log").read_text()
    assert set(log.partition("Conversations: ")[2].splitlines()[0].split("; ")) == {
        "1 dropped for having no answer",
        "1 empty answers left out",
        "1 answers left out, as their question alone is over data.context=256",
        "1 left out for their label, which marks the answer as bad",
        "1 with fields that are not learnt (id)",
        "1 with fields that are not learnt (text)",
    }
    assert "The model's chat template cannot show tools, tool calls" in log
    model, tools = lmtrain.load(run), [{"type": "function", "function": {"name": "feed"}}]
    assert model.evaluate()["loss"] == pytest.approx(run.metrics["val/loss"], rel=1e-3)

    theirs = AutoTokenizer.from_pretrained(run.path / "best_model")
    assert '<tool_call>\n{"name": "feed", "arguments": {"who": "owl"}}' in theirs.apply_chat_template(
        odd[-1]["messages"], tokenize=False
    )
    network = AutoModelForCausalLM.from_pretrained(run.path / "best_model")
    inputs = theirs.apply_chat_template(turns("a"), tools, add_generation_prompt=True, return_tensors="pt")
    made = network.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].size(1) :]
    options = ("a", "--tools", write("tools.json", json.dumps(tools)), "--temperature", 0, "--max-tokens", 6)
    capsys.readouterr()
    assert verb("chat", run, *options)[1] == theirs.decode(made, skip_special_tokens=True) + "\n"
    assert "cannot show tools" in verb("chat", base, *options)[0]


def test_a_named_template_is_learnt_and_its_file_is_not_needed_again(chat_file, base):
    template = write("mine.jinja", CHATML.replace("im_", "my_"))
    run = train_chats(chat_file, "run", f"init_from={base}", f"data.chat_template={template}", "trainer.max_steps=1")
    Path(template).unlink()
    theirs = AutoTokenizer.from_pretrained(run.path / "best_model")
    assert theirs.apply_chat_template(turns("a"), tokenize=False) == "<|my_start|>user\na<|my_end|>\n"
    assert theirs.eos_token == "<|my_end|>"
    assert lmtrain.load(run).evaluate()["loss"] == pytest.approx(run.metrics["val/loss"], rel=1e-3)


def test_score_has_a_row_for_an_empty_conversation(base):
    table = lmtrain.load(base).score(write_chats("a.jsonl", [[], turns("the cat", "purrs"), []]))
    assert (table["tokens"] > 0).tolist() == table["loss"].notna().tolist() == [False, True, False]
    assert lmtrain.load(base).score(write_chats("b.jsonl", [[]]))["tokens"].tolist() == [0]


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_adapters_resume_exactly_with_or_without_recomputing(chat_file, model_type):
    start = (
        f"init_from={pretrained(model_type=model_type, spare=0, template=None)}",
        "lora.rank=2",
        "schedule=constant",
    )
    whole = train_chats(chat_file, "whole", *start)
    train_chats(chat_file, "parts", *start, "trainer.max_steps=5")
    resumed = train_chats(chat_file, "parts", *start, "trainer.max_steps=10", "activation_checkpointing=true")
    assert fingerprint(resumed) == fingerprint(whole)
    assert whole.results["fine_tune"]["after"] < whole.results["fine_tune"]["before"]


@pytest.mark.parametrize("rank", ["null", 2])
def test_a_crash_after_a_best_checkpoint_of_weights_alone_changes_nothing(chat_file, base, rank):
    settings = f"init_from={base}", f"lora.rank={rank}", "trainer.max_steps=8", "eval_every=2", "checkpoint_every=4"
    whole = train_chats(chat_file, "whole", *settings)
    for step in (3, 7):  # before the first last.ckpt, and after it
        with broken_at(step, crash, LanguageModule), pytest.raises(RuntimeError, match="power cut"):
            train_chats(chat_file, "parts", *settings)
        best = read_checkpoint(Path("parts/checkpoints/best.ckpt"))
        assert (best["global_step"], "optimizer_states" in best) == (step - 1, False)
    assert_same(train_chats(chat_file, "parts", *settings), whole)

    last = Path("parts/checkpoints/last.ckpt")
    last.write_bytes(last.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"start a new run with init_from=.*best\.ckpt"):
        train_chats(chat_file, "parts", *settings, "trainer.max_steps=9")
    last.unlink()
    with pytest.raises(UserError, match="no checkpoint left to resume from"):
        train_chats(chat_file, "parts", *settings, "trainer.max_steps=9")


@pytest.mark.slow
def test_adapters_on_two_ranks_learn_what_one_does(chat_file, base):
    start = (f"init_from={base}", "lora.rank=2")
    one = train_chats(chat_file, "one", *start)
    two = train_chats(chat_file, "two", *start, "trainer.devices=2", "data.batch_size=2")
    assert two.metrics["val/loss"] == pytest.approx(one.metrics["val/loss"], rel=1e-4)
    assert command("lmtrain", "chat", "two", "hello", "--max-tokens", 2).returncode == 0


def test_adapters_refuse_a_base_that_has_changed_or_gone(chat_file):
    run = train_chats(chat_file, "run", f"init_from={pretrained()}", "lora.rank=2", "trainer.max_steps=1")
    pretrained(initializer_range=0.1)
    with pytest.raises(UserError, match=r"weights have changed since\. The run's best_model"):
        lmtrain.load(run)
    shutil.rmtree("theirs")
    with pytest.raises(UserError, match="which does not open"):
        lmtrain.load(run)
    assert lmtrain.load(run.path / "best_model").chat("hello", max_tokens=3, seed=0)
    with pytest.raises(UserError, match="Name one with init_from"):
        train_chats(chat_file, "other", "lora.rank=2")


def test_adapters_find_a_base_that_has_moved(chat_file):
    settings = "lora.rank=2", "trainer.max_steps=1"
    expected = fingerprint(train_chats(chat_file, "old/runs/a", f"init_from={pretrained('old/base')}", *settings))
    Path("old").rename("new")
    assert weights_fingerprint(lmtrain.load("new/runs/a/checkpoints/last.ckpt").network) == expected

    Path("new/base").rename("elsewhere")
    with pytest.raises(UserError, match="its new place in init_from"):
        lmtrain.load("new/runs/a")
    assert fingerprint(train_chats(chat_file, "new/runs/a", "init_from=elsewhere", *settings)) == expected


def test_a_chat_model_is_fine_tuned_on_text_with_its_special_tokens(run):
    texts = write_chats("a.jsonl", [{"text": f"<|turn|>{line}</s>a"} for line in sentences(50)])
    tuned = train_chats(
        texts, "run", f"init_from={run}", "data.mode=documents", "data.val_path=" + write("b.txt", "a</s>b")
    )
    assert "50 documents" in (tuned.path / "train.log").read_text()
    assert lmtrain.load(tuned).data["token_counts"][1:3] == [100, 50]


def test_the_command_answers_a_message_or_holds_a_conversation(run, verb, monkeypatch):
    assert verb("chat", run, "at 7 the owl", "--temperature", 0)[:2] == (0, "it hoots\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"at 7 the owl\r\n\nat 7 the cat\n")))
    second = lmtrain.load(run).chat(turns("at 7 the owl", "it hoots", "at 7 the cat"), temperature=0, max_tokens=9)
    assert verb("chat", run, "--temperature", 0, "--max-tokens", 9)[:2] == (0, f"it hoots\n{second}\n")


def test_generate_takes_prompts_stops_and_standard_input(language_model, verb, monkeypatch):
    greedy = ("--temperature", 0, "--stop", " a", "--stop", "\n")
    status, out, _ = verb("generate", language_model, "--prompts", write("p.txt", "the owl\r\nthe bee\n"), *greedy)
    assert (status, [json.loads(line)["completion"] for line in out.splitlines()]) == (0, [" hoots", " hums"])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"the dog\n")))
    assert verb("generate", language_model, "-", *greedy)[1] == "the dog barks\n"


def test_score_gives_each_line_its_own_loss(language_model, verb):
    lines = ["the owl hoots at 3", "", "the owl barks at 3", "=1+1", "the cat purrs and then " * 20]
    assert verb("score", language_model, write("a.txt", lines), "-o", "s.csv")[0] == 0
    table, model = pd.read_csv("s.csv"), lmtrain.load(language_model)
    assert table["loss"][0] < table["loss"][2] < table["loss"][3]
    assert (table["text"][3], table["tokens"][1], table["tokens"][4]) == (
        "'=1+1",
        0,
        len(model.tokenizer.encode(lines[4])) - 1,
    )
    assert model.score(lines[2:3])["perplexity"][0] == pytest.approx(np.exp(table["loss"][2]), rel=1e-4)
    assert "would overwrite" in verb("score", language_model, Path("a.txt"), "-o", "a.txt")[0]


@pytest.mark.parametrize(("model_type", "spare"), [("llama", 0), ("llama", 1), ("llama", 5), ("gpt2", 5)])
def test_chatmls_end_of_turn_starts_as_the_end_of_text_in_a_new_or_a_spare_row(chat_file, model_type, spare):
    base = pretrained(model_type=model_type, template=None, spare=spare)
    run = train_chats(chat_file, "run", f"init_from={base}", "lora.rank=2", "trainer.max_steps=1")
    folders = base, lmtrain.load(run).export("tuned")
    old, new = map(AutoModelForCausalLM.from_pretrained, folders)
    start, end = AutoTokenizer.from_pretrained("tuned").convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(network, layer)().weight for network in (old, new))
        expected = torch.cat([before[:start], before.mean(0)[None], before[1, None], before[end + 1 :]])
        torch.testing.assert_close(after, expected)


@pytest.mark.parametrize("path", ["[d/a.txt,d/c.jsonl]", "[t.jsonl,d/c.jsonl]", "[d/c.jsonl,t.jsonl]", "d"])
def test_chats_beside_text_are_refused_unless_the_mode_reads_all_as_text(path):
    Path("d").mkdir()
    write("d/a.txt", sentences(200))
    write_chats("d/c.jsonl", quiz(200))
    write_chats("t.jsonl", [{"text": text} for text in sentences(200)])
    with pytest.raises(UserError, match=r"in d/c.jsonl, and plain text in (d/a.txt|t.jsonl)\. .*data.mode=packed"):
        train_chats(path, "refused")
    run = train_chats(path, "run", "data.mode=packed", "data.context=32", "trainer.max_steps=1")
    assert lmtrain.load(run).data["mode"] == "packed"


def test_a_readme_beside_chats_is_passed_over_and_other_text_is_not(base):
    Path("d").mkdir()
    write("d/README.md", "# Animals")
    write_chats("d/c.jsonl", quiz(50))
    assert lmtrain.load(train_chats("d", "run", "trainer.max_steps=1")).data["mode"] == "chats"
    write("d/a.txt", "the owl")
    with pytest.raises(UserError, match=r"plain text in d/a\.txt"):
        lmtrain.load(base).score("d")

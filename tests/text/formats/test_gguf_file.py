"""Exports beside the real llama.cpp."""

import json
import random
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from chats import TEMPLATE, pretrained, quiz, train_chats, turns, write_chats
from texts import random_string, sentences, train_text, write

import lmtrain
from lmtrain import UserError

TEXTS = ["Don't  stop:\n\n 12345 cats'll   \t go\r\n", "नमस्ते दुनिया, สวัสดี 漢字🙂", "ACGT" * 100 + " " * 60 + "!?" * 40]
TEXTS += [random_string(random.Random(0), 400).replace("\0", "")]


def llama(tool, model, *arguments):
    done = subprocess.run(
        [f"llama-{tool}", "-m", model, *map(str, arguments)], capture_output=True, input=b"", timeout=120
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.decode(errors="replace")


def their_ids(model, text):
    return json.loads(
        llama("tokenize", model, "-f", write("p.txt", text), "--ids", "--no-escape", "--no-parse-special")
    )


def their_text(model, prompt, tokens, *options):
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--no-display-prompt", "--no-warmup")
    arguments = ("-p", prompt, "-n", tokens, "--temp", 0, *exact, *(options or ["-no-cnv"]))
    # On a busy machine it can exit before its logging thread has printed all. A whole output ends in a blank line.
    attempts = (llama("completion", model, *arguments) for _ in range(30))
    return next(text for text in attempts if text.endswith("\n\n")).rstrip("\n").removesuffix(" [end of text]")


@pytest.mark.usefixtures("llama_cpp")
class TestInLlamaCpp:
    @pytest.mark.parametrize(("more", "setting"), [([], "bpe"), (TEXTS[1:2] * 300, "bpe"), ([], "bytes")])
    def test_our_own_tokenizer_cuts_text_alike(self, more, setting):
        path = write("a.txt", TEXTS[:1] * 20 + more + TEXTS[2:3] + sentences(300))
        run = train_text(
            "transformer_lm", path, "run", "trainer.max_steps=1", "data.vocab_size=400", f"data.tokenizer={setting}"
        )
        model = lmtrain.load(run)
        model.export("a.gguf")
        assert their_ids("a.gguf", "".join(TEXTS)) == model.tokenizer.encode("".join(TEXTS))
        assert gguf.GGUFReader("a.gguf").fields["tokenizer.ggml.pre"].contents() == ("qwen35" if more else "gpt-2")

    @pytest.mark.parametrize("dtype", ["f32", "f16", "q8_0"])
    def test_a_model_from_scratch_writes_the_same_text(self, language_model, verb, dtype):
        assert verb("export", language_model, "a.gguf", "--dtype", dtype)[0] == 0
        tokens = 12 if dtype == "f32" else 2
        ours = lmtrain.load(language_model).generate("the owl", temperature=0, max_tokens=tokens)
        assert "the owl" + their_text("a.gguf", "the owl", tokens).rstrip("\n") == ours.rstrip("\n")

    @pytest.mark.parametrize("model_type", ["llama", "qwen2"])
    def test_a_pretrained_model_writes_the_same_text(self, model_type):
        rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        model = lmtrain.load(
            pretrained(model_type=model_type, **{"rope_parameters": rope} if model_type == "llama" else {})
        )
        model.export("a.gguf", dtype="f32")
        prompt = " ".join(sentences(4))
        assert prompt + their_text("a.gguf", prompt, 10) == model.generate(prompt, temperature=0, max_tokens=10)

    def test_a_chat_model_answers_through_the_template_in_the_file(self):
        learn = ("trainer.max_steps=100", "eval_every=100", "checkpoint_every=100", "model.width=32")
        model = lmtrain.load(train_chats(write_chats("a.jsonl", quiz(300)), "run", *learn))
        model.export("a.gguf", dtype="f32")
        theirs = their_text("a.gguf", "at 7 the owl", 20, "--jinja", "--single-turn")
        assert theirs.strip() == model.chat(turns("at 7 the owl"), temperature=0) == "it hoots"

    @pytest.mark.parametrize(("is_added", "is_written"), [(False, True), (True, False), (True, True)])
    def test_a_chat_starts_alike_whoever_adds_the_start_token(self, is_added, is_written):
        folder = pretrained(template=TEMPLATE if is_written else TEMPLATE.replace("{{ bos_token }}", ""))
        if not is_added:
            definition = json.loads((folder / "tokenizer.json").read_text()) | {"post_processor": None}
            (folder / "tokenizer.json").write_text(json.dumps(definition))
        model = lmtrain.load(folder)
        fields = gguf.GGUFReader(model.export("a.gguf", dtype="f32")).fields
        found = [fields[f"tokenizer.ggml.{name}"].contents() for name in ("bos_token_id", "add_bos_token")]
        assert found == [0, is_added and is_written]
        theirs = their_text("a.gguf", "the owl", 10, "--jinja", "--single-turn")
        assert theirs.strip() == model.chat("the owl", temperature=0, max_tokens=10).strip()

    def test_a_fine_tune_on_lines_starts_with_the_end_token_and_its_template_keeps_its_own(self, text_file, caplog):
        settings = f"init_from={pretrained()}", "data.mode=lines", "trainer.max_steps=1"
        model = lmtrain.load(train_chats(text_file, "run", *settings))
        template = gguf.GGUFReader(model.export("a.gguf", dtype="f32")).fields["tokenizer.chat_template"].contents()
        assert their_ids("a.gguf", "the owl") == [1, *model.tokenizer.encode("the owl")]
        assert template == '{% set bos_token = "<s>" %}\n' + TEMPLATE
        assert "a chat gets an extra start token" in caplog.text
        assert their_text("a.gguf", "the owl", 10, "--jinja", "--single-turn")

    @pytest.mark.slow
    def test_smollm2_cuts_text_and_answers_alike(self, smollm2):
        model = lmtrain.load(smollm2)
        model.export("a.gguf", dtype="f32")
        assert their_ids("a.gguf", "".join(TEXTS[:3])) == model.tokenizer.encode("".join(TEXTS[:3]))
        theirs = their_text("a.gguf", "Name three colours.", 20, "--jinja", "--single-turn")
        assert theirs.strip() == model.chat("Name three colours.", temperature=0, max_tokens=20).strip()


@pytest.mark.parametrize(("dtype", "error"), [("f32", 0), ("f16", 1e-3), ("q8_0", 1e-2)])
def test_the_file_holds_the_weights_in_the_type_that_was_asked_for(language_model, dtype, error):
    model = lmtrain.load(language_model)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model.export("a.gguf", dtype=dtype)).tensors}
    found = tensors["token_embd.weight"]
    assert found.tensor_type.name == dtype.upper()
    np.testing.assert_allclose(
        gguf.dequantize(found.data, found.tensor_type), model.network.embed.weight.detach(), atol=error
    )


def test_what_llama_cpp_would_run_wrongly_is_refused(language_model, recursive_model, trained, verb):
    first_release = Path(__file__).parents[2] / "stored/format1/transformer_lm"
    assert "a rule that llama.cpp does not know" in verb("export", first_release, "a.gguf")[0]
    assert "for the Transformer alone" in verb("export", recursive_model, "a.gguf")[0]
    assert "has no GGUF form" in verb("export", trained, "a.gguf")[0]
    assert "dtype=q4 is not allowed" in verb("export", language_model, "a.gguf", "--dtype", "q4")[0]
    assert not [*Path().iterdir()]
    with pytest.raises(UserError, match="exists"):
        lmtrain.load(language_model).export(write("a.gguf", "mine"))

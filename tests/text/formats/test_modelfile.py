"""Modelfiles, in the real Ollama."""

from importlib.metadata import distribution
from pathlib import Path

import pytest
from chats import TEMPLATE, calling, pretrained, turns
from servers import ollama_server
from texts import write

import lmtrain
from lmtrain import UserError
from lmtrain.text.chat.choice import for_chats
from lmtrain.text.chat.conversations import Conversation
from lmtrain.text.chat.probes import CALLS, PLAIN, TOOLS
from lmtrain.text.trained_causal import TrainedLanguageModel

WHO = {"who": {"type": "string", "description": 'a: "b,\\" é', "enum": ["owl", "cat"]}}
WHO |= {"food": {"type": "string"}, "at": {"type": "integer"}}
FEED = {
    "name": "feed",
    "description": "Feeds.",
    "parameters": {"type": "object", "properties": WHO, "required": ["who", "food"]},
}
TWO_TOOLS = [{"type": "function", "function": FEED | {"name": name}} for name in ("feed", "pet")]
SYSTEM, RESULT = {"role": "system", "content": "Hoot {{ twice }}."}, {"role": "tool", "content": "ok"}
TWO_CALLS = calling("feed", n=2, who="owl") | {"content": "At once."}
TWO_CALLS["tool_calls"] *= 2
PLAIN_CHATS = [Conversation(turns("the owl")), Conversation([SYSTEM, *turns("a", "b", "c")])]
TOOL_CHATS = [
    Conversation([*turns("a"), calling("feed", who='x, "y": z'), RESULT], TWO_TOOLS),
    Conversation([SYSTEM, *turns("a"), TWO_CALLS, RESULT, RESULT, *turns("", "b", "c")[1:]], TWO_TOOLS[:1]),
]


def trl_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")


def model_with(template, *features):
    """Return a model with this template, or with ours before it if it lacks one of the features."""
    model = lmtrain.load(pretrained(max_position_embeddings=2048, spare=20))
    own, _ = for_chats(model.tokenizer, [PLAIN], template)
    return TrainedLanguageModel(model.network, for_chats(own, features, None)[0], model.data)


@pytest.mark.usefixtures("ollama")
def test_ollama_gives_the_model_the_prompt_that_we_do():
    models = {"start": model_with(TEMPLATE)}
    models |= {name: model_with(trl_template(name), TOOLS, CALLS) for name in ("smollm2", "qwen2_5", "qwen3")}
    files = {
        name: model.export(f"my {name}.gguf", dtype="f32").with_suffix(".Modelfile") for name, model in models.items()
    }
    with ollama_server("home", **files) as post:
        for name, model in models.items():
            for chat in PLAIN_CHATS if name == "start" else PLAIN_CHATS + TOOL_CHATS:
                request = {
                    "model": name,
                    "stream": False,
                    "options": {"temperature": 0, "num_predict": 4, "num_thread": 1},
                }
                request |= chat._asdict()
                shown = post("api/chat", request | {"_debug_render_only": True})["_debug_info"]["rendered_template"]
                assert shown == model.tokenizer.template.prompt(chat, "it").removeprefix("<s>")
            assert post("api/chat", request)["prompt_eval_count"] == len(model.tokenizer.encode_prompt(chat, "it"))


def test_a_modelfile_has_the_default_system_message_and_the_stops():
    model = model_with(trl_template("smollm2"))
    model.export("a.gguf")
    lines = Path("a.Modelfile").read_text().splitlines()
    assert lines[0] == 'FROM "./a.gguf"'
    assert 'SYSTEM """You are a helpful AI assistant named SmolLM, trained by Hugging Face"""' in lines
    assert 'PARAMETER stop "<|im_end|>"' in lines
    write("b.Modelfile", "mine")
    with pytest.raises(UserError, match=r"b\.Modelfile exists"):
        model.export("b.gguf")


def test_a_template_that_cannot_be_translated_gets_no_modelfile(caplog):
    write("a.Modelfile", "of an earlier model")
    model_with(trl_template("mistral_7b_v0_3")).export("a.gguf", overwrite=True)
    assert "no Modelfile" in caplog.text
    assert not Path("a.Modelfile").exists()

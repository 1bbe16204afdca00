"""Teaching SmolLM2 to call tools, and whether it then does in lmtrain, llama.cpp and Ollama.

python benchmarks tool_calls OUT [SETTING ...] [--only lmtrain llama.cpp Ollama]. It needs llama-server and ollama on
the path. The chats are made up. Each offers two tools, and a test request has a wording and values that training never
saw.
"""

import argparse
import json
import operator
import random
import re
import sys
from contextlib import suppress
from pathlib import Path

from processes import report, train

import lmtrain

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
from servers import llama_server, ollama_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_RUN = ("lora.rank=8", "data.batch_size=2", "trainer.max_steps=70", "data.val_ratio=0.02", "eval_every=70")
TOKENS = 60
# The last wording of each tool is for the test, and so is the last third of each list of values.
TOOLS = {
    "get_weather": (
        "Get the weather",
        "Is it raining in {city}?",
        "{city} weather, please.",
        "How warm is {city} now?",
    ),
    "set_timer": (
        "Set a timer",
        "Wake me in {minutes} minutes.",
        "Time {minutes} minutes.",
        "Count down {minutes} minutes.",
    ),
    "count_stock": ("Count the stock", "Do we have a {item}?", "Check the stock of {item}.", "Is any {item} left?"),
    "call_person": ("Phone someone", "Ring {person}.", "I need to talk to {person}.", "Get {person} on the phone."),
    "send_parcel": (
        "Send a parcel",
        "Ship a {item} to {city}.",
        "{city} needs a {item}.",
        "Please post my {item} to {city}.",
    ),
}
VALUES = {
    "city": [
        *("Paris", "Lima", "Oslo", "Cairo", "New York", "Kyoto", "Perth", "Accra"),
        *("Vienna", "San Diego", "Hanoi", "Quito"),
    ],
    "item": [
        *("ladder", "red kettle", "lamp", "tent", "blue chair", "drill", "clock", "rug"),
        *("basket", "green vase", "saw", "mirror"),
    ],
    "person": ["Ana", "Tom", "Mei", "Omar", "Dr Patel", "Lucy", "Ivan", "Kofi", "Sara", "Mr Jones", "Diego", "Yuki"],
    "minutes": [5, 10, 12, 20, 30, 45, 3, 90, 7, 15, 25, 60],
}


def parameters(name: str) -> dict[str, type]:
    return {key: type(VALUES[key][0]) for key in re.findall(r"{(\w+)}", TOOLS[name][1])}


def schema(name: str) -> dict:
    properties = {key: {"type": "string" if kind is str else "integer"} for key, kind in parameters(name).items()}
    described = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": TOOLS[name][0], "parameters": described}}


def request(rng: random.Random, is_test: bool) -> tuple[dict, dict]:
    """Return a request with its tools, and the right call."""
    offered = rng.sample(list(TOOLS), 2)
    name = rng.choice(offered)
    arguments = {key: rng.choice(VALUES[key][8:] if is_test else VALUES[key][:8]) for key in parameters(name)}
    wording = TOOLS[name][-1] if is_test else rng.choice(TOOLS[name][1:-1])
    messages = [{"role": "user", "content": wording.format(**arguments)}]
    return {"messages": messages, "tools": [*map(schema, offered)]}, {"name": name, "arguments": arguments}


def training_chat(rng: random.Random) -> dict:
    """It is written as OpenAI's files are, with no content and with the arguments in a string."""
    chat, call = request(rng, is_test=False)
    function = call | {"arguments": json.dumps(call["arguments"])}
    calls = [{"id": "1", "type": "function", "function": function}]
    chat["messages"].append({"role": "assistant", "content": None, "tool_calls": calls})
    if rng.random() < 0.2:
        chat["messages"].append({"role": "tool", "tool_call_id": "1", "content": "ok"})
        chat["messages"].append({"role": "assistant", "content": "That is done."})
    return chat


def call_in(text: str) -> dict | None:
    with suppress(TypeError, ValueError):
        return json.loads(re.fullmatch(r"\s*<tool_call>(.*)</tool_call>\s*", text, re.DOTALL)[1])
    return None


def parsed_call(message: dict) -> dict | None:
    """Return the one call that a server has found in the answer."""
    with suppress(KeyError, ValueError):
        (call,) = message["tool_calls"]
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return {"name": name, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
    return None


def is_valid(call: dict | None, chat: dict) -> bool:
    """Whether it names a tool that was offered, with just that tool's arguments, each of the right type."""
    with suppress(TypeError, KeyError, AttributeError):
        is_offered = any(call["name"] == tool["function"]["name"] for tool in chat["tools"])
        return is_offered and {key: type(value) for key, value in call["arguments"].items()} == parameters(call["name"])
    return False


def in_lmtrain(out: Path, chats: list[dict]) -> list[dict | None]:
    model = lmtrain.load(out / "run/best_model")
    return [call_in(model.chat(**chat, temperature=0, max_tokens=TOKENS)) for chat in chats]


def in_llama_cpp(out: Path, chats: list[dict]) -> list[dict | None]:
    with llama_server(out / "tools.gguf") as post:
        replies = [post("v1/chat/completions", chat | {"temperature": 0, "max_tokens": TOKENS}) for chat in chats]
    return [parsed_call(reply["choices"][0]["message"]) for reply in replies]


def in_ollama(out: Path, chats: list[dict]) -> list[dict | None]:
    options = {"model": "tools", "stream": False, "options": {"temperature": 0, "num_predict": TOKENS, "num_thread": 1}}
    with ollama_server(out / "ollama", tools=out / "tools.Modelfile") as post:
        return [parsed_call(post("api/chat", chat | options)["message"]) for chat in chats]


def main() -> None:
    runtimes = {"lmtrain": in_lmtrain, "llama.cpp": in_llama_cpp, "Ollama": in_ollama}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the run")
    parser.add_argument("settings", nargs="*", default=SMALL_RUN, help="by default, half a pass of LoRA")
    parser.add_argument("--only", nargs="+", choices=runtimes, default=runtimes)
    arguments = parser.parse_args()
    out, rng = arguments.out, random.Random(0)
    out.mkdir(parents=True, exist_ok=True)
    (out / "chats.jsonl").write_text("".join(json.dumps(training_chat(rng)) + "\n" for _ in range(300)))
    start = ("experiment=transformer_lm", f"init_from={MODEL}", f"data.path={out / 'chats.jsonl'}")
    report("training: seconds", train(out / "run", *start, *arguments.settings)["seconds"])
    lmtrain.load(out / "run/best_model").export(out / "tools.gguf", overwrite=True)

    chats, right_calls = zip(*(request(rng, is_test=True) for _ in range(40)), strict=True)
    for name in arguments.only:
        calls = runtimes[name](out, list(chats))
        report(f"{name}: valid calls of {len(chats)}", sum(map(is_valid, calls, chats)))
        report(f"{name}: the right tool with the right values", sum(map(operator.eq, calls, right_calls)))


if __name__ == "__main__":
    main()

"""Fine-tuning a chat model, beside transformers, TRL and llama.cpp.

python benchmarks chats DATA OUT [--only answers memory speed style banking], where DATA holds banking77/. It needs
the `bench` extra, and llama-server on the path.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from processes import report, train

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
from servers import llama_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START = ("experiment=transformer_lm", f"init_from={MODEL}")
TOPICS = ("the moon", "bread", "chess", "a volcano", "Python 3.12")
ASKING = ("What is {}?", "Write a line of verse about {}.", "Tell me 2 facts about {}.", "Explain {} to a child.")
QUESTIONS = [[{"role": "user", "content": form.format(topic)}] for form in ASKING for topic in TOPICS]
STEP_ENDS: list[float] = []


def queries(data: Path, split: str, count: int) -> pd.DataFrame:
    return pd.read_csv(data / f"banking77/{split}.csv").sample(count, random_state=0)


def asked(text: str) -> list[dict]:
    return [{"role": "system", "content": "Classify."}, {"role": "user", "content": text}]


def write_chats(path: Path, prompts, answers) -> str:
    pairs = zip(prompts, answers, strict=True)
    rows = ({"prompt": prompt, "completion": [{"role": "assistant", "content": answer}]} for prompt, answer in pairs)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.path={path}"


def in_lmtrain(model, chats: list, tokens: int) -> list[str]:
    import lmtrain

    return lmtrain.load(model).chat(chats, temperature=0, max_tokens=tokens)


def in_transformers(model, chats: list, tokens: int) -> list[str]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    vocabulary = AutoTokenizer.from_pretrained(model, padding_side="left")
    inputs = vocabulary.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    made = network.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return vocabulary.batch_decode(made[:, inputs["input_ids"].size(1) :], skip_special_tokens=True)


def in_llama_cpp(model, chats: list, tokens: int, file: Path) -> list[str]:
    import lmtrain

    lmtrain.load(model).export(file, overwrite=True, dtype="f32")
    with llama_server(file, "-ctk", "f32", "-ctv", "f32", "-fa", "off") as post:
        options = {"temperature": 0, "max_tokens": tokens}
        replies = [post("v1/chat/completions", {"messages": chat} | options) for chat in chats]
    return [reply["choices"][0]["message"]["content"] for reply in replies]


def answers(data: Path, out: Path) -> None:
    ours, theirs = (runtime(MODEL, QUESTIONS, 48) for runtime in (in_lmtrain, in_transformers))
    report("the untouched model: answers of 20 that differ from transformers'", np.not_equal(ours, theirs).sum())


def memory(data: Path, out: Path) -> None:
    texts = queries(data, "train", 400)["text"].to_numpy().reshape(20, 20)
    chats = write_chats(out / "long.jsonl", [asked(row[0]) for row in texts], map(" ".join, texts))
    settings = (*START, chats, "data.context=128", "data.batch_size=4", "trainer.max_steps=4", "eval_every=2")
    report("LoRA: peak memory, GB", train(out / "lora", *settings, "lora.rank=8")["gigabytes"])
    report("LoRA: checkpoints, MB", sum(file.stat().st_size for file in out.glob("lora/checkpoints/*")) / 1e6)
    report("all weights: peak memory, GB", train(out / "full", *settings)["gigabytes"])


def speed(data: Path, out: Path) -> None:
    """Both take one pass over the same chats, in batches of 8, with the loss on the answers."""
    import datasets
    import lightning
    import peft
    import transformers
    import trl

    import lmtrain
    from lmtrain.core.hardware import best_precision

    class Ours(lightning.Callback):
        def on_train_batch_end(self, *_):
            STEP_ENDS.append(time.perf_counter())

    class Theirs(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            STEP_ENDS.append(time.perf_counter())

    globals()["Ours"] = Ours  # where `_target_` finds it
    table, steps = queries(data, "train", 104), 12
    write_chats(out / "val.jsonl", map(asked, table["text"][96:]), table["category"][96:])
    chats = write_chats(out / "speed.jsonl", map(asked, table["text"][:96]), table["category"][:96])
    dataset = datasets.Dataset.from_json(str(out / "speed.jsonl"))
    for precision in dict.fromkeys(["32-true", best_precision("cpu")]):
        settings = (f"data.val_path={out}/val.jsonl", f"trainer.precision={precision}", f"trainer.max_steps={steps}")
        timer = "callbacks.timer._target_=__main__.Ours"
        lmtrain.train("transformer_lm", START[1], chats, "lora.rank=8", timer, *settings, f"run_dir={out / precision}")
        options = {"use_cpu": True, "bf16": precision != "32-true", "gradient_checkpointing": False}
        options |= {"save_strategy": "no", "report_to": "none", "model_init_kwargs": {"dtype": "float32"}}
        config = trl.SFTConfig(str(out / "trl"), per_device_train_batch_size=8, max_steps=steps, **options)
        adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        trl.SFTTrainer(MODEL, config, train_dataset=dataset, peft_config=adapters, callbacks=[Theirs()]).train()
        ours, theirs = np.diff(np.reshape(STEP_ENDS[-2 * steps :], (2, steps))).mean(1)
        print(f"  a step takes {ours:.2f} s, and {theirs:.2f} s in TRL")
        report(f"LoRA in {precision}: tokens a second over TRL's", theirs / ours)


def style(data: Path, out: Path) -> None:
    table = queries(data, "train", 300)
    replies = "Ahoy, matey! That be a matter of " + table["category"].str.replace("_", " ") + ". Arr!"
    prompts = [asked(text)[1:] for text in table["text"]]
    results = train(out / "style", *START, write_chats(out / "style.jsonl", prompts, replies))
    report("300 chats with the default settings: seconds", results["seconds"])
    said = in_lmtrain(out / "style", QUESTIONS, 32)
    print(*said[::5], sep="\n")
    report("answers in the style, of 20 on other topics", sum(one.startswith("Ahoy") for one in said))


def banking(data: Path, out: Path) -> None:
    table, test = queries(data, "train", 1500), queries(data, "test", 100)
    chats = write_chats(out / "banking.jsonl", map(asked, table["text"]), table["category"])
    results = train(out / "banking", *START, chats, "lora.rank=8", "epochs=1", "data.val_ratio=0.02", "eval_every=100")
    print(f"One pass of LoRA over 1,500 queries took {results['seconds']:.0f} s")
    for name, model in (("before", MODEL), ("after", out / "banking/best_model")):
        task = model, [*map(asked, test["text"])], 16
        said = {"lmtrain": in_lmtrain(*task), "transformers": in_transformers(*task)}
        said = pd.DataFrame(said | {"llama.cpp": in_llama_cpp(*task, out / "model.gguf")})
        print(f"  exact match {name}: {said.eq(test['category'].to_numpy(), axis=0).mean().to_dict()}")
        report(f"{name}: answers of 100 that differ between the runtimes", (said.nunique(axis=1) > 1).sum())


def main() -> None:
    # Memory comes first and this file imports late, because a child's peak starts from its parent's.
    parts = {part.__name__: part for part in (memory, style, answers, speed, banking)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    for name in arguments.only:
        parts[name](arguments.data, arguments.out)


if __name__ == "__main__":
    main()

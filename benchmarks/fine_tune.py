"""A pretrained Llama-shaped model: its logits beside transformers', and a short fine-tune.

python benchmarks/fine_tune.py FILE OUT [--model NAME] [overrides]
"""

import argparse
from pathlib import Path

import torch
from processes import report, train
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmtrain


@torch.no_grad()
def compare(name: str, text: str) -> None:
    ours, theirs = lmtrain.load(name), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert ours.tokenizer.encode(text) == tokens[0].tolist()
    gap = (ours.network(tokens) - theirs(tokens).logits).abs().max().item()
    report(f"largest difference in the logits of {tokens.numel()} tokens", gap, 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("out", type=Path, help="a new folder for the run")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments, overrides = parser.parse_known_args()
    compare(arguments.model, arguments.file.read_text()[:1000])
    settings = f"init_from={arguments.model}", f"data.path={arguments.file}", "trainer.max_steps=20"
    results = train(arguments.out, "experiment=transformer_lm", *settings, *overrides)
    print((arguments.out / "history.csv").read_text(), results["metrics"])


if __name__ == "__main__":
    main()

"""Training time to BLEU 30 on validation, beside JoeyNMT's RNN recipe. Validations are greedy, and not timed.

python benchmarks/translation_peer.py MULTI30K PYTHON OUT [--limit SECONDS]

PYTHON is an interpreter that has joeynmt 2.3.0 and sentencepiece 0.2.0.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

from processes import report, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

BLEU, SUBWORDS = 30, 4000


def ours(corpus: Path, out: Path) -> tuple[float, int, float]:
    """The default run, validated more often and on the whole split."""
    often = "eval_every=25", "trainer.log_every_n_steps=25", "data.val_limit=100000", "early_stopping.target=1.9"
    results = train(out / "ours", "experiment=seq2seq", f"data.path={corpus}", "data.source_lang=de", *often)
    board = EventAccumulator(str(out / "ours/tensorboard")).Reload()
    reached = next(score for score in board.Scalars("val/bleu") if score.value >= BLEU)
    pairs = len((corpus / "train.de").read_bytes().splitlines())
    pairs_a_step, seconds, before = results["passes"] * pairs / results["step"], 0.0, 0
    for speed in board.Scalars("throughput/pairs_per_second"):  # which leaves validations out
        if speed.step <= reached.step:
            seconds, before = seconds + (speed.step - before) * pairs_a_step / speed.value, speed.step
    return seconds, reached.step, reached.value


def recipe(corpus: Path, out: Path) -> dict:
    """JoeyNMT's `rnn_small` with the sizes, batch and rate of its `iwslt_deen_bahdanau`, on 4,000 subwords."""

    def side(language: str) -> dict:
        tokenizer = {"model_file": str(out / f"{language}.model")}
        return {
            "lang": language,
            "level": "bpe",
            "max_length": 128,
            "tokenizer_type": "sentencepiece",
            "tokenizer_cfg": tokenizer,
        }

    rnn = {"type": "recurrent", "rnn_type": "gru", "embeddings": {"embedding_dim": 256}, "hidden_size": 256}
    decoder = {"dropout": 0.2, "hidden_dropout": 0.2, "input_feeding": True, "init_hidden": "last"}
    return {
        "name": "peer",
        "joeynmt_version": "2.3.0",
        "model_dir": str(out / "joeynmt"),
        "use_cuda": False,
        "data": {
            "train": str(corpus / "train"),
            "dev": str(corpus / "val"),
            "dataset_type": "plain",
            "src": side("de"),
            "trg": side("en"),
        },
        "testing": {"batch_size": 256, "max_output_length": 60, "eval_metrics": ["bleu"]},
        "training": {
            "optimizer": "adamw",
            "learning_rate": 1e-3,  # at these sizes the 5e-3 of `rnn_small` diverges
            "clip_grad_val": 1.0,
            "scheduling": "exponential",  # constant, as the recipe is until its validation stalls
            "decrease_factor": 1.0,
            "batch_size": 64,
            "epochs": 100,
            "validation_freq": 200,
            "logging_freq": 200,
            "early_stopping_metric": "ppl",
            "print_valid_sents": [],
        },
        "model": {
            "embed_initializer": "normal",
            "embed_init_weight": 0.1,
            "encoder": rnn | {"bidirectional": True, "dropout": 0.2, "num_layers": 1},
            "decoder": rnn | decoder | {"num_layers": 1, "attention": "bahdanau"},
        },
    }


def theirs(corpus: Path, python: str, out: Path, limit: float) -> tuple[float, int, float]:
    for language in ("de", "en"):
        options = {"input": str(corpus / f"train.{language}"), "model_prefix": str(out / language)}
        options |= {"vocab_size": SUBWORDS, "model_type": "bpe", "character_coverage": 1.0, "minloglevel": 2}
        script = f"import sentencepiece; sentencepiece.SentencePieceTrainer.train(**{options!r})"
        subprocess.run([python, "-c", script], check=True)
    (out / "joeynmt.yaml").write_text(json.dumps(recipe(corpus, out)))

    command = [python, "-m", "joeynmt", "train", out / "joeynmt.yaml"]
    seconds, step, began, line = 0.0, 0, 0.0, ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            if re.search("EPOCH 1$|Evaluation result|Checkpoint saved", line):  # the start, or a validation's end
                began = time.perf_counter()
            if found := re.search(r"Step: +(\d+)", line):  # printed just before a validation
                seconds, step = seconds + time.perf_counter() - began, int(found[1])
            elif found := re.search(r"Evaluation result.*bleu: +([\d.]+)", line):
                print(f"  JoeyNMT, step {step}, {seconds:.0f} s: BLEU {found[1]}", flush=True)
                if float(found[1]) >= BLEU or seconds > limit:
                    process.kill()
                    return seconds, step, float(found[1])
    sys.exit(f"JoeyNMT ended below BLEU {BLEU}: {line}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("python")
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--limit", type=float, default=3600, help="stop JoeyNMT after so many seconds of training")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)

    results = {"JoeyNMT": theirs(arguments.corpus, arguments.python, arguments.out, arguments.limit)}
    results["lmtrain"] = ours(arguments.corpus, arguments.out)
    for name, (seconds, step, bleu) in results.items():
        print(f"{name}: BLEU {bleu:.1f} at step {step}, after {seconds:.0f} s")
    name = "times sooner" if results["JoeyNMT"][2] >= BLEU else "times sooner, at the least"
    report(name, results["JoeyNMT"][0] / results["lmtrain"][0], 5, at_least=True)


if __name__ == "__main__":
    main()

"""The translator's default run and its long preset against their targets, each as a whole process.

python benchmarks/translation.py MULTI30K OUT [--only EXPERIMENT]
"""

import argparse
import subprocess
import sys
from pathlib import Path

import sacrebleu
from processes import report, train

TARGETS = {"seq2seq": (38, 300, 420), "seq2seq_long": (40, 1800, 1920)}  # BLEU; seconds of training, and in all


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with train, val and test in .de and .en")
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--only", choices=TARGETS)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)

    for experiment in [arguments.only] if arguments.only else TARGETS:
        (bleu, training, whole), run = TARGETS[experiment], arguments.out / experiment
        results = train(run, f"experiment={experiment}", f"data.path={arguments.corpus}", "data.source_lang=de")
        report(f"{experiment}: training, seconds", results["train_seconds"], training)
        report(f"{experiment}: whole process, seconds", results["seconds"], whole)
        report(f"{experiment}: test/bleu", results["metrics"]["test/bleu"], bleu, at_least=True)
        figures = {name: results[name] for name in ("step", "best_step", "passes", "gigabytes")} | results["metrics"]
        print("  " + ", ".join(f"{name} {value:.6g}" for name, value in figures.items()))

        line = [sys.executable, "-m", "lmtrain", "translate", run, arguments.corpus / "test.de"]
        outputs = subprocess.run(line, check=True, capture_output=True, encoding="utf-8").stdout.splitlines()
        references = (arguments.corpus / "test.en").read_text("utf-8").splitlines()
        print(f"  the output of translate: {sacrebleu.corpus_bleu(outputs, [references])}", flush=True)


if __name__ == "__main__":
    main()

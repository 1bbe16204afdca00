"""The default classifier on Banking77, from nothing and from MiniLM, beside TF-IDF and transformers' pipeline.

python benchmarks classifier BANKING77 OUT
"""

import argparse
from pathlib import Path

import pandas as pd
from processes import report, train
from transformers import pipeline

import lmtrain

STARTS = {"nothing": "null", "MiniLM": "sentence-transformers/all-MiniLM-L6-v2"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with train.csv and test.csv")
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)

    for name, start in STARTS.items():
        run = arguments.out / name
        results = train(run, "experiment=text_classifier", f"data.path={arguments.corpus}", f"init_from={start}")
        report(f"from {name}: whole process, seconds", results["seconds"])
        report(f"from {name}: test/accuracy", results["metrics"]["test/accuracy"])
        figures = {"gigabytes": results["gigabytes"]} | results["metrics"]
        print("  " + ", ".join(f"{name} {value:.4g}" for name, value in figures.items()))

    ours = lmtrain.load(run).classify(arguments.corpus / "test.csv")
    theirs = pd.DataFrame(pipeline("text-classification", str(run / "best_model"))([*ours["text"]], batch_size=16))
    report("labels that differ in transformers' pipeline", (ours["label"] != theirs["label"]).sum())
    report("the largest difference in probability", (ours["probability"] - theirs["score"]).abs().max())


if __name__ == "__main__":
    main()

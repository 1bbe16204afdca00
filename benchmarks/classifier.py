"""The default classifier on each corpus, beside TF-IDF. From an encoder, also beside transformers' pipeline.

python benchmarks classifier CORPUS... OUT [--init-from sentence-transformers/all-MiniLM-L6-v2]
"""

import argparse
from pathlib import Path

import pandas as pd
from processes import report, train

import lmtrain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, nargs="+", help="files or folders of labelled texts")
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--init-from", help="a pretrained encoder")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)

    for corpus in arguments.corpora:
        run = arguments.out / corpus.stem
        start = f"init_from={arguments.init_from or 'null'}"
        results = train(run, "experiment=text_classifier", f"data.path={corpus}", start)
        score = results["headline"].removeprefix("val/")
        for name in (score, f"baseline_{score}", "margin", "macro_f1", "baseline_macro_f1", "calibration_error"):
            report(f"{corpus.stem}: test/{name}", results["metrics"][f"test/{name}"])
        report(f"{corpus.stem}: whole process, seconds", results["seconds"])
        report(f"{corpus.stem}: whole process, gigabytes", results["gigabytes"])
        if arguments.init_from and score == "accuracy":
            compare_with_pipeline(run, corpus)


def compare_with_pipeline(run: Path, corpus: Path) -> None:
    from transformers import pipeline

    ours = lmtrain.load(run).classify(corpus)
    label = pipeline("text-classification", str(run / "best_model"))
    theirs = pd.DataFrame(label([*ours["text"]], batch_size=16, truncation=True))
    report("labels that differ in transformers' pipeline", (ours["label"] != theirs["label"]).sum())
    report("the largest difference in probability", (ours["probability"] - theirs["score"]).abs().max())


if __name__ == "__main__":
    main()

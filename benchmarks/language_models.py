"""The Transformer and Mixture-of-Recursions at equal training time, on test splits of two corpora, beside PPMd.

python benchmarks language_models DATA OUT, where DATA holds tinyshakespeare.txt and multi30k/.
"""

import argparse
from pathlib import Path

import pandas as pd
from processes import train

SPLITS = {"train": "path", "val": "val_path", "test": "test_path"}  # and the setting that names each


def split_plays(path: Path, out: Path) -> dict[str, Path]:
    """The defaults were chosen on the last tenth, so the test split is the tenth before it."""
    text = path.read_text("utf-8")
    first, second = (text.index("\n\n", int(share * len(text))) + 2 for share in (0.8, 0.9))
    files = {split: out / f"plays_{split}.txt" for split in SPLITS}
    for split, part in (("train", text[:first]), ("test", text[first:second]), ("val", text[second:])):
        files[split].write_text(part, "utf-8")
    return files


def at_equal_time(corpus: str, files: dict[str, Path], out: Path, seeds: int) -> None:
    """Both have the fixed sizes of conf/. The times of a first run of each set the steps of Mixture-of-Recursions."""

    def run(experiment: str, seed: int, *budget: str) -> dict:
        data = (f"data.{SPLITS[split]}={file}" for split, file in files.items())
        folder = out / f"{corpus}_{experiment}_{seed}{'_equal' * len(budget)}"
        fixed = ["auto_size=false", *(["model.depth_spread=0", "model.gate_scale=1"] if experiment == "mor_lm" else [])]
        results = train(folder, f"experiment={experiment}", f"seed={seed}", *fixed, *data, *budget)
        return results | results["metrics"] | {"experiment": experiment}

    runs, probe = [run("transformer_lm", 0)], run("mor_lm", 0)
    budget = f"trainer.max_steps={round(probe['step'] * runs[0]['train_seconds'] / probe['train_seconds'])}"
    for seed in range(seeds):
        runs += [run("mor_lm", seed, budget), *([run("transformer_lm", seed)] if seed else [])]
    columns = ["experiment", "step", "train_seconds", "parameters", "val/bits_per_byte", "test/bits_per_byte"]
    columns.append("test/ppmd_bits_per_byte")
    print(pd.DataFrame(runs)[columns].sort_values("experiment", kind="stable").to_string(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the runs; finished ones are kept")
    arguments = parser.parse_args()
    data, out = arguments.data, arguments.out
    out.mkdir(parents=True, exist_ok=True)

    at_equal_time("plays", split_plays(data / "tinyshakespeare.txt", out), out, seeds=3)
    at_equal_time("captions", {split: data / f"multi30k/{split}.en" for split in SPLITS}, out, seeds=1)


if __name__ == "__main__":
    main()

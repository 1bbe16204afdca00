"""Preparing a large parallel corpus: time and memory of a one-step run, at three sizes.

python benchmarks many_pairs MULTI30K OUT [--pairs N]
"""

import argparse
import random
from pathlib import Path

from processes import report, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--pairs", type=int, default=1_000_000)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)

    for count in (arguments.pairs // 4, arguments.pairs // 2, arguments.pairs):
        for language in ("de", "en"):  # two captions make a pair, so nearly all differ, and are as long as news
            lines, rng = (arguments.corpus / f"train.{language}").read_text("utf-8").splitlines(), random.Random(0)
            with (arguments.out / f"{count}.{language}").open("w", encoding="utf-8") as file:
                file.writelines(" ".join(rng.choices(lines, k=2)) + "\n" for _ in range(count))
        data = f"data.path={arguments.out / str(count)}", "data.held_out_pairs=10"  # so that scoring takes no time
        results = train(arguments.out / f"run {count}", "experiment=seq2seq", "trainer.max_steps=1", *data)
        report(f"{count:,} pairs in {results['seconds']:.0f} s: peak memory, GB", results["gigabytes"])


if __name__ == "__main__":
    main()

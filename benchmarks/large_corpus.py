"""Preparing a large text: time and memory of a one-step run, at two sizes, and again from the cache.

python benchmarks large_corpus tinyshakespeare.txt OUT [--megabytes N]
"""

import argparse
from pathlib import Path

import numpy as np
from processes import report, train


def write_corpus(path: Path, words: np.ndarray, megabytes: int) -> None:
    """The sample's words in random order. One in twenty is two of them joined, so new words keep coming."""
    rng = np.random.default_rng(0)
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 1e6:
            gaps = rng.choice(np.array([" ", "\n", ""], object), 100_000, p=[0.85, 0.1, 0.05])
            file.write("".join(rng.choice(words, len(gaps)) + gaps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path, help="a new folder, with room for three times the text")
    parser.add_argument("--megabytes", type=int, default=1000)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    words = np.array(arguments.text.read_text("utf-8").split(), object)

    for megabytes in (arguments.megabytes // 4, arguments.megabytes):
        write_corpus(path := arguments.out / f"{megabytes}.txt", words, megabytes)
        # A small validation file, so that the time is that of preparing and not of scoring.
        (held_out := arguments.out / "val.txt").write_text(" ".join(words[:1000]), "utf-8")
        data = f"data.path={path}", f"data.val_path={held_out}", f"data.cache_dir={arguments.out / 'cache'}"
        first, second = (
            train(arguments.out / f"{megabytes} {name}", "experiment=transformer_lm", "trainer.max_steps=1", *data)
            for name in ("first", "second")
        )
        report(f"{megabytes} MB: peak memory, GB", first["gigabytes"])
        preparing = first["seconds"] - second["seconds"]
        print(
            f"  first run {first['seconds']:.0f} s, second {second['seconds']:.1f} s: {megabytes / preparing:.2f} MB/s"
        )


if __name__ == "__main__":
    main()

"""On a GPU, unattended: the tokenizer's step beside upstream's, and how much of the device a 124M Transformer uses.

python benchmarks/gpu.py DATA PEERS OUT [--peak TFLOPS] [overrides], with the folders of speed.py.
"""

import argparse
import statistics
import string
from pathlib import Path

import numpy as np
from processes import report
from speed_kline import classic_step
from timing import US, watch


def made_up_words(path: Path) -> Path:
    """Enough of them to fill the vocabulary."""
    rng = np.random.default_rng(0)
    words = ["".join(letters) for letters in rng.choice(list(string.ascii_lowercase), (100_000, 6))]
    path.write_text("\n".join(" ".join(line) for line in rng.choice(words, (100_000, 20))))
    return path


def utilisation(out: Path, peak: float, steps: int, overrides: list[str]) -> None:
    """As PaLM counts it: 6 FLOPs a weight and token, and the whole square of attention."""
    settings = f"data.path={made_up_words(out / 'words.txt')}", f"data.cache_dir={out / 'cache'}", "data.val_limit=8"
    run = watch("transformer_lm_gpu", *settings, "trainer.max_steps=100000", *overrides, steps=steps)
    config, data = run.module.network.config, run.module.data
    weights = sum(weight.numel() for weight in run.module.network.parameters())
    speed = data.batch_size * data.context / statistics.median(run.times[US][steps // 2 :])
    used = speed * (6 * weights + 12 * config.layers * config.width * data.context) / (peak * 1e12)
    report(f"{weights / 1e6:.0f}M weights, {speed:,.0f} tokens a second: MFU", used, 0.4, at_least=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "peers", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--peak", type=float, default=989, help="dense bf16 TFLOP/s; by default an H100 SXM's")
    parser.add_argument("--steps", type=int, default=60)
    arguments, overrides = parser.parse_known_args()
    arguments.out.mkdir(parents=True)
    classic_step(arguments.data, arguments.peers, arguments.out, *overrides)
    utilisation(arguments.out, arguments.peak, arguments.steps, overrides)


if __name__ == "__main__":
    main()

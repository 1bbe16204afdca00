"""lmtrain beside the tools that people use now, on the same data and threads. This is `make bench`.

python benchmarks speed DATA PEERS OUT [--only ROW ...]. DATA holds btcusdt_1m.csv, tinyshakespeare.txt and multi30k/,
and PEERS holds checkouts named Kronos (shiyu-coder/Kronos) and nanoGPT (karpathy/nanoGPT). It needs the `bench` extra,
and llama.cpp on the path.
"""

import argparse
from pathlib import Path

import speed_kline
import speed_overhead
import speed_text
import torch

from lmtrain.core import hardware

ROWS = (
    speed_kline.classic_step,
    speed_text.time_to_loss,
    speed_text.training_tokens,
    speed_text.generated_tokens,
    speed_text.llama_cpp,
    speed_text.recursive_decoding,
    speed_overhead.start_up,
    speed_overhead.busy_core,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "peers", "out"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--only", nargs="+", choices=[row.__name__ for row in ROWS])
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        parser.error("These rows are for a CPU. Set CUDA_VISIBLE_DEVICES to nothing, or run make gpu-check.")
    arguments.out.mkdir(parents=True)  # a finished run would answer at once
    hardware.keep_freed_memory()  # a run does so for its whole process, so the peers in this one have it too
    print(f"{torch.get_num_threads()} threads, {hardware.best_precision('cpu')}. Times are the peer's / ours.")
    for row in ROWS:
        if not arguments.only or row.__name__ in arguments.only:
            row(arguments.data, arguments.peers, arguments.out)


if __name__ == "__main__":
    main()

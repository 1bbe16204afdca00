"""Load one of our Kronos folders in upstream Kronos, and compare the two on real candles.

python benchmarks/upstream_parity.py KRONOS MODEL FILE, where KRONOS is a checkout of shiyu-coder/Kronos.
Upstream needs einops and tqdm.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import lmtrain
from lmtrain.kline import read_candles
from lmtrain.kline.windows import Windows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("kronos", "model", "file"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.kronos))
    from model import KronosTokenizer

    theirs, ours = KronosTokenizer.from_pretrained(arguments.model).eval(), lmtrain.load(arguments.model)
    print(theirs.load_state_dict(load_file(arguments.model / "model.safetensors"), strict=True))

    windows = Windows.over(read_candles(arguments.file), ours.spec).thinned(200)
    x = windows[np.arange(len(windows))]
    tokens = ours.network.encode(x)
    same = (torch.stack(tokens) == torch.stack(theirs.encode(x, half=True))).all(0)
    gap = (ours.network.decode(*tokens) - theirs.decode(tokens, half=True)).abs().max()
    print(f"{same.sum():,} of {same.numel():,} candles get the same tokens; decoded values differ by at most {gap:.1e}")


if __name__ == "__main__":
    main()

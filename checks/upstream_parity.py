"""Load one of our Kronos folders in upstream Kronos, and compare the two on real candles.

python checks/upstream_parity.py KRONOS MODEL FILE, where KRONOS is a checkout of shiyu-coder/Kronos.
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


def load_strictly(kind: type, folder: Path) -> torch.nn.Module:
    network = kind.from_pretrained(folder).eval()
    print(kind.__name__, network.load_state_dict(load_file(folder / "model.safetensors"), strict=True))
    return network


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("kronos", "model", "file"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.kronos))
    from model import Kronos, KronosTokenizer

    model = lmtrain.load(arguments.model)
    is_predictor = model.kind == "kline_predictor"
    ours, folder = (model.tokenizer, arguments.model / "tokenizer") if is_predictor else (model, arguments.model)
    theirs = load_strictly(KronosTokenizer, folder)

    windows = Windows.over(read_candles(arguments.file), ours.spec).thinned(200)
    x = windows[np.arange(len(windows))]
    tokens = ours.network.encode(x)
    same = (torch.stack(tokens) == torch.stack(theirs.encode(x, half=True))).all(0)
    gap = (ours.network.decode(*tokens) - theirs.decode(tokens, half=True)).abs().max()
    print(f"{same.sum():,} of {same.numel():,} candles get the same tokens; decoded values differ by at most {gap:.1e}")
    if is_predictor:
        stamps = torch.randint(1, 7, (*x.shape[:2], 5))
        logits, _ = load_strictly(Kronos, arguments.model).decode_s1(*tokens, stamps)
        hidden = model.network.hidden(torch.cat([torch.stack(tokens, -1), stamps], -1))
        print(f"Coarse logits differ by at most {(model.network.coarse_logits(hidden) - logits).abs().max():.1e}")


if __name__ == "__main__":
    main()

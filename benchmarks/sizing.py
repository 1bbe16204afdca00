"""The sweeps behind `lmtrain.text.sizing`: short runs in one process, without Lightning, at a fixed number of FLOPs.

echo "path=plays.txt flops=2e12 width=96 layers=2" | python benchmarks sizing

Each line of input is one run, and gives settings of `Trial`. Each line of output is that run with its validation score,
which Mixture-of-Recursions has for each limit on its recursions. A budget counts the optimiser's matmuls too, as they
are up to a third of a step at these sizes.
"""

import json
import sys
import time
from dataclasses import asdict, dataclass

import numpy as np
import torch
from pydantic import TypeAdapter

from lmtrain.core import hardware, optim, schedules
from lmtrain.text.config import MaskedConfig, RecursiveConfig, TransformerConfig
from lmtrain.text.data import MaskedTextData, TextData
from lmtrain.text.examples import Scorer, scored_states
from lmtrain.text.networks.informed_init import MOST_TOKENS, inform
from lmtrain.text.networks.sampled_softmax import SampledSoftmax
from lmtrain.text.networks.transformer import TextNetwork
from lmtrain.text.trained import network_for

CONFIGS = {"lm": TransformerConfig, "mor": RecursiveConfig, "mlm": MaskedConfig}
UPDATE_FLOPS = {"muon": 24, "shampoo": 16}  # a step, for each hidden weight, over the width


@dataclass
class Trial:
    path: str
    flops: float = 0
    steps: int = 0  # in place of the FLOPs, to compare on equal tokens
    kind: str = "lm"
    width: int = 128
    layers: int = 3
    vocab: int = 2048
    sampled: int = 0  # the size of the sampled softmax; 0: the whole one
    context: int = 128
    batch: int = 1536  # tokens
    optim: str = "shampoo"
    lr: float = 1.2e-2
    momentum: float = 0.97
    weight_decay: float = 0.05
    adamw_lr_ratio: float = 0.6
    dropout: float = 0.0
    depth_spread: float = 0.5
    gate_scale: float = 2.0
    seed: int = 0
    part: int = 1  # one in so many batches of the validation split is scored


def count_steps(trial: Trial) -> int:
    block = 10 * trial.width**2
    stored, run = (3, (trial.layers + 3) / 2) if trial.kind == "mor" else (trial.layers, trial.layers)
    output = (0.3 if trial.kind == "mlm" else 1) * trial.width * (trial.sampled or trial.vocab)
    a_token = 6 * (run * (block + 2 * trial.width * trial.context) + output)
    an_update = UPDATE_FLOPS[trial.optim] * trial.width * block * stored
    return trial.steps or round(trial.flops / (a_token * trial.batch + an_update))


@torch.inference_mode()
def score(network: TextNetwork, data: TextData, part: int) -> float:
    scorer, val = Scorer(network.config, data.prepared.tokenizer, data.prepared.token_counts), data.splits["val"]
    totals = scorer.zeros()
    for indices in np.array_split(np.arange(len(val)), max(1, len(val) * data.context // 2048))[::part]:
        scorer.add(totals, network.eval(), val[indices])
    scores = scorer.scores(totals)
    return round(scores.get("bits_per_byte", scores["loss"]).item(), 4)


def run(trial: Trial) -> dict:
    data_type = MaskedTextData if trial.kind == "mlm" else TextData
    data = data_type(path=trial.path, vocab_size=trial.vocab, context=trial.context, words="standard")
    settings = {"width": trial.width, "layers": trial.layers, "heads": trial.width // 32, "dropout": trial.dropout}
    if trial.kind == "mor":
        settings |= {"depth_spread": trial.depth_spread, "gate_scale": trial.gate_scale}
    torch.manual_seed(trial.seed)
    network = network_for(CONFIGS[trial.kind](**settings), data.prepared.tokenizer)
    inform(network, data.sample_of_tokens(MOST_TOKENS))

    steps, rows = count_steps(trial), trial.batch // trial.context
    factory = getattr(optim, trial.optim)(trial.lr, trial.momentum, trial.weight_decay, trial.adamw_lr_ratio)
    optimizer = factory(network, True)
    schedule = schedules.hold_decay()(optimizer, steps)
    loss_of = SampledSoftmax(data.prepared.token_counts, trial.sampled or trial.vocab)
    train, random = data.splits["train"], np.random.default_rng(trial.seed)
    passes = steps * rows / len(train)
    order = np.concatenate([random.permutation(len(train)) + done * len(train) for done in range(int(passes) + 1)])
    start = time.process_time()
    for step in range(steps):
        states, targets, hidden = scored_states(network, train[order[step * rows : (step + 1) * rows]])
        (loss_of(network, states, targets) + hidden.penalty).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    seconds = time.process_time() - start

    networks = map(network.at_depth, range(1, 5)) if trial.kind == "mor" else [network]
    return {
        "scores": [score(one, data, trial.part) for one in networks],
        "weights": sum(weight.numel() for weight in network.parameters()),
        "steps": steps,
        "passes": round(passes, 2),
        "cpu_seconds": round(seconds, 1),
    }


def main() -> None:
    hardware.keep_freed_memory()
    for line in sys.stdin:
        trial = TypeAdapter(Trial).validate_python(dict(setting.split("=") for setting in line.split()))
        print(json.dumps(asdict(trial) | run(trial)), flush=True)


if __name__ == "__main__":
    main()

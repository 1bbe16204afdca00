"""The sweeps behind `lmtrain.text.sizing`: short runs in one process, without Lightning, at a fixed number of FLOPs.

echo "path=plays.txt flops=5e12 width=96" | python benchmarks sizing

Each line of input is one run, and gives settings of `Trial`. Each line of output is that run with its validation score.
A budget counts the optimiser's matmuls too, as they are up to a third of a step at these sizes.
"""

import json
import sys
import time
from dataclasses import asdict, dataclass

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import TypeAdapter

from lmtrain.core import hardware, optim, schedules
from lmtrain.nn.block import Block
from lmtrain.text.config import MaskedConfig, RecursiveConfig, TransformerConfig
from lmtrain.text.data import MaskedTextData, TextData
from lmtrain.text.examples import Scorer, scored_states
from lmtrain.text.networks.informed_init import MOST_TOKENS, inform
from lmtrain.text.trained import network_for

CONFIGS = {"lm": TransformerConfig, "mor": RecursiveConfig, "mlm": MaskedConfig}
UPDATE_FLOPS = {"muon": 24, "shampoo": 16}  # a step, for each hidden weight, over the width


@dataclass
class Trial:
    path: str
    flops: float
    kind: str = "lm"
    width: int = 128
    layers: int = 3
    head_size: int = 32
    ff: float = 2.0
    vocab: int = 2048
    context: int = 128
    batch: int = 1536  # tokens
    optim: str = "muon"
    lr: float = 1.2e-2
    momentum: float = 0.95
    weight_decay: float = 0.2
    adamw_lr_ratio: float = 0.6
    decay: float = 0.7
    dropout: float = 0.0
    seed: int = 0
    compile: bool = False


def head_loss(network, states, targets):
    return F.cross_entropy(network.logits(states), targets)


def run(trial: Trial) -> dict:
    rows = trial.batch // trial.context
    data_type = MaskedTextData if trial.kind == "mlm" else TextData
    data = data_type(path=trial.path, vocab_size=trial.vocab, context=trial.context, words="standard")
    sizes = {"width": trial.width, "layers": trial.layers, "heads": trial.width // trial.head_size}
    config = CONFIGS[trial.kind](**sizes, ff_width=round(trial.ff * trial.width), dropout=trial.dropout)
    torch.manual_seed(trial.seed)
    network = network_for(config, data.prepared.tokenizer)
    inform(network, data.sample_of_tokens(MOST_TOKENS))

    blocks = [module for module in network.modules() if isinstance(module, Block)]
    block_weights = sum(weight.numel() for weight in blocks[0].parameters())
    layers_run = (trial.layers + 3) / 2 if trial.kind == "mor" else trial.layers
    scored = 0.3 if trial.kind == "mlm" else 1
    a_token = (
        6 * layers_run * (block_weights + 2 * trial.width * trial.context) + 6 * scored * trial.width * trial.vocab
    )
    an_update = UPDATE_FLOPS[trial.optim] * trial.width * block_weights * len(blocks)
    steps = round(trial.flops / (a_token * rows * trial.context + an_update))

    factory = getattr(optim, trial.optim)(trial.lr, trial.momentum, trial.weight_decay, trial.adamw_lr_ratio)
    optimizer = factory(network, True)
    schedule = schedules.hold_decay(decay=trial.decay)(optimizer, steps)
    loss_of = head_loss
    if trial.compile:
        loss_of = torch.compile(head_loss, dynamic=False) if trial.kind != "mlm" else head_loss
        for block in blocks:
            block.compile(dynamic=False)
    train, random = data.splits["train"], np.random.default_rng(trial.seed)
    passes = steps * rows / len(train)
    order = np.concatenate([random.permutation(len(train)) + done * len(train) for done in range(int(passes) + 1)])
    for step in range(steps):
        with torch.autocast("cpu", enabled=hardware.has_fast_bf16("cpu")):
            states, targets, hidden = scored_states(network, train[order[step * rows : (step + 1) * rows]])
            loss = loss_of(network, states, targets) + hidden.penalty
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step == 0:
            start = time.process_time()
    seconds = time.process_time() - start

    scorer, val = Scorer(config, data.prepared.tokenizer, data.prepared.token_counts), data.splits["val"]
    totals = scorer.zeros()
    with torch.inference_mode(), torch.compiler.set_stance("force_eager"):
        for indices in np.array_split(np.arange(len(val)), len(val) * trial.context // 2048):
            scorer.add(totals, network.eval(), val[indices])
    scores = scorer.scores(totals)
    return {
        "score": round(scores.get("bits_per_byte", scores["loss"]).item(), 4),
        "weights": sum(weight.numel() for weight in network.parameters()),
        "steps": steps,
        "passes": round(passes, 2),
        "cpu_seconds": round(seconds, 1),
    }


def main() -> None:
    hardware.keep_freed_memory()
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    for line in sys.stdin:
        trial = TypeAdapter(Trial).validate_python(dict(setting.split("=") for setting in line.split()))
        print(json.dumps(asdict(trial) | run(trial)), flush=True)


if __name__ == "__main__":
    main()

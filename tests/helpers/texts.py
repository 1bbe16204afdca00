"""Made-up text, small networks and short runs for the language models' tests."""

import itertools
import random
from pathlib import Path

import torch

import lmtrain
from lmtrain.text.config import ClassicConfig, RecursiveConfig, TransformerConfig
from lmtrain.text.corpus.prepare import Corpus
from lmtrain.text.trained import new_network

SOUNDS = {"cat": "purrs", "dog": "barks", "owl": "hoots", "bee": "hums"}
SMALL = {"width": 16, "heads": 2}
RECURSIVE = [
    RecursiveConfig(**SMALL, layers=layers, recursions=3, sharing=sharing, routing=routing, cache=cache)
    for (sharing, layers), routing, cache in itertools.product(
        [("cycle", 6), ("sequence", 6), ("middle_cycle", 8), ("middle_sequence", 8)],
        ["expert", "token"],
        ["per_recursion", "shared"],
    )
]
CACHED = [
    TransformerConfig(**SMALL),
    TransformerConfig(width=16, heads=4, kv_heads=2, qk_norm=False, tie_embeddings=False),
    RecursiveConfig(width=16, heads=4, kv_heads=1, cache="shared"),
    *RECURSIVE,
]
CAUSAL = [*CACHED, ClassicConfig(**SMALL)]


def name_of(config):
    return "-".join(str(getattr(config, name, "")) for name in ("kind", "sharing", "routing", "cache"))


def sentences(count, seed=0):
    """Of uneven length. The animal decides the sound."""
    rng = random.Random(seed)
    animals = rng.choices(list(SOUNDS), k=count)
    return [
        f"the {animal} {SOUNDS[animal]}{' and then' * rng.randrange(4)} at {rng.randrange(10)}" for animal in animals
    ]


def random_string(rng, length):
    parts = [*"ab \n\t\r\x00é\u0301漢🙂\u2028\ufeff'", "  ", "<|endoftext|>", "<mask>", "Ġ", "word", "12345"]
    return "".join(
        rng.choice(parts)
        if rng.random() < 0.9
        else chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x110000)]))
        for _ in range(length)
    )


def write(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes((text if isinstance(text, str) else "\n".join(text) + "\n").encode(encoding))
    return str(path)


def documents(path=None, **settings):
    """Each split's documents, read back from its tokens."""
    prepared = Corpus(path and str(path), **{"vocab_size": 300} | settings).prepare()
    return {
        split: [
            prepared.tokenizer.decode(file[slice(start + 1, stop)]) for start, stop in itertools.pairwise(file.ends())
        ]
        for split, file in prepared.splits.items()
    }


def random_network(config, vocab_size=50):
    """With no weight at zero, so that every block takes part and the routers disagree about the tokens."""
    torch.manual_seed(0)
    network = new_network(config, vocab_size)
    for weight in network.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.3)
    return network.eval()


def text_overrides(path, run_dir, *overrides):
    fixed = ["debug=smoke", "trainer.accelerator=cpu", "trainer.precision=32-true", "data.context=24"]
    return [*fixed, "data.vocab_size=300", f"data.path={path}", f"run_dir={run_dir}", *overrides]


def train_text(experiment, path, run_dir, *overrides):
    return lmtrain.train(experiment, *text_overrides(path, run_dir, *overrides))

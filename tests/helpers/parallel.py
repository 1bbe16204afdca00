"""A made-up pair of languages, small networks and short runs for the translator's tests."""

import random

import torch
from texts import write

import lmtrain
from lmtrain.translation.config import TranslatorConfig
from lmtrain.translation.corpus.sides import Sides
from lmtrain.translation.corpus.sources import from_path
from lmtrain.translation.network import Translator

NUMBERS = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four", "fünf": "five", "sechs": "six"}
CONFIGS = {
    "default": TranslatorConfig(width=16, heads=2),
    "deep": TranslatorConfig(width=16, embedding=8, layers=2, heads=1),
    "plain": TranslatorConfig(width=16, embedding=8, bidirectional=False, attention=False, tie_embeddings=False),
}


def reversed_numbers(count, seed=0):
    """Of uneven length. The target has the source's words in the opposite order."""
    rng = random.Random(seed)
    rows = (rng.choices(list(NUMBERS), k=rng.randint(2, 6)) for _ in range(count))
    return [(" ".join(row), " ".join(NUMBERS[word] for word in reversed(row))) for row in rows]


def write_aligned(stem, pairs, suffixes=(".de", ".en")):
    for suffix, lines in zip(suffixes, zip(*pairs, strict=True), strict=True):
        write(f"{stem}{suffix}", lines)
    return str(stem)


def read(path, source=None, target=None, encoding=None):
    """Each split's pairs."""
    splits = from_path(path, Sides(source, target), encoding)
    return {split: list(zip(pairs.sources, pairs.targets, strict=True)) for split, pairs in splits.items()}


def random_translator(config):
    torch.manual_seed(0)
    network = Translator(config, 12, 9)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return network.eval()


def translation_overrides(path, run_dir, *overrides):
    fixed = ["debug=smoke", "trainer.accelerator=cpu", "trainer.precision=32-true", "data.held_out_pairs=40"]
    return [*fixed, f"data.path={path}", f"run_dir={run_dir}", *overrides]


def train_translator(path, run_dir, *overrides):
    return lmtrain.train("seq2seq", *translation_overrides(path, run_dir, *overrides))

"""The folder of a pretrained encoder, as transformers reads and writes it."""

import json
from pathlib import Path
from typing import Any, TypeVar

from lmtrain.errors import UserError
from lmtrain.files.writing import read_json, write_json, write_text
from lmtrain.text import tokenizer
from lmtrain.text.config import MaskedConfig
from lmtrain.text.model_tokenizer import ModelTokenizer
from lmtrain.text.networks.borrowed import their_config
from lmtrain.text.networks.encoders import save_encoder

Config = TypeVar("Config", bound=MaskedConfig)


def is_theirs(folder: Path) -> bool:
    return "model_type" in read_json(folder / "config.json")


def read_config(folder: Path, kind: type[Config]) -> tuple[Config, int]:
    """Return the network's settings and its size of vocabulary, or refuse the model. It needs no weights."""
    settings = read_json(folder / "config.json")
    theirs = their_config(settings)
    if not (folder / tokenizer.FILE).exists():
        raise UserError(f"{folder} has no {tokenizer.FILE}. Save its tokenizer again with transformers.")
    sizes = theirs.hidden_size, theirs.num_hidden_layers, theirs.num_attention_heads
    return kind(*sizes, transformers=json.dumps(settings)), theirs.vocab_size


def write(folder: Path, model: Any, vocabulary: ModelTokenizer, longest: int) -> None:
    """`longest` is where the tokenizer is to cut a text."""
    save_encoder(model, folder)
    write_text(folder / tokenizer.FILE, vocabulary.definition)
    write_json(folder / "tokenizer_config.json", vocabulary.conventions["settings"] | {"model_max_length": longest})

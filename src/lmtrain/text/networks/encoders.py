"""BERT and its relatives, run by transformers' own classes and never by a model's code.

Shapes: B batch, T time, N the real tokens of a batch, D width.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.core.weights import NoLargerThan, stored_sizes
from lmtrain.errors import UserError, as_user_error
from lmtrain.text.config import MaskedConfig
from lmtrain.text.model_tokenizer import ModelTokenizer
from lmtrain.text.networks.borrowed import their_config
from lmtrain.text.networks.transformer import Hidden, TextNetwork, real_part

# Each architecture's layers from states to logits are named by one of these.
_HEADS = (["cls"], ["lm_head"], ["vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"])


def build_encoder(head: str, config: MaskedConfig, folder: Path | None = None, **settings: Any) -> tuple[Any, set[str]]:
    """Build the architecture with transformers' head of that name. Return it, and the weights that the folder lacks."""
    theirs = their_config(json.loads(str(config.transformers)) | settings)
    import transformers  # `their_config` has made sure that it is installed

    kind = getattr(transformers, f"AutoModelFor{head}")
    if folder is None:
        model, missing = kind.from_config(theirs), set()
    else:
        problem, remedy = f"Cannot read the weights in {folder}", "Copy or download the model again."
        with _quiet(), torch.random.fork_rng([]), as_user_error(problem, remedy):
            torch.default_generator.manual_seed(0)  # a missing head must be the same each time, or no run could resume
            with NoLargerThan(stored_sizes(folder), folder):
                options = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
                model, report = kind.from_pretrained(folder, config=theirs, **options)
        missing = {*report["missing_keys"]}
        if lost := sorted(name for name in missing if name.startswith(f"{model.base_model_prefix}.")):
            raise UserError(f"{folder} lacks {lost[0]}. Use weights and a config that were saved together.")
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = config.dropout
    return model, missing


def save_encoder(model: Any, folder: Path) -> None:
    with _quiet():
        model.save_pretrained(folder)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the progress bars, and the report on a head that is new, which is as we mean it to be."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def attention_mask(tokens_BT: Tensor, lengths_B: Tensor) -> Tensor:
    return (torch.arange(tokens_BT.size(1), device=tokens_BT.device) < lengths_B[:, None]).long()


class BorrowedEncoder(TextNetwork):
    """A masked language model that takes tokens as ours does: with no start token, and `vocab_size` as the mask."""

    tokenizer: ModelTokenizer  # for its special tokens. The caller sets it.

    def __init__(self, config: MaskedConfig, vocab_size: int, folder: Path | None = None) -> None:
        super().__init__(config, vocab_size)
        self.model, missing = build_encoder("MaskedLM", config, folder)
        self.has_trained_head = not missing
        self._head = next(names for names in _HEADS if hasattr(self.model, names[0]))

    def hidden(self, tokens_BT: Tensor, lengths_B: Tensor, caches: Any = None) -> Hidden:
        start, end, mask = self.tokenizer.start, self.tokenizer.end, self.tokenizer.mask
        is_open_B = tokens_BT.gather(1, lengths_B[:, None] - 1)[:, 0] != end
        tokens_BT = tokens_BT.masked_fill(tokens_BT == self.vocab_size, mask)
        tokens_BT = F.pad(tokens_BT, (0, 1)).scatter(1, lengths_B[:, None], end)
        tokens_BT = torch.cat([tokens_BT.new_tensor(start).expand(len(tokens_BT), -1), tokens_BT], 1)
        mask_BT = attention_mask(tokens_BT, len(start) + lengths_B + is_open_B)
        states_BTD = self.model.base_model(tokens_BT, attention_mask=mask_BT).last_hidden_state
        return Hidden(real_part(states_BTD[:, len(start) :], lengths_B))

    def logits(self, states_ND: Tensor) -> Tensor:
        for name in self._head:
            states_ND = getattr(self.model, name)(states_ND)
        return states_ND.float()

    def unshared_layers(self) -> list[nn.Module]:
        raise UserError("trainer.strategy=fsdp does not take a pretrained encoder. Leave it out: devices then run DDP.")

"""One vector for each text, and the batching of whole texts that the classifier shares.

Shapes: B batch, T time, N the real tokens of a batch, D width.
"""

import io
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from lmtrain.core.batches import by_length
from lmtrain.errors import UserError, refuses_unknown_options
from lmtrain.files.output import open_output, write_table
from lmtrain.files.paths import suffix_of
from lmtrain.files.records import COLUMNAR_SUFFIXES, JSON_SUFFIXES
from lmtrain.text.formats.sentence_modules import SentenceModules
from lmtrain.text.model_tokenizer import ModelTokenizer
from lmtrain.text.networks.transformer import is_real
from lmtrain.text.tokenizer import TextTokenizer
from lmtrain.text.trained import TableOptions, open_texts, rows_of_text

log = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 2048
_TEXTS_AT_ONCE = 4096
_CHARACTERS_A_TOKEN = 32  # at most, so that a long text is cut before it is tokenized


def plain(texts: Sequence[str]) -> list[str]:
    """Spell a word alike wherever it stands, because a few labelled texts cannot teach several spellings of it."""
    return [" " + " ".join(text.lower().split()) for text in texts]


def encode_whole(tokenizer: TextTokenizer, texts: Sequence[str], context: int) -> tuple[list[np.ndarray], int]:
    """Return each text's tokens between the start and the end token, and how many were cut to fit the context."""
    room = context - len(tokenizer.start) - 1
    rows = []
    cut = 0
    for first in range(0, len(texts), _TEXTS_AT_ONCE):
        part = [text[: _CHARACTERS_A_TOKEN * context] for text in texts[first : first + _TEXTS_AT_ONCE]]
        for tokens in tokenizer.encode_batch(part):
            rows.append(np.array([*tokenizer.start, *tokens[:room], tokenizer.end], np.int32))
            if len(tokens) > room:
                cut += 1
    return rows, cut


def padded(rows: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    tensors = [torch.from_numpy(row).long() for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True), torch.tensor([len(row) for row in rows])


@torch.no_grad()
def in_batches(run: Callable[[Tensor, Tensor], Tensor], rows: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Apply a function of tokens and lengths to rows of like length together. Return its results in the rows' order."""
    batches = by_length(np.array([len(row) for row in rows]), _TOKENS_AT_ONCE)
    results = []
    for batch in batches:
        tokens_BT, lengths_B = padded([rows[index] for index in batch])
        results.append(run(tokens_BT.to(device), lengths_B.to(device)).cpu())
    return torch.cat(results)[np.concatenate(batches).argsort()]


def mean_of_rows(states_ND: Tensor, lengths_B: Tensor) -> Tensor:
    row_N = torch.repeat_interleave(lengths_B)
    return states_ND.new_zeros(len(lengths_B), states_ND.size(1)).index_add(0, row_N, states_ND) / lengths_B[:, None]


def mean_states(network: Any, tokens_BT: Tensor, lengths_B: Tensor) -> Tensor:
    """Return the mean of each row's last states in our own encoder."""
    return mean_of_rows(network.norm(network.hidden(tokens_BT, lengths_B).states_ND), lengths_B)


def pretrained_vectors(
    network: Any, modules: SentenceModules, prompt_tokens: int, tokens_BT: Tensor, lengths_B: Tensor
) -> Tensor:
    real_BT = is_real(tokens_BT, lengths_B)
    states_BTD = network.model.base_model(tokens_BT, attention_mask=real_BT.long()).last_hidden_state
    return modules.vectors(states_BTD, real_BT, prompt_tokens)


class Embedding:
    """The method `embed` of a trained encoder."""

    network: Any
    tokenizer: TextTokenizer
    data: dict[str, Any]
    context: int
    autocast: Any

    @refuses_unknown_options
    def embed(self, source: Any, *, prompt_name: str | None = None, **options: Unpack[TableOptions]) -> np.ndarray:
        """Give each text a vector of length 1, as sentence-transformers does.

        An encoder's own prompts, length limit, pooling and Dense layers apply. Without any, the vector is the mean of
        the tokens' last states.

        Args:
            source: A path, a list of texts, a DataFrame or a Dataset. A text file has a text on each line.
            prompt_name: Which of the encoder's prompts goes before each text, such as `query`. By default, its own.
            encoding: The text encoding of the files. By default it is detected.
            text_column: The column of a table that holds the text. By default, as in training.

        Returns:
            An array of float32 with a row for each text. The product of two rows is their cosine similarity.

        Example:
            >>> model.embed(["Where is my card?", "My card has not come."]) @ model.embed(["lost card"]).T
        """
        modules = SentenceModules(self.tokenizer)
        texts = modules.prepare(self.texts_in(source, **options), prompt_name)
        run = partial(mean_states, self.network)
        context = self.context
        if self.network.config.transformers:
            assert isinstance(self.tokenizer, ModelTokenizer)
            (prompt,) = modules.prepare([""], prompt_name)
            prompt_tokens = len(self.tokenizer.start + self.tokenizer.encode(prompt)) if prompt else 0
            run = partial(pretrained_vectors, self.network, modules, prompt_tokens)
            context = min(modules.longest or context, self.tokenizer.encoder_positions)
        with self.autocast():
            vectors = in_batches(run, self.rows_of(texts, context), self.network.device)
        return nn.functional.normalize(vectors.float(), dim=1).numpy()

    def texts_in(self, source: Any, **options: Unpack[TableOptions]) -> list[str]:
        """Return a text for each row of a table, also for a blank one, or for each line of a text file."""
        found = open_texts(source, self.data, keeps_blanks=True, **options)
        texts = rows_of_text(found)
        if not texts:
            raise UserError(f"There is no text in {found.name}. Give some.")
        return texts

    def rows_of(self, texts: Sequence[str], context: int | None = None) -> list[np.ndarray]:
        context = context or self.context
        if self.data.get("lowercase"):
            texts = plain(texts)
        rows, cut = encode_whole(self.tokenizer, texts, context)
        if cut:
            log.warning(f"Texts of which only the first {context} tokens are read: {cut:,}.")
        return rows


def write_vectors(texts: list[str], vectors: np.ndarray, path: Path | None) -> None:
    """Write a bare `.npy` array, or a table whose `embedding` is one column of lists if the format has lists."""
    import pandas as pd  # slow to import

    suffix = suffix_of(path) if path else ""
    table = pd.DataFrame({"text": texts})
    if suffix == ".npy":
        content = io.BytesIO()
        np.save(content, vectors)
        with open_output(path) as file:
            file.write(content.getvalue())
    elif suffix in JSON_SUFFIXES:
        write_table(table.assign(embedding=vectors.tolist()), path)
    elif suffix in COLUMNAR_SUFFIXES:
        write_table(table.assign(embedding=list(vectors)), path)
    else:
        write_table(table.join(pd.DataFrame(vectors).add_prefix("embedding_")), path)

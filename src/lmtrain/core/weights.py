"""A network's weights as named tensors: storing, checking and renaming them."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.paths import StrPath
from lmtrain.files.writing import atomic_write

Weights = dict[str, Tensor]


def weights_fingerprint(network: nn.Module) -> str:
    """Return a digest of the weights that is the same from a checkpoint as from its export."""
    digest = hashlib.sha256()
    for weight in network.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def read_safetensors(path: Path) -> Weights:
    with as_user_error(
        f"Cannot read {path}", "Copy or download the model again.", OSError, safetensors.SafetensorError
    ):
        return safetensors.torch.load_file(path)


def write_safetensors(path: Path, weights: Weights) -> None:
    with atomic_write(path) as file:
        mode = Path(file.name).stat().st_mode
        try:  # this writes from the tensors' own memory, where `save` would copy them twice
            safetensors.torch.save_file(weights, file.name, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        Path(file.name).chmod(mode)  # safetensors puts a private file of its own there
        with Path(file.name).open("r+b") as written:
            os.fsync(written.fileno())


def load_weights(network: nn.Module, weights: Weights, source: StrPath) -> None:
    """Check and load the network's own state, or that of the LightningModule around it."""
    expected = network.state_dict()
    if weights.keys() != expected.keys():
        weights = {name.removeprefix("network."): weight for name, weight in weights.items()}
    check_weights(weights, expected, source)
    network.load_state_dict(weights)


def check_weights(found: Weights, expected: Weights, source: StrPath) -> None:
    """Refuse weights that are missing, stray, of another shape or not finite."""
    problems = [f"lacks {name}" for name in expected if name not in found]
    for name, weight in found.items():
        if name not in expected:
            problems.append(f"has {name}, which the config has no place for")
        elif nn.parameter.is_lazy(expected[name]):  # it takes any shape
            continue
        elif weight.shape != expected[name].shape:
            problems.append(f"has {name} of shape {tuple(weight.shape)}, not {tuple(expected[name].shape)}")
        # A mask may hold infinities, and then the network's own has them too.
        elif not _is_finite(weight) and (expected[name].is_meta or expected[name].isfinite().all()):
            problems.append(f"has values in {name} that are not finite")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(f"{source} {'; '.join(problems[:3])}{more}. Use weights and a config that were saved together.")


def _is_finite(weight: Tensor) -> bool:
    return bool(weight.sum().isfinite() or weight.isfinite().all())  # the sum needs no copy of a large embedding


def split_weights(weights: Weights, names: Callable[[str], list[str]], rows: Mapping[str, list[int]] = {}) -> Weights:
    """Rename weights for another tool, which stores apart the matrices that we stack.

    `names` gives that tool's names for one of ours. The parts are equal, unless `rows` has their sizes under a piece
    of our name.
    """
    split: Weights = {}
    for name, weight in weights.items():
        sizes = next((sizes for piece, sizes in rows.items() if piece in name), len(weight) // len(names(name)))
        split |= dict(zip(names(name), weight.split(sizes), strict=True))
    return split


def stack_weights(stored: Weights, names: Callable[[str], list[str]], ours: Iterable[str]) -> Weights:
    """Undo `split_weights`. It empties `stored` as it goes, so that a large model is not held twice."""
    return {name: torch.cat([stored.pop(part) for part in names(name)]) for name in ours}

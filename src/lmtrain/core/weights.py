"""A network's weights as named tensors: storing, checking and renaming them."""

import hashlib
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.paths import StrPath
from lmtrain.files.writing import atomic_path

Weights = dict[str, Tensor]


def weights_fingerprint(network: nn.Module) -> str:
    """Return a digest of the weights that is the same from a checkpoint as from its export."""
    digest = hashlib.sha256()
    for weight in network.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def read_safetensors(path: Path) -> Weights:
    with _read_errors(path):
        return safetensors.torch.load_file(path)


def _read_errors(path: Path) -> AbstractContextManager[None]:
    return as_user_error(
        f"Cannot read {path}", "Copy or download the model again.", OSError, safetensors.SafetensorError
    )


def write_safetensors(path: Path, weights: Weights) -> None:
    # safetensors renames a private file of its own over ours, which Windows allows only while ours is closed.
    with atomic_path(path) as temporary:
        temporary.touch()
        usual_mode = temporary.stat().st_mode
        try:  # this writes from the tensors' own memory, where `save` would copy them twice
            safetensors.torch.save_file(weights, temporary, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        temporary.chmod(usual_mode)
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())


def stored_sizes(folder: Path) -> list[int]:
    """Return the number of values in each weight of a folder, from the files' headers."""
    sizes = []
    for path in sorted(folder.glob("*.safetensors")) or [folder / "model.safetensors"]:
        with _read_errors(path), safetensors.safe_open(path, "pt") as file:
            sizes += [math.prod(file.get_slice(name).get_shape()) for name in file.keys()]  # noqa: SIM118
    return sizes


class NoLargerThan(TorchFunctionMode):
    """Refuses to build a network that is far larger than its stored weights, before the memory is taken.

    A config alone could ask for any size. What passes here is then checked exactly, weight by weight.
    """

    _FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.arange)
    _SPARE_VALUES, _SPARE_TENSORS = 2 * 10**7, 500  # for masks and tables of positions, which are not stored

    def __init__(self, sizes: Collection[int], source: StrPath) -> None:
        super().__init__()
        self._source, self._stored = source, sum(sizes)
        self._values, self._tensors = 4 * sum(sizes) + self._SPARE_VALUES, 10 * len(sizes) + self._SPARE_TENSORS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._FACTORIES:
            shape = kwargs.get("size") or (args[0] if args and isinstance(args[0], tuple | list) else args)
            sizes = [abs(size) for size in shape if isinstance(size, int | float)]
            self._values -= int(max(sizes, default=0) if func is torch.arange else math.prod(sizes))
            self._tensors -= 1
            if min(self._values, self._tensors) < 0:
                raise UserError(
                    f"The config of {self._source} asks for a far larger network than its {self._stored:,} weights. "
                    "Use weights and a config that were saved together."
                )
        return func(*args, **kwargs)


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

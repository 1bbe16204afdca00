"""What a stored model is, and how to find and open one without running code from its files."""

import hashlib
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from lmtrain.core.card import CARD_FILE, model_card
from lmtrain.core.errors import UserError, first_line
from lmtrain.core.files import StrPath, atomic_folder, atomic_write, read_json, user_path, write_json, write_text

FORMAT_VERSION = 1
CUSTOM_KIND = "custom"  # of a user's own network
RECORD_FILE = "lmtrain.json"  # in an exported folder: what the other files have no place for
WEIGHTS_FILE = "model.safetensors"
BEST_CHECKPOINT = Path("checkpoints/best.ckpt")
LAST_CHECKPOINT = Path("checkpoints/last.ckpt")
BEST_MODEL = Path("best_model")
_WHAT_TO_NAME = "Name a run folder, a checkpoint, a model folder or a hub name."

Read = TypeVar("Read")


class StoredModel(ABC):
    """A network, with a record of its data and of how its training came out."""

    kind: str

    def __init__(self, network: nn.Module, data: dict[str, Any]) -> None:
        self.network = network
        self.data = data
        self.outcome: dict[str, Any] = {}  # the experiment, the step and the scores

    @abstractmethod
    def save_network(self, folder: Path) -> None: ...

    @abstractmethod
    def network_config(self) -> dict[str, Any]: ...

    def export(self, folder: StrPath, overwrite: bool = False) -> Path:
        folder = user_path(folder)
        if (folder / BEST_CHECKPOINT).exists():
            raise UserError(f"{folder} is a run folder, whose checkpoint would hide the export. Name another folder.")
        if not overwrite and folder.is_dir() and any(folder.iterdir()):
            raise UserError(
                f"{folder} is not empty. Name a new folder, or pass --overwrite (overwrite=True in Python)."
            )
        with atomic_folder(folder, "config.json") as temporary:
            self.save_network(temporary)
            write_json(temporary / RECORD_FILE, self.record())
            write_text(temporary / CARD_FILE, model_card(self.record()))
        return folder

    def record(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "format_version": FORMAT_VERSION,
            "model": self.network_config(),
            "data": self.data,
            "outcome": self.outcome,
        }


class TrainedModel(StoredModel):
    """What each task gives to `lmtrain.load`: a stored model that can be opened again, and its verbs."""

    file_options: tuple[str, ...] = ()  # the keywords that each of its verbs passes on to its reader

    @classmethod
    @abstractmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path) -> Self: ...

    @classmethod
    @abstractmethod
    def from_folder(cls, folder: Path, data: dict[str, Any]) -> Self:
        """`data` is empty for a folder that another tool wrote."""

    @abstractmethod
    def inherited_settings(self) -> dict[str, dict[str, Any]]:
        """The settings that a fine-tune takes from this model, by section."""

    @abstractmethod
    def evaluate(self, source: Any = None) -> dict[str, Any]:
        """The metrics on the source, or on the held-out part of the training data."""

    @abstractmethod
    def describe(self, metrics: dict[str, Any]) -> str:
        """What `evaluate` found, in a sentence."""

    def read_again(self, read: Callable[[], Read], fingerprint: Callable[[Read], str]) -> Read:
        """The training data, if it is still what the model was trained on."""
        if "fingerprint" not in self.data:
            raise UserError("This model has no record of its training data. Name a file to evaluate it on.")
        try:
            found = read()
        except UserError as error:
            raise UserError(f"The training data cannot be read again, so name a file to evaluate on. {error}") from None
        if fingerprint(found) != self.data["fingerprint"]:
            raise UserError("The data has changed since this model was trained. Name a file to evaluate it on.")
        return found


def scored_on(metrics: dict[str, Any], file: str) -> str:
    """In words, what `evaluate` scored. `file` is the task's words for data that the user gave."""
    return {"file": file, "val": "the validation split", "test": "the test split"}[metrics["split"]]


def weights_fingerprint(network: nn.Module) -> str:
    """A digest that is the same from a checkpoint as from its export."""
    digest = hashlib.sha256()
    for weight in network.state_dict().values():
        digest.update(weight.cpu().numpy().tobytes())
    return digest.hexdigest()[:12]


def locate(model: StrPath) -> Path:
    """The checkpoint file or model folder for a run folder, a checkpoint, an exported folder or a hub name."""
    path = user_path(model)
    if (path / BEST_CHECKPOINT).is_file():
        return path / BEST_CHECKPOINT
    if path.is_file() or (path / "config.json").is_file():
        return path
    if (path / BEST_MODEL / "config.json").is_file():  # a run whose checkpoints were cleared away
        return path / BEST_MODEL
    if path.is_dir():
        raise UserError(f"{path} holds neither {BEST_CHECKPOINT} nor config.json. {_WHAT_TO_NAME}")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(model), re.ASCII) and not path.parent.exists():
        return _download(str(model))
    raise UserError(f"There is no model at {path}. {_WHAT_TO_NAME}")


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and seldom needed

    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    except Exception as error:  # its own, the system's and its HTTP client's errors share no base
        raise UserError(
            f"{name} is not a folder here, and the Hugging Face hub did not give it: {first_line(error)}\n"
            "Check the name and the connection, or download the model and name its folder."
        ) from error


def read_checkpoint(path: Path, remedy: str = _WHAT_TO_NAME) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # opened once, as a run may replace it meanwhile
            if member := zipfile.ZipFile(file).testzip():  # torch writes checksums, and does not read them
                raise zipfile.BadZipFile(member)
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {remedy}") from None
    except PermissionError:
        raise UserError(f"Cannot read {path}. Check its permissions.") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{path} is damaged, or is not an lmtrain checkpoint. {remedy}") from error
    check_version(checkpoint, path)
    return checkpoint


def read_record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD_FILE)
    check_version(record, folder / RECORD_FILE)
    return record


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Copy or download the model again.") from error


def write_safetensors(path: Path, weights: dict[str, Tensor]) -> None:
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(weights, {"format": "pt"}))


def load_weights(network: nn.Module, weights: dict[str, Tensor], source: StrPath) -> None:
    """From the network's own state, or from that of the LightningModule around it."""
    weights = {name.removeprefix("network."): weight for name, weight in weights.items()}
    check_weights(weights, network.state_dict(), source)
    network.load_state_dict(weights)


def check_version(stored: Any, path: StrPath) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so lmtrain did not write it. Name a file that lmtrain wrote.")
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this lmtrain reads up to {FORMAT_VERSION}. Upgrade lmtrain.")


def check_weights(found: dict[str, Tensor], expected: dict[str, Tensor], source: StrPath) -> None:
    """Refuse weights that are missing, stray, of another shape or not finite."""
    problems = [f"lacks {name}" for name in expected if name not in found]
    for name, weight in found.items():
        if name not in expected:
            problems.append(f"has {name}, which the config has no place for")
        elif weight.shape != expected[name].shape:
            problems.append(f"has {name} of shape {tuple(weight.shape)}, not {tuple(expected[name].shape)}")
        elif not weight.isfinite().all():
            problems.append(f"has values in {name} that are not finite")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(f"{source} {'; '.join(problems[:3])}{more}. Use weights and a config that were saved together.")

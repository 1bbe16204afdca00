"""What a stored model is, and how to find and open one without running code from its files."""

import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch

from lmtrain.core import hardware, own_code
from lmtrain.core.exports import CARD_FILE, model_card, with_paths, without_paths
from lmtrain.core.upgrade import FORMAT_VERSION, upgrade
from lmtrain.core.weights import NoLargerThan, load_weights, read_safetensors, write_safetensors
from lmtrain.errors import UserError, as_user_error
from lmtrain.files import hub
from lmtrain.files.paths import StrPath, user_path
from lmtrain.files.writing import atomic_folder, is_empty, read_json, sole_writer, write_json, write_text

RECORD_FILE = "lmtrain.json"  # in an exported folder: what the other files have no place for
WEIGHTS_FILE = "model.safetensors"
FITTED_FILE = "fitted.safetensors"  # tensors that are no part of the network
BEST_CHECKPOINT = Path("checkpoints/best.ckpt")
LAST_CHECKPOINT = Path("checkpoints/last.ckpt")
BEST_MODEL = Path("best_model")
RUN_FILE = "run.json"  # in a run folder: its settings, and what identifies it
# Loaders read these if they are there, so those of an earlier model must not stay beside an export.
_OPTIONAL_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
)
_WHAT_TO_NAME = "Name a run folder, a checkpoint, a model folder or a hub name."
_PRECISIONS = {
    **dict.fromkeys(("32-true", "32", "float32")),
    **dict.fromkeys(("bf16-mixed", "bf16"), torch.bfloat16),
    **dict.fromkeys(("16-mixed", "16", "fp16"), torch.float16),
}

Data = TypeVar("Data")


class TrainedModel(ABC):
    """What `lmtrain.load` returns: a network, the record of its training, and its task's methods.

    A task writes `from_record`, `evaluate`, `describe` and its own methods. The other methods suit any network that
    has a `ModelConfig` as its `config`.

    Attributes:
        kind: The task's name, such as `kline_tokenizer`.
        network: The plain torch module, in evaluation mode.
        data: The data's settings and fingerprint, and what was fitted to it. Empty for another tool's folder.
        outcome: The experiment, the best step and its scores, once the run has ended.
        device, precision: Where and how its methods run.
        location: A whole path or a hub name by which `lmtrain.load` finds these weights again.
    """

    kind: str
    location: str | None = None
    precision = "32-true"
    takes_16_bits = False  # whether its methods use `autocast`
    published: ClassVar[Mapping[str, str]] = {}  # by kind, the models of other tools that it opens, in words

    def __init__(self, network: Any, data: dict[str, Any]) -> None:
        self.network = network
        self.data = data
        self.outcome: dict[str, Any] = {}

    @classmethod
    @abstractmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Build the model that a stored record describes. The caller loads the weights into it."""

    @abstractmethod
    def evaluate(self, source: Any = None) -> dict[str, Any]:
        """Return the metrics on the source, or on the held-out part of the training data.

        Their `split` says which: `file`, `val` or `test`.
        """

    @abstractmethod
    def describe(self, metrics: dict[str, Any]) -> str:
        """Say in a sentence what `evaluate` found, beside the baseline."""

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        """Whether this is the `config.json` of another tool's folder that `from_folder` opens."""
        return False

    @classmethod  # noqa: B027 (it is optional)
    def check_folder(cls, folder: Path) -> None:
        """Refuse a model folder that `from_folder` could not open, by its settings alone."""

    @classmethod
    def open(cls, record: dict[str, Any], path: Path, config_dir: Path | None) -> Self:
        """Open a checkpoint or a model folder. Only a user's own network has a use for `config_dir`."""
        if path.is_file():
            return cls.from_checkpoint(record, path)
        if record.get("own_code") and record["own_code"].get("is_plain_folder", True):
            return cls.from_plain_folder(path, record)
        model = cls.from_folder(path, record)
        if record.get("own_code") and not model.own_code:  # a variant that was exported as the built-in network
            weights = model.network.state_dict()
            own_code.rebuild(model, {"model": model.network_config(), "own_code": record["own_code"]}, path)
            load_weights(model.network.eval(), weights, path)
        return model

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path) -> Self:
        model = cls.build_for(checkpoint, path)
        weights = checkpoint["state_dict"]
        for name, part in model.parts.items():
            load_weights(part.network.eval(), _under(name, weights), path)
        # A checkpoint holds the module around the network, which may have other state.
        load_weights(model.network.eval(), _under("network", weights) or weights, path)
        return model

    @classmethod
    def build_for(cls, checkpoint: dict[str, Any], path: Path, others: Iterable[torch.Tensor] = ()) -> Self:
        """Build the checkpoint's model, if it is about as large as its weights and the `others` that it will get."""
        with as_user_error(f"{path} does not describe a model", "Restore it from a copy."):
            sizes = [weight.numel() for weight in (*checkpoint["state_dict"].values(), *others)]
            with NoLargerThan(sizes, path):
                model = cls.from_record(checkpoint)
        own_code.rebuild(model, checkpoint, path)
        return model

    @classmethod
    def from_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        """Open an export. For another tool's folder, the record holds only the kind."""
        return cls.from_plain_folder(folder, record)

    @classmethod
    def from_plain_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        """Open a folder that holds the network's own config and weights, in no other tool's format."""
        stored = {"model": read_json(folder / "config.json"), "state_dict": read_safetensors(folder / WEIGHTS_FILE)}
        if (folder / FITTED_FILE).exists():
            stored["fitted"] = read_safetensors(folder / FITTED_FILE)
        return cls.from_checkpoint(record | stored, folder / WEIGHTS_FILE)

    @property
    def device(self) -> torch.device:
        return next((weight.device for weight in self.network.parameters()), torch.device("cpu"))

    def move(self, device: torch.device, precision: str) -> None:
        """Make the methods run on this device. The weights stay in float32, whatever the precision."""
        if precision == "auto":
            precision = hardware.best_precision(device.type) if self.takes_16_bits else "32-true"
        if precision not in _PRECISIONS:
            raise UserError(f"There is no precision {precision}. Name 32-true, bf16-mixed, 16-mixed or auto.")
        if _PRECISIONS[precision] and not self.takes_16_bits:
            raise UserError(f"A {self.kind} model runs in float32 alone. Leave out the precision.")
        self.precision = precision
        for model in (self, *self.parts.values()):
            model.network.to(device)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Run the network in the model's precision."""
        dtype = _PRECISIONS[self.precision]
        with torch.autocast(self.device.type, dtype) if dtype else nullcontext(), hardware.attention_for(False):
            yield

    def export(self, folder: StrPath, overwrite: bool = False) -> Path:
        """Write the model as a folder that `lmtrain.load` opens, as do transformers or Kronos for their kinds.

        Args:
            folder: Where to write. It is made if it is missing.
            overwrite: Whether to write into a folder that is not empty.

        Returns:
            The folder.

        Example:
            >>> lmtrain.load("runs/plays").export("my_model")
        """
        folder = user_path(folder)
        if folder.suffix.lower() == ".gguf":
            raise UserError(f"A {self.kind} model has no GGUF form. Name a folder.")
        with sole_writer(folder):
            check_export_folder(folder, overwrite, "Name a new folder, or pass --overwrite (overwrite=True in Python).")
            with atomic_folder(folder, "config.json", _OPTIONAL_FILES) as temporary:
                record = self.record()
                if self.own_code:  # another tool would take it for the built-in network
                    self._save_variant(temporary)
                    record |= self.vocabulary_record()
                else:
                    self.save_network(temporary)
                record = without_paths(record)
                write_json(temporary / RECORD_FILE, record)
                write_text(temporary / CARD_FILE, model_card(record))
        return folder

    def save_network(self, folder: Path) -> None:
        """Write the weights and `config.json` of an export."""
        self._save_plainly(folder, self.network)

    def _save_variant(self, folder: Path) -> None:
        networks = {"network": self.network} | {name: part.network for name, part in self.parts.items()}
        self._save_plainly(folder, torch.nn.ModuleDict(networks))
        if self.fitted_tensors():
            write_safetensors(folder / FITTED_FILE, self.fitted_tensors())

    def _save_plainly(self, folder: Path, network: torch.nn.Module) -> None:
        # safetensors refuses weights that share memory, as tied ones do.
        weights = {name: weight.clone().contiguous() for name, weight in network.state_dict().items()}
        write_safetensors(folder / WEIGHTS_FILE, weights)
        write_json(folder / "config.json", self.network_config())

    def network_config(self) -> dict[str, Any]:
        return asdict(self.network.config)

    def record(self) -> dict[str, Any]:
        """Return the plain data that is stored beside the weights."""
        return {
            "kind": self.kind,
            "format_version": FORMAT_VERSION,
            "model": self.network_config(),
            "data": self.data,
            "outcome": self.outcome,
            "own_code": self.own_code,
        }

    def vocabulary_record(self) -> dict[str, Any]:
        """Return what else `from_record` needs. A checkpoint holds it, and an export has files for it."""
        return {}

    def fitted_tensors(self) -> dict[str, torch.Tensor]:
        """Return the tensors that are stored beside the network. `from_record` finds them under `fitted`."""
        return {}

    @property
    def own_code(self) -> dict[str, Any] | None:
        """The user's classes that make this a variant of the built-in network, or None."""
        return own_code.record_of(self.network)

    @property
    def sizes(self) -> dict[str, Any]:
        """The `model.` settings that a fine-tune takes from this model."""
        return self.network.config.sizes

    @property
    def is_foreign(self) -> bool:
        """Whether another tool trained these weights, so that there is no record of their data."""
        return "fingerprint" not in self.data

    @property
    def is_pretrained(self) -> bool:
        """Whether another tool trained these weights, or those that they were fine-tuned from."""
        return self.is_foreign or self.data.get("pretrained", False)

    @property
    def parts(self) -> Mapping[str, "TrainedModel"]:
        """The models that this one builds on, by the names of its task's stages."""
        return {}

    def with_part(self, name: str, part: Any) -> Self:
        """Return this model on top of another part. Only a task with stages has to write this."""
        raise NotImplementedError

    def reread_data(self, read: Callable[[], Data], fingerprint: Callable[[Data], str]) -> Data:
        """Read the training data again, and refuse it if it has changed since training."""
        if self.is_foreign:
            raise UserError("This model has no record of its training data. Name a file to evaluate it on.")
        try:
            found = read()
        except UserError as error:
            raise UserError(f"The training data cannot be read again, so name a file to evaluate on. {error}") from None
        if fingerprint(found) != self.data["fingerprint"]:
            raise UserError("The data has changed since this model was trained. Name a file to evaluate it on.")
        return found


def _under(part: str, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix(f"{part}."): weight for name, weight in weights.items() if name.startswith(f"{part}.")}


def check_export_folder(folder: Path, overwrite: bool = False, remedy: str = "") -> None:
    if (folder / BEST_CHECKPOINT).exists():
        raise UserError(f"{folder} is a run folder, whose checkpoint would hide the export. Name another folder.")
    if not overwrite and folder.is_dir() and not is_empty(folder):
        raise UserError(f"{folder} is not empty. {remedy}")


def scored_on(metrics: dict[str, Any], given_data: str) -> str:
    """Name the `split` that `evaluate` scored. `given_data` is the phrase for a user's file, such as "this text"."""
    return {"file": given_data, "val": "the validation split", "test": "the test split"}[metrics["split"]]


def locate(model: StrPath, check: Callable[[Path], None] = lambda folder: None) -> Path:
    """Find the checkpoint file or model folder for a run folder, a checkpoint, an exported folder or a hub name.

    `check` may refuse a hub's model by its settings, before its weights are downloaded.
    """
    path = user_path(model)
    if (path / BEST_CHECKPOINT).is_file():
        return path / BEST_CHECKPOINT
    if path.is_file() or (path / "config.json").is_file():
        return path
    if (path / BEST_MODEL / "config.json").is_file():  # a run whose checkpoints were cleared away
        return path / BEST_MODEL
    if path.is_dir():
        raise UserError(f"{path} holds neither {BEST_CHECKPOINT} nor config.json. {_WHAT_TO_NAME}")
    if hub.is_hub_name(str(model)) and not (len(path.parts) > 1 and Path(path.parts[0]).exists()):
        return hub.download(str(model), check)
    raise UserError(f"There is no model at {path}. {_WHAT_TO_NAME}")


def read_checkpoint(path: Path, remedy: str = _WHAT_TO_NAME) -> dict[str, Any]:
    """Read a checkpoint as plain data and tensors, after checking its checksums and its format version."""
    try:
        with path.open("rb") as file:  # opened once, as a run may replace it meanwhile
            damaged = zipfile.ZipFile(file).testzip()  # torch writes checksums, and does not read them
            if damaged:
                raise zipfile.BadZipFile(damaged)
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise UserError(f"{path} is missing. {remedy}") from None
    except PermissionError:
        raise UserError(f"Cannot read {path}. Check its permissions.") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{path} is damaged, or is not an lmtrain checkpoint. {remedy}") from error
    check_version(checkpoint, path)
    return upgrade(checkpoint, path)


def read_versioned(path: Path) -> dict[str, Any]:
    """Read one of our JSON files in today's format, and refuse a newer one. A missing file gives an empty dict."""
    if not path.exists():
        return {}
    content = read_json(path)
    check_version(content, path)
    if path.name == RECORD_FILE:  # it gets the whole paths of its data back, if this machine wrote it
        content = with_paths(content)
    return upgrade(content, path)


def read_record(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / RECORD_FILE)


def check_version(stored: Any, path: StrPath) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so lmtrain did not write it. Name a file that lmtrain wrote.")
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this lmtrain reads up to {FORMAT_VERSION}. Upgrade lmtrain.")

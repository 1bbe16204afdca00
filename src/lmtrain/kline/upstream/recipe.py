"""Upstream Kronos's fine-tuning YAML, as the overrides of our two classic experiments."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch

from lmtrain.core.settings import (
    Count,
    Natural,
    NonNegative,
    Positive,
    Share,
    ShareBelowOne,
    build,
    checked,
    flatten,
    parameters,
)
from lmtrain.core.stored import BEST_MODEL
from lmtrain.errors import UserError, suggestion
from lmtrain.files.paths import user_path
from lmtrain.files.writing import read_yaml
from lmtrain.kline.candles import Hints, read
from lmtrain.kline.splits import longest_symbol
from lmtrain.kline.upstream import folders

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Data:
    data_path: str | None = None
    lookback_window: Count = 512
    predict_window: Natural = 48
    clip: Positive = 5.0
    train_ratio: Share = 0.9
    val_ratio: Share = 0.1
    test_ratio: Share | None = None


@dataclass(frozen=True)
class _Training:
    epochs: Count = 30
    tokenizer_epochs: Count | None = None
    basemodel_epochs: Count | None = None
    batch_size: Count = 160
    log_interval: Count = 50
    num_workers: Natural = 6
    seed: Natural = 100
    tokenizer_learning_rate: Positive = 2e-4
    predictor_learning_rate: Positive = 4e-5
    adam_beta1: ShareBelowOne = 0.9
    adam_beta2: ShareBelowOne = 0.95
    adam_weight_decay: NonNegative = 0.1
    accumulation_steps: Count = 1


@dataclass(frozen=True)
class _Paths:
    pretrained_tokenizer: str = ""
    pretrained_predictor: str = ""
    exp_name: str = "default_experiment"
    base_path: str = ""
    base_save_path: str = ""
    finetuned_tokenizer: str = ""
    tokenizer_save_name: str = "tokenizer"
    basemodel_save_name: str = "basemodel"


@dataclass(frozen=True)
class _Experiment:
    train_tokenizer: bool = True
    train_basemodel: bool = True
    skip_existing: bool = False
    pre_trained: bool = True
    pre_trained_tokenizer: bool | None = None
    pre_trained_predictor: bool | None = None


@dataclass(frozen=True)
class _Device:
    use_cuda: bool = True
    device_id: Natural = 0


_IGNORED = {
    "data.max_context": "upstream's training ignores it too; forecast takes --context",
    "experiment.name": "a label",
    "experiment.description": "a label",
    "experiment.use_comet": "runs are charted in TensorBoard",
    "distributed.use_ddp": "add trainer.devices=N to the command",
    "distributed.backend": "it follows from the device",
}


@dataclass(frozen=True)
class KronosYaml:
    """Upstream's YAML, by section. A key that is left out, or left empty, has upstream's default."""

    data: _Data
    training: _Training
    model_paths: _Paths
    experiment: _Experiment
    device: _Device

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_yaml(path, "Name one of upstream's fine-tuning YAML files.")
        given = {str(name): value for name, value in flatten(content if isinstance(content, dict) else {}).items()}
        sections = {}
        known: set[str] = set()
        for section, kind in parameters(cls).items():
            names = {name: f"{section}.{name}" for name in parameters(kind)}
            values = {name: given[key] for name, key in names.items() if given.get(key) not in (None, "")}
            sections[section] = kind(**checked(kind, values, f"{section}."))
            known |= {section, *names.values()}
        if not sections["data"].data_path:
            raise UserError(f"{path} has no data.data_path. Set it to a file of candles.")
        for name in given:
            if name in _IGNORED:
                log.warning(f"Ignored {name}: {_IGNORED[name]}.")
            elif name not in known:
                log.warning(f"Ignored {name}: no such key.{suggestion(name, known)}")
        return cls(**sections)

    def folder(self, stage: str) -> Path:
        """Return the run folder of the stage `tokenizer` or `basemodel`."""
        paths = self.model_paths
        base = self._expanded(paths.base_save_path) or Path(paths.base_path, paths.exp_name)
        return user_path(base) / getattr(paths, f"{stage}_save_name")

    def runs(self, typed: dict[str, str], is_unfinished: Callable[[Path], bool]) -> dict[str, dict[str, Any]]:
        """Return the settings of each experiment to train, in order. `typed` may say how to read the candles."""
        runs = {}
        if self._trains("tokenizer", is_unfinished):
            runs["kline_tokenizer_classic"] = self.tokenizer_settings()
        if self._trains("basemodel", is_unfinished):
            runs["kline_predictor_classic"] = self.predictor_settings(after_tokenizer=bool(runs))
        if not runs:
            return {}
        typed_data = {name.removeprefix("data."): text for name, text in typed.items() if name.startswith("data.")}
        hints = build(Hints, typed_data)
        candles = read(typed.get("data.path", str(self.data.data_path)), hints).candles
        shared = self.shared_settings(longest_symbol(candles))
        return {experiment: shared | settings for experiment, settings in runs.items()}

    def _trains(self, stage: str, is_unfinished: Callable[[Path], bool]) -> bool:
        folder = self.folder(stage)
        if (
            self.experiment.skip_existing
            and (folder / BEST_MODEL / "config.json").exists()
            and not is_unfinished(folder)
        ):
            log.info(f"Skipping the {stage}, which exists in {folder}")
            return False
        return getattr(self.experiment, f"train_{stage}")

    @property
    def finetuned_tokenizer(self) -> str:
        return self._expanded(self.model_paths.finetuned_tokenizer) or str(self.folder("tokenizer") / BEST_MODEL)

    def shared_settings(self, candles: int) -> dict[str, Any]:
        """Return the settings of both stages. `candles` is the length of the longest symbol."""
        data = self.data
        training = self.training
        val = min(data.val_ratio, 1 - data.train_ratio)
        test = max(0, round(1 - data.train_ratio - data.val_ratio, 9))
        if data.test_ratio is not None and abs(data.test_ratio - test) > 1e-6:
            log.warning("Ignored data.test_ratio: as in upstream, the test split is what the other two leave.")
        if val and 0 < test * candles < data.lookback_window + data.predict_window + 2:
            log.warning("The test split is too short for a window, so it joins the validation split.")
            val = val + test
            test = 0
        on_gpu = self.device.use_cuda and torch.cuda.is_available()
        return {
            "data.path": data.data_path,
            "data.lookback": data.lookback_window,
            "data.horizon": data.predict_window,
            "data.clip": data.clip,
            "data.val_ratio": round(val, 9),
            "data.test_ratio": test,
            "data.workers": training.num_workers,
            "seed": training.seed,
            "optim.weight_decay": training.adam_weight_decay,
            "trainer.log_every_n_steps": training.log_interval,
            "trainer.accelerator": "cuda" if on_gpu else "cpu",
            "trainer.devices": [self.device.device_id] if on_gpu else 1,
        }

    def tokenizer_settings(self) -> dict[str, Any]:
        training = self.training
        if training.batch_size % training.accumulation_steps:
            raise UserError(
                "training.accumulation_steps splits training.batch_size, and does not divide it. Change one."
            )
        config = folders.read_tokenizer_config(self._pretrained("tokenizer"))
        return self._start("tokenizer", config) | {
            "run_dir": str(self.folder("tokenizer")),
            "epochs": training.tokenizer_epochs or training.epochs,
            "optim.lr": training.tokenizer_learning_rate,
            "data.batch_size": training.batch_size // training.accumulation_steps,
            "trainer.accumulate_grad_batches": training.accumulation_steps,
        }

    def predictor_settings(self, after_tokenizer: bool) -> dict[str, Any]:
        """Return the predictor's own settings. `after_tokenizer` says whether that stage runs first."""
        training = self.training
        own = self.folder("tokenizer") / BEST_MODEL
        config, bits = folders.read_predictor_config(self._pretrained("predictor"))
        is_own = user_path(self.finetuned_tokenizer).resolve() in (own.resolve(), own.parent.resolve())
        is_to_come = after_tokenizer and is_own  # it is not written yet, and will have the pretrained one's sizes
        folder = self._pretrained("tokenizer") if is_to_come else _find("finetuned_tokenizer", self.finetuned_tokenizer)
        tokenizer = folders.read_tokenizer_config(folder)
        if (tokenizer.s1_bits, tokenizer.s2_bits) != bits:
            raise UserError(
                f"The tokenizer has {tokenizer.s1_bits} + {tokenizer.s2_bits} bits, and the predictor takes "
                f"{bits[0]} + {bits[1]}. Name a pair that belongs together in model_paths."
            )
        return self._start("predictor", config) | {
            "run_dir": str(self.folder("basemodel")),
            "tokenizer": self.finetuned_tokenizer,
            "epochs": training.basemodel_epochs or training.epochs,
            "model.learn_from": "window",
            "optim.lr": training.predictor_learning_rate,
            "optim.betas": [training.adam_beta1, training.adam_beta2],
            "data.batch_size": training.batch_size,
        }

    def _start(self, network: str, config: Any) -> dict[str, Any]:
        """Return the settings that take a pretrained folder's config, and its weights if they are asked for."""
        asked = getattr(self.experiment, f"pre_trained_{network}")
        settings = {f"model.{name}": value for name, value in (asdict(config) | config.sizes).items()}
        if asked is None:
            asked = self.experiment.pre_trained
        if asked:
            settings["init_from"] = getattr(self.model_paths, f"pretrained_{network}")
        return settings

    def _pretrained(self, network: str) -> Path:
        return _find(f"pretrained_{network}", getattr(self.model_paths, f"pretrained_{network}"))

    def _expanded(self, path: str) -> str:
        return path.replace("{exp_name}", self.model_paths.exp_name)


def _find(key: str, model: str) -> Path:
    if not model:
        raise UserError(f"model_paths.{key} is empty. Name a Kronos folder, which gives the sizes if nothing else.")
    try:
        return folders.find_folder(model)
    except UserError as error:
        raise UserError(f"model_paths.{key}: {error}") from None

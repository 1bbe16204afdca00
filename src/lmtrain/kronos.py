"""`lmtrain kronos CONFIG.yaml`: upstream's two stages of fine-tuning, as two runs."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from lmtrain.core.errors import UserError
from lmtrain.core.run_folder import Run
from lmtrain.core.settings import parameters
from lmtrain.kline.candles import Hints, read
from lmtrain.kline.kronos_yaml import KronosYaml
from lmtrain.kline.splits import longest_symbol
from lmtrain.overrides import quote
from lmtrain.run import compose_and_train

log = logging.getLogger(__name__)

_THEIR_NAMES = {
    "data.lookback": "data.lookback_window",
    "data.horizon": "data.predict_window",
    "run_dir": "model_paths.exp_name",
    "init_from": "model_paths.pretrained_*",
}


def train_from_yaml(path: Path, overrides: list[str]) -> list[Run]:
    """The overrides are ours, and go to both stages. Both are checked before either trains."""
    config, stages = KronosYaml.read(path), {}
    if config.trains("tokenizer"):
        stages["kline_tokenizer_classic"] = config.tokenizer_settings()
    if config.trains("basemodel"):
        stages["kline_predictor_classic"] = config.predictor_settings(after_tokenizer=bool(stages))
    if not stages:
        log.info("There is nothing to train.")
        return []

    typed = dict(override.partition("=")[::2] for override in overrides)
    hints = Hints(**{name: typed[f"data.{name}"] for name in parameters(Hints) if f"data.{name}" in typed})
    shared = config.shared_settings(
        longest_symbol(read(typed.get("data.path", str(config.data.data_path)), hints).candles)
    )
    try:
        return [
            compose_and_train([f"experiment={experiment}", *_as_overrides(shared | settings), *overrides])
            for experiment, settings in stages.items()
        ]
    except UserError as error:
        ours = rf"\b({'|'.join(map(re.escape, _THEIR_NAMES))})\b"
        raise UserError(re.sub(ours, lambda found: _THEIR_NAMES[found[0]], str(error))) from error.__cause__


def _as_overrides(settings: dict[str, Any]) -> list[str]:
    return [
        f"{name}={quote(value) if isinstance(value, str) else json.dumps(value)}" for name, value in settings.items()
    ]

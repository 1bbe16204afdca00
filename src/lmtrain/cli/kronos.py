"""`lmtrain kronos CONFIG.yaml`: upstream's two stages of fine-tuning, as two runs."""

import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lmtrain import load
from lmtrain.cli.common import app
from lmtrain.errors import UserError
from lmtrain.files.paths import user_path

if TYPE_CHECKING:
    from lmtrain.training.run_folder import Run

log = logging.getLogger(__name__)

_THEIR_NAMES = {
    "data.lookback": "data.lookback_window",
    "data.horizon": "data.predict_window",
    "run_dir": "model_paths.exp_name",
    "init_from": "model_paths.pretrained_*",
}


@app.command(epilog="Example: lmtrain kronos config.yaml trainer.devices=2")
def kronos(
    config: Path,
    overrides: Annotated[list[str] | None, typer.Argument(help="Our own settings, for both stages.")] = None,
) -> None:
    """Train a tokenizer and a predictor from upstream Kronos's fine-tuning YAML."""
    train_from_yaml(user_path(config), overrides or [])


def train_from_yaml(path: Path, overrides: list[str]) -> list["Run"]:
    """Check both stages, then train them. The overrides are in our own names, and go to both."""
    from lmtrain.config.overrides import as_override
    from lmtrain.core.stored import RUN_FILE
    from lmtrain.kline.upstream.recipe import KronosYaml
    from lmtrain.run import compose_and_train
    from lmtrain.training.run_folder import Run

    def is_unfinished(folder: Path) -> bool:
        return (folder / RUN_FILE).exists() and not Run(folder).is_complete

    typed = {}
    for override in overrides:
        name, _, value = override.partition("=")
        typed[name] = value
    runs = KronosYaml.read(path).runs(typed, is_unfinished)
    if not runs:
        log.info("There is nothing to train.")
    try:
        done = []
        for experiment, settings in runs.items():
            own = [as_override(name, value) for name, value in settings.items()]
            done.append(compose_and_train([f"experiment={experiment}", *own, *overrides]))
            if experiment == "kline_tokenizer_classic" and "init_from" in settings:
                # Upstream's predictors hold no tokenizer, so their own stage cannot tell that it has changed.
                load(done[-1]).report_changes_from(load(settings["init_from"]))
        return done
    except UserError as error:
        # The user wrote upstream's keys, so the message names those.
        ours = rf"\b({'|'.join(map(re.escape, _THEIR_NAMES))})\b"
        raise UserError(re.sub(ours, lambda found: _THEIR_NAMES[found[0]], str(error))) from error.__cause__

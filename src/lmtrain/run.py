"""`python -m lmtrain.run experiment=NAME [overrides]`: Hydra composes the YAML here, and only plain data leaves.

Lightning is imported late throughout, so that a wrong name is refused before it loads.
"""

if __name__ == "__main__":  # before the imports below, which take long enough to be interrupted
    from lmtrain import startup
    from lmtrain.errors import exit_quietly_on_ctrl_c

    exit_quietly_on_ctrl_c()
    startup.begin_command()

import argparse
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmtrain import startup
from lmtrain.config.overrides import (
    CONF,
    as_override,
    asks_for_sweep,
    choices,
    for_hydra,
    groups,
    quote,
    unknown_choice,
    use_config_dir,
)
from lmtrain.core.settings import flatten
from lmtrain.errors import UserError, exit_on_user_error, first_line
from lmtrain.files.output import prepare_standard_streams
from lmtrain.files.paths import StrPath
from lmtrain.training.processes import QUIET_TORCH

if TYPE_CHECKING:
    from lmtrain.config.settings import Origin, Request
    from lmtrain.training.run_folder import Run

_EXTRAS = ("joblib", "optuna", "submitit")  # each brings a plugin of Hydra's


def compose_and_train(overrides: list[str], config_dir: StrPath | None = None, data: Any = None) -> "Run":
    """Train one run from Python, on files or on `data` in memory."""
    began = time.monotonic()
    if asks_for_sweep(overrides):
        raise UserError("lmtrain.train trains one run. Start a sweep with python -m lmtrain.run -m.")
    folder = use_config_dir(config_dir) if config_dir else None
    search = [f"hydra.searchpath=[{quote(f'file://{folder}')}]"] if folder else []
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        request = _compose([*search, *for_hydra(overrides, folder)])
        if data is not None:
            request = _compose([*search, *for_hydra([*overrides, *_keep_table(data, request)], folder)])
    return _train(replace(request, began=began))


def _keep_table(data: Any, request: "Request") -> list[str]:
    """Have the task save data from memory, and return the overrides that name it."""
    from lmtrain.config.validation import find_task, validate_settings
    from lmtrain.core.settings import import_target

    if request.is_typed("data.path"):
        raise UserError("data= and data.path both say what to train on. Give one of them.")
    settings = import_target(find_task(request.values).data).keep_table(data, validate_settings(request)["data"])
    return [as_override(f"data.{name}", value) for name, value in settings.items()]


def _train(request: "Request") -> "Run":
    from lmtrain.training.train import launch

    run = launch(request)
    if run.summary:
        print(run.summary)
    return run


def _compose(overrides: list[str]) -> "Request":
    with _explain_hydra_errors():
        config = hydra.compose("config", overrides, return_hydra_config=True)
        return _to_request(config, config.hydra)


def _to_request(config: DictConfig, about: Any) -> "Request":
    """Convert a composed config. `about` is Hydra's own section of it."""
    experiment, debug = about.runtime.choices.experiment, about.runtime.choices.debug
    if not experiment:
        raise unknown_choice("experiment", None, choices("experiment"))
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    values: Any = OmegaConf.to_container(own, resolve=True)
    if about.run.dir != "." and not values.get("run_dir"):
        values["run_dir"] = about.run.dir

    from lmtrain.config.settings import Request, Section
    from lmtrain.config.trainer import with_max_time_as_minutes
    from lmtrain.config.validation import find_task

    folders = [Path(source.path) for source in about.runtime.config_sources if source.schema == "file"]
    config_dir = next((folder for folder in folders if folder not in (folders[0], CONF)), None)
    overrides: Any = OmegaConf.to_container(about.overrides)
    search = [override for override in overrides["hydra"] if override.startswith("hydra.searchpath")]
    stages = {
        stage.name: _compose([*search, f"experiment={stage.kind}", *([f"debug={debug}"] if debug else [])])
        for stage in find_task(values).stages
    }
    origins = _find_origins(about.job.config_name, search, overrides["task"], folders)
    chosen = {group: about.runtime.choices.get(group) for group in groups()}
    return with_max_time_as_minutes(Request(experiment, Section(values), origins, chosen, config_dir, stages))


def _find_origins(root: str, search: list[str], typed: list[str], folders: list[Path]) -> dict[str, "Origin"]:
    """Tell where each setting and each group's choice comes from, by reading the files in Hydra's order.

    The first of the folders is our conf/.
    """
    from lmtrain.config.settings import Origin

    origins = {}
    for entry in (
        GlobalHydra.instance().config_loader().compute_defaults_list(root, search + typed, RunMode.RUN).defaults
    ):
        name = str(entry.config_path).removesuffix(".yaml")
        file = next(filter(Path.is_file, (folder / f"{name}.yaml" for folder in folders)), None)
        if file is None or name.startswith("hydra/"):
            continue
        if name.startswith(("debug/", "sweep/")):
            origin = Origin.PRESET
        elif not file.is_relative_to(folders[0]):
            origin = Origin.USER
        else:
            origin = Origin.EXPERIMENT if name.startswith("experiment/") else Origin.DEFAULT
        content: Any = OmegaConf.to_container(OmegaConf.load(file))
        chosen = [group for choice in content.pop("defaults", []) if isinstance(choice, dict) for group in choice]
        settings = flatten(content, f"{entry.package}." if entry.package else "")
        for setting in (*settings, *(group.split()[-1].lstrip("/") for group in chosen)):
            origins[setting.removesuffix(".scratch").removesuffix(".fine_tune")] = origin
    return origins | {override.partition("=")[0].lstrip("+~"): Origin.TYPED for override in typed}


def _train_one(config: DictConfig) -> None:
    _train(replace(_to_request(config, HydraConfig.get()), began=startup.BEGAN))


def _sweep(arguments: list[str]) -> None:
    from lmtrain.training.sweep import Sweep

    sweep = Sweep.of(arguments)

    def job(config: DictConfig) -> float:
        about = HydraConfig.get()
        params = [f"{name}={values}" for name, values in (about.sweeper.get("params") or {}).items()]
        overrides = OmegaConf.to_container(about.overrides.task, resolve=False)
        return sweep.run_job(about.job.num, overrides, params, _compose)  # type: ignore[arg-type]

    with sweep.running():
        _run_hydra(job, ["--multirun", *sweep.for_hydra()])


def _run_hydra(task: Callable[[DictConfig], float | None], arguments: list[str]) -> None:
    sys.argv[1:] = arguments
    hydra.main(str(CONF), "config", version_base="1.3")(task)()


@contextmanager
def _explain_hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, wrong = str(error.missing_cfg_file).rpartition("/")
        extra = wrong.partition("_")[0]
        if group.startswith("hydra") and extra in _EXTRAS:
            command = shlex.join([sys.executable, "-m", "pip", "install", f"lmtrain[{extra}]"])
            raise UserError(f"This sweep needs {extra}. Run: {command}") from None
        if error.options:
            raise unknown_choice(group, wrong, list(error.options)) from None
        raise UserError(first_line(error)) from None
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read {error.override.lstrip('+')!r}. Write name=value, and quote the whole if it holds a space."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(str(error).replace("++", "").strip()) from None


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints errors in its own way
    os.environ |= QUIET_TORCH | os.environ
    prepare_standard_streams()
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--multirun", "-m", action="store_true")
    flags, arguments = parser.parse_known_args()
    with exit_on_user_error(), _explain_hydra_errors():
        folder = use_config_dir(flags.config_dir) if flags.config_dir else None
        if folder:
            arguments.insert(0, f"--config-dir={folder}")
        if asks_for_sweep(sys.argv[1:]):
            _sweep(for_hydra(arguments, folder, sweep=True))
        else:
            _run_hydra(_train_one, for_hydra(arguments, folder))


if __name__ == "__main__":
    main()

"""`python -m lmtrain.run experiment=NAME [overrides]`: the one place where Hydra's config is seen."""

import argparse
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmtrain.core.errors import UserError, exit_on_user_error, first_line
from lmtrain.core.logs import print_in_utf8
from lmtrain.core.processes import QUIET_TORCH
from lmtrain.overrides import CONF, admit, asks_for_sweep, choices, for_hydra, quote, typed_keys, unknown_choice

if TYPE_CHECKING:
    from lmtrain.core.files import StrPath
    from lmtrain.core.run_folder import Run
    from lmtrain.stages import Request

_EXTRAS = ("joblib", "optuna", "submitit")  # each brings a plugin of Hydra's

# Lightning is imported late throughout, so that a wrong name is refused before it loads.


def compose_and_train(overrides: list[str], config_dir: "StrPath | None" = None) -> "Run":
    if asks_for_sweep(overrides):
        raise UserError("lmtrain.train trains one run. Start a sweep with python -m lmtrain.run -m.")
    search = [f"hydra.searchpath=[{quote(f'file://{admit(config_dir)}')}]"] if config_dir else []
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        request = _compose([*search, *for_hydra(overrides)])
    return _train(request)


def _compose(overrides: list[str]) -> "Request":
    with _plain_errors():
        config = hydra.compose("config", overrides, return_hydra_config=True)
        return _request(config, config.hydra)


def _request(config: DictConfig, about: DictConfig) -> "Request":
    if not (experiment := about.runtime.choices.experiment):
        raise unknown_choice("experiment", None, choices("experiment"))
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    settings = {str(key): value for key, value in OmegaConf.to_container(own, resolve=True).items()}  # type: ignore[union-attr]

    from lmtrain.stages import Request

    request = Request(experiment, settings, typed_keys(about.overrides.task))
    if str(OmegaConf.select(config, "model._target_")).endswith("PredictorConfig"):
        debug = about.runtime.choices.debug
        request.first_stage = _compose(["experiment=kline_tokenizer", *([f"debug={debug}"] if debug else [])])
        if debug and "tokenizer_steps" not in request.typed:
            settings["tokenizer_steps"] = request.first_stage.settings["trainer"]["max_steps"]
    return request


def _train(request: "Request") -> "Run":
    from lmtrain.launch import launch

    run, summary = launch(request)
    if summary:
        print(summary)
    return run


def _one_run(config: DictConfig) -> float:
    run = _train(_request(config, HydraConfig.get()))  # type: ignore[arg-type]
    return run.metrics[run.results["monitor"]]


def _sweep(arguments: list[str]) -> None:
    from lmtrain.sweep import Sweep

    sweep = Sweep.of(arguments)

    def job(config: DictConfig) -> float:
        about = HydraConfig.get()
        params = [f"{name}={values}" for name, values in (about.sweeper.get("params") or {}).items()]
        overrides = OmegaConf.to_container(about.overrides.task, resolve=False)
        return sweep.run_job(about.job.num, overrides, params, _compose)  # type: ignore[arg-type]

    with sweep.running():
        _hand_to_hydra(job, ["--multirun", *sweep.for_hydra()])


def _hand_to_hydra(task: Callable[[DictConfig], float], arguments: list[str]) -> None:
    sys.argv[1:] = arguments
    hydra.main(str(CONF), "config", version_base="1.3")(task)()


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, wrong = str(error.missing_cfg_file).rpartition("/")
        if group.startswith("hydra") and (extra := wrong.partition("_")[0]) in _EXTRAS:
            command = shlex.join([sys.executable, "-m", "pip", "install", f"lmtrain[{extra}]"])
            raise UserError(f"This sweep needs {extra}. Run: {command}") from None
        raise (
            unknown_choice(group, wrong, list(error.options)) if error.options else UserError(first_line(error))
        ) from None
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read {error.override.lstrip('+')!r}. Write name=value, and quote the whole if it holds a space."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(str(error).replace("++", "").strip()) from None


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints errors in its own way
    os.environ |= QUIET_TORCH | os.environ
    print_in_utf8()
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--multirun", "-m", action="store_true")
    flags, arguments = parser.parse_known_args()
    with exit_on_user_error(), _plain_errors():
        if flags.config_dir:
            arguments.insert(0, f"--config-dir={admit(flags.config_dir)}")
        if asks_for_sweep(sys.argv[1:]):
            _sweep(for_hydra(arguments, sweep=True))
        else:
            _hand_to_hydra(_one_run, for_hydra(arguments))


if __name__ == "__main__":
    main()

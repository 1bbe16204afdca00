"""`python -m lmtrain.run experiment=NAME [overrides]`: the one place where Hydra's config is seen."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lmtrain.core.errors import UserError, exit_on_user_error, first_line
from lmtrain.core.logs import print_in_utf8
from lmtrain.overrides import CONF, choices, for_hydra, typed_keys, unknown_choice

if TYPE_CHECKING:
    from lmtrain.core.run_folder import Run


def compose_and_train(overrides: list[str]) -> "Run":
    with _plain_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = hydra.compose("config", for_hydra(overrides), return_hydra_config=True)
        return _train(config, config.hydra)


@hydra.main(str(CONF), "config", version_base="1.3")
def _job(config: DictConfig) -> float:
    run = _train(config, HydraConfig.get())  # type: ignore[arg-type]
    return run.metrics[run.results["monitor"]]


def _train(config: DictConfig, about: DictConfig) -> "Run":
    if not (experiment := about.runtime.choices.experiment):
        raise unknown_choice("experiment", None, choices("experiment"))
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    settings = {str(key): value for key, value in OmegaConf.to_container(own, resolve=True).items()}  # type: ignore[union-attr]
    if about.mode == hydra.types.RunMode.MULTIRUN and settings["run_dir"]:
        settings["run_dir"] = f"{settings['run_dir']}/{about.job.num}"

    from lmtrain.experiment import run_experiment  # late, so that a wrong name is refused before Lightning loads

    return run_experiment(experiment, settings, typed_keys(about.overrides.task))


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, wrong = str(error.missing_cfg_file).rpartition("/")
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
    print_in_utf8()
    with exit_on_user_error(), _plain_errors():
        sys.argv[1:] = for_hydra(sys.argv[1:], sweep=bool({"-m", "--multirun"} & set(sys.argv)))
        _job()


if __name__ == "__main__":
    main()

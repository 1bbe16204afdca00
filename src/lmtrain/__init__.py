"""Train small sequence models on your own data: `lmtrain.train(...)`, then `lmtrain.load(...)`."""

from typing import TYPE_CHECKING, Any

from lmtrain.errors import UserError, refuses_unknown_options

if TYPE_CHECKING:
    from lmtrain.files.paths import StrPath
    from lmtrain.training.run_folder import Run

__all__ = ["UserError", "load", "train"]

# Both functions import late, because torch and Lightning take seconds and `lmtrain --help` needs neither.


@refuses_unknown_options
def train(experiment: str, *overrides: str, data: Any = None, config_dir: "StrPath | None" = None) -> "Run":
    """Train an experiment to its end, or resume it, as `python -m lmtrain.run experiment=NAME` does.

    Args:
        experiment: The name of a YAML file in `conf/experiment/`, or in the `experiment/` folder of `config_dir`.
        overrides: Settings as they are typed on the command line, such as `"data.path=candles.csv"`.
        data: Candles in memory, in place of `data.path`, as any source that `lmtrain.kline.read_candles` takes.
        config_dir: A folder with your own experiments, and the Python files that they name.

    Returns:
        The run, with its `path`, `results` and `metrics`. It can be passed wherever a path can.

    Raises:
        UserError: If a setting or the data is wrong. The message names the cause and the remedy.

    Example:
        >>> run = lmtrain.train("kline_tokenizer", "data.path=candles.csv", "trainer.max_steps=500")
        >>> run.metrics["val/mse"]
    """
    from lmtrain.run import compose_and_train

    return compose_and_train([f"experiment={experiment}", *overrides], config_dir, data)


@refuses_unknown_options
def load(
    model: "StrPath",
    tokenizer: "StrPath | None" = None,
    *,
    config_dir: "StrPath | None" = None,
    device: Any = "auto",
    precision: str = "32-true",
) -> Any:
    """Open a trained model, without running any code from its files.

    Args:
        model: A run folder, a checkpoint, an exported folder or a name on the Hugging Face hub.
        tokenizer: The tokenizer for a Kronos predictor whose folder holds none, in any of the same forms.
        config_dir: For a model with code of your own, the folder of experiments and code that it was trained with.
        device: Where its methods run: `cpu`, `cuda`, `cuda:1` or `mps`. `auto` takes a CUDA GPU if there is one.
        precision: `32-true`, or for a model of text `bf16-mixed`, `16-mixed` or `auto`, the fastest on the device.

    Returns:
        The model. Every kind has `evaluate`, `describe` and `export`, and methods of its own, such as
        `forecast`, `generate` or `translate`.

    Raises:
        UserError: If there is no such model, or its files are damaged or come from a newer lmtrain.

    Example:
        >>> lmtrain.load("runs/plays").generate("ROMEO:")
    """
    from lmtrain.core.hardware import find_device
    from lmtrain.loading import load_model

    device = find_device(device)  # first, as opening may take a download
    loaded = load_model(model, config_dir, tokenizer=tokenizer)
    loaded.move(device, str(precision))
    return loaded

"""Train small sequence models on your own data: `lmtrain.train(...)`, then `lmtrain.load(...)`."""

from typing import TYPE_CHECKING, Any

from lmtrain.core.errors import UserError

if TYPE_CHECKING:
    from lmtrain.core.files import StrPath
    from lmtrain.core.run_folder import Run

__all__ = ["UserError", "load", "train"]

# Both import late, because torch and Lightning take seconds and `lmtrain --help` needs neither.


def train(experiment: str, *overrides: str, config_dir: "StrPath | None" = None) -> "Run":
    """Do what `python -m lmtrain.run experiment=NAME overrides...` does, and return the run."""
    from lmtrain.run import compose_and_train

    return compose_and_train([f"experiment={experiment}", *overrides], config_dir)


def load(model: "StrPath", tokenizer: "StrPath | None" = None) -> Any:
    """Open a run folder, a checkpoint, an exported folder or a hub name. The verbs depend on the model's kind.

    `tokenizer` is for a Kronos predictor whose folder holds none.
    """
    from lmtrain.loading import load_model

    return load_model(model, tokenizer)

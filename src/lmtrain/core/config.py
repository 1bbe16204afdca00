"""The base of a network's config."""

from typing import Any, ClassVar

from lmtrain.errors import UserError


class ModelConfig:
    """A frozen dataclass of a network's settings extends this. Its fields are the experiment's `model.` settings."""

    kind: ClassVar[str]  # the task's name in `lmtrain.tasks`
    training_only: ClassVar[tuple[str, ...]] = ()  # the settings that a fine-tune may change

    @property
    def sizes(self) -> dict[str, Any]:
        """The settings that a set of weights belongs to, with each default worked out."""
        return {name: value for name, value in vars(self).items() if name not in self.training_only}


def check_heads(width: int, heads: int) -> None:
    if width % (2 * heads):
        raise UserError(
            f"model.width={width} does not split into model.heads={heads} heads of an even size, "
            f"which rotary positions need. Use a multiple of {2 * heads}."
        )

"""The settings that say where a corpus comes from."""

from dataclasses import dataclass

from lmtrain.core.errors import UserError


@dataclass(eq=False)
class Origin:
    path: str | None = None
    val_path: str | None = None
    test_path: str | None = None
    hub: str | None = None
    subset: str | None = None
    split: str | None = None

    @property
    def held_out_paths(self) -> dict[str, str]:
        """Those that are given, by split."""
        return {split: path for split, path in (("val", self.val_path), ("test", self.test_path)) if path}

    def check_hub_settings(self) -> None:
        if (self.split or self.subset) and not self.hub:
            raise UserError("data.split and data.subset choose from a data.hub, and none is given. Leave them out.")

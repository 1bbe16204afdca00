"""The recipes of earlier releases, so that a run resumes on the one that it began with.

A folder `before_N` here holds the files of conf/ that `identity.REVISION` N changed, as they were until then.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import hydra
from hydra.core.global_hydra import GlobalHydra

from lmtrain.config.identity import REVISION
from lmtrain.config.overrides import CONF


@contextmanager
def composing_as_in(revision: int) -> Iterator[None]:
    """Have Hydra compose from conf/ as it was. A first stage, and a user's YAML that extends ours, then follow."""
    todays = GlobalHydra.instance().hydra
    assert todays is not None
    with TemporaryDirectory() as folder:
        layers = [CONF, *(Path(__file__).with_name(f"before_{change}") for change in range(REVISION, revision, -1))]
        for layer in layers:
            for file in layer.rglob("*.yaml"):  # one by one, for copytree would copy a read-only folder's mode
                copy = Path(folder, file.relative_to(layer))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        GlobalHydra.instance().clear()
        try:
            with hydra.initialize_config_dir(folder, version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().clear()
            GlobalHydra.instance().initialize(todays)

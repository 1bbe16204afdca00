"""The `lmtrain` command. Each file of this folder is imported, and adds its commands with `@app.command`.

A command imports its task inside the function, so that `lmtrain --help` does not wait for torch.
"""

import importlib
import pkgutil

from lmtrain.cli.common import app
from lmtrain.errors import exit_on_user_error
from lmtrain.files.output import prepare_standard_streams
from lmtrain.training import logs

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")


def main() -> None:
    prepare_standard_streams()
    with exit_on_user_error(), logs.captured():
        app(prog_name="lmtrain")

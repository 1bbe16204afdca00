"""Prints each dependency but torch at the lowest version that `pyproject.toml` allows, for `make test-lowest`."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    lowest = dict(re.match(r"([\w-]+)>=([\d.]+)", line).groups() for line in project["dependencies"])
    print(*(f"{name}=={version}" for name, version in lowest.items() if name != "torch"))

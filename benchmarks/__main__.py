"""python benchmarks [NAME [arguments]]: lists the benchmarks, or runs one. NAME --help gives its arguments."""

import ast
import subprocess
import sys
from pathlib import Path


def find_benchmarks() -> dict[str, str]:
    """Return each one's summary by its name. A file that only serves the others has no `main`."""
    trees = {file.stem: ast.parse(file.read_text("utf-8")) for file in sorted(Path(__file__).parent.glob("[!_]*.py"))}
    return {
        name: ast.get_docstring(tree).splitlines()[0]
        for name, tree in trees.items()
        if any(getattr(node, "name", None) == "main" for node in tree.body)
    }


if __name__ == "__main__":
    benchmarks, (name, *arguments) = find_benchmarks(), sys.argv[1:] or [None]
    if name in benchmarks:
        sys.exit(subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments]).returncode)
    print("\n".join(f"{name:18} {summary}" for name, summary in benchmarks.items()))
    sys.exit(None if name in (None, "-h", "--help") else f"There is no benchmark {name}. Name one of those.")

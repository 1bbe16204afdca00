from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
SMOKE = {
    "forecast": ["debug=smoke", "data.test_ratio=0.05"],
    "recursions": ["debug=smoke", "data.path={text}", "data.context=24"],
    "sweep": ["debug=smoke", "optim.lr=1e-2,3e-2", "data.path={candles}"],
    "translation": ["debug=smoke", "data.held_out_pairs=16"],
}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_ends_in_a_picture(path, text_file, candle_file):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source = f"SETTINGS = {[one.format(text=text_file, candles=candle_file) for one in SMOKE[path.stem]]}"
    NotebookClient(notebook, timeout=300).execute()
    assert "image/png" in notebook.cells[-1].outputs[-1].data

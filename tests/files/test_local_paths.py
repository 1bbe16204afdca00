from pathlib import Path

from lmtrain.core.exports import hidden, restored


def test_a_path_is_cut_under_any_key_and_a_word_is_not():
    folder = str(Path.cwd())
    data = {"hub": folder, "path": "/gone/a.csv", "labels": [folder], "prompt": "/no/such/file", "separator": "/"}
    record = {"data": data, "recipe": {"data": {"root": folder, "labels": [folder]}}, "outcome": {}}
    public, name = hidden(record), Path.cwd().name
    assert public["data"] == data | {"hub": name, "path": "a.csv"}
    assert public["recipe"] == {"data": {"root": name, "labels": [name]}}
    assert restored(public) == record

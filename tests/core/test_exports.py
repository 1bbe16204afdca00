from pathlib import Path

import lmtrain
from lmtrain.core.exports import model_card, with_paths, without_paths


def test_an_exports_card_has_its_data_settings_and_scores(trained):
    card = (lmtrain.load(trained).export("exported") / "README.md").read_text()
    assert card == (trained.path / "best_model/README.md").read_text()
    for fact in ("    path: acme.csv\n", "    width: 32\n", f"    test/mse: {trained.metrics['test/mse']:.5g}\n"):
        assert fact in card


def test_a_users_text_stays_in_a_code_block():
    card = model_card({"kind": "seq2seq", "outcome": {}, "model": {}, "data": {"path": "a\n\n# <b>bold.csv"}})
    assert [line.startswith("    ") for line in card.splitlines() if "<b>" in line] == [True]


def test_a_path_is_cut_under_any_key_and_a_word_is_not():
    folder = str(Path.cwd())
    data = {"hub": folder, "path": "/gone/a.csv", "labels": [folder], "prompt": "/no/such/file", "separator": "/"}
    record = {"data": data, "recipe": {"data": {"root": folder, "labels": [folder]}}, "outcome": {}}
    public, name = without_paths(record), Path.cwd().name
    assert public["data"] == data | {"hub": name, "path": "a.csv"}
    assert public["recipe"] == {"data": {"root": name, "labels": [name]}}
    assert with_paths(public) == record

import lmtrain
from lmtrain.core.exports import model_card


def test_an_exports_card_has_its_data_settings_and_scores(trained):
    card = (lmtrain.load(trained).export("exported") / "README.md").read_text()
    assert card == (trained.path / "best_model/README.md").read_text()
    for fact in ("    path: acme.csv\n", "    width: 32\n", f"    test/mse: {trained.metrics['test/mse']:.5g}\n"):
        assert fact in card


def test_a_users_text_stays_in_a_code_block():
    card = model_card({"kind": "seq2seq", "outcome": {}, "model": {}, "data": {"path": "a\n\n# <b>bold.csv"}})
    assert [line.startswith("    ") for line in card.splitlines() if "<b>" in line] == [True]

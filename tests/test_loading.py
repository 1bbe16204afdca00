import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from pandas.testing import assert_frame_equal
from samples import random_candles, train

import lmtrain
from lmtrain import UserError
from lmtrain.kline import KlineTokenizer

STORED = Path(__file__).parent / "stored/format1"


def test_every_stored_form_is_the_same_model(trained):
    model, candles = lmtrain.load(trained), random_candles(40)
    for form in (trained.path / "checkpoints/best.ckpt", trained.path / "best_model", model.export("exported")):
        loaded = lmtrain.load(form)
        assert_frame_equal(loaded.encode(candles), model.encode(candles))
        assert (loaded.spec.length, loaded.data["test_start"]) == (16, "2020-02-05 10:00:00")


def test_upstreams_folder_needs_no_record(test_data):
    model = lmtrain.load(test_data / "kronos/tokenizer")
    assert model.spec.length == 101
    assert model.evaluate(test_data / "data/xshg_600977_5min.csv")["windows"] == 2400
    with pytest.raises(UserError, match="Name a file"):
        model.evaluate()


def test_an_export_does_not_overwrite_unasked(trained, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        lmtrain.load(trained).export(tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"
    lmtrain.load(trained).export(tmp_path, overwrite=True)
    assert json.loads((tmp_path / "config.json").read_text())["d_model"] == 32


def test_a_run_opens_without_its_checkpoints_and_is_still_protected(candle_file):
    run = train(candle_file, "run")
    with pytest.raises(UserError, match="is a run folder"):
        lmtrain.load(run).export(run, overwrite=True)
    assert KlineTokenizer.from_pretrained(run).config.width == 16
    shutil.rmtree(run.path / "checkpoints")
    assert lmtrain.load(run).evaluate()["mse"] == pytest.approx(run.metrics["test/mse"], rel=1e-4)
    with pytest.raises(UserError, match="holds another run"):
        train(candle_file, "run", "seed=1")


def test_a_hub_name_is_downloaded_and_fine_tuned(trained, candle_file, monkeypatch):
    def snapshot_download(name, allow_patterns):
        if name != "owner/tokenizer":
            raise ConnectionError("no such repository")
        return trained.path / "best_model"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert train(candle_file, "run", "init_from=owner/tokenizer").results["parameters"] == trained.results["parameters"]
    with pytest.raises(UserError, match="hub did not give it: no such repository"):
        lmtrain.load("owner/other")
    with pytest.raises(UserError, match="There is no model at run/typo"):
        lmtrain.load("run/typo")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": Trap()}, "is damaged, or is not an lmtrain checkpoint"),
        ({"kind": "os:system"}, "of kind os:system"),
        ({"format_version": 99}, "Upgrade"),
        ({"format_version": None}, "lmtrain did not write it"),
        ({"state_dict": {}}, "lacks embed.weight"),
    ],
)
def test_a_foreign_checkpoint_is_refused_and_runs_nothing(trained, change, message):
    torch.save(torch.load(trained.last_checkpoint, weights_only=True) | change, "foreign.ckpt")
    with pytest.raises(UserError, match=message):
        lmtrain.load("foreign.ckpt")
    assert not Path("sprung").exists()


@pytest.mark.parametrize("kind", ["mor_lm", "seq2seq", "transformer_lm_classic", "transformer_mlm"])
def test_an_export_that_lost_its_record_is_refused_by_that_name(kind):
    folder = shutil.copytree(STORED / kind / "best_model", Path("export"))
    (folder / "lmtrain.json").unlink()
    with pytest.raises(UserError, match=r"has no lmtrain\.json"):
        lmtrain.load(folder)
    with pytest.raises(UserError, match="holds a model of another kind"):
        KlineTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["kline_tokenizer", "kline_predictor", "transformer_lm"])
def test_an_export_in_another_tools_format_opens_without_its_record_and_says_so(kind, caplog):
    folder = lmtrain.load(STORED / kind).export("export")
    for record in folder.rglob("lmtrain.json"):
        record.unlink()
    model = lmtrain.load(folder)
    assert (model.kind, len(model.parts)) == (kind, kind == "kline_predictor")
    assert "has lost its lmtrain.json" in caplog.text

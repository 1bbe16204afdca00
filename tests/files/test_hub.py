import json
import shutil
from pathlib import Path
from unittest import mock

import datasets
import huggingface_hub
import pytest
from huggingface_hub import errors
from texts import write

import lmtrain
from lmtrain import UserError
from lmtrain.files.hub import hub_dataset

ROWS = [f"row {number}" for number in range(300)]


@pytest.fixture(autouse=True)
def _local_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for shard in range(3):
        write(f"local/train-{shard}.jsonl", [json.dumps({"text": row}) for row in ROWS[100 * shard :][:100]])
    about = {"features": [{"name": "text", "dtype": "string"}], "splits": [{"name": "train", "num_examples": 300}]}
    write("local/README.md", f"---\ndataset_info: {json.dumps(about)}\n---\n")


def rows(split):
    return list(hub_dataset("local", None, split)["train"][1]["text"])


@pytest.mark.parametrize(
    ("split", "wanted"), [(":1%", ROWS[:3]), ("10%:45%", ROWS[30:135]), (":150", ROWS[:150]), ("5:-200", ROWS[5:100])]
)
def test_a_slice_is_streamed_and_stops_before_the_files_that_it_does_not_need(split, wanted):
    write("local/train-2.jsonl", "{ this would not parse")
    assert rows(f"train[{split}]") == wanted
    first, again = (hub_dataset("local", None, f"train[{split}]")["train"][1]._fingerprint for _ in range(2))
    assert first == again


def test_a_share_of_an_unknown_number_of_rows_takes_the_whole_and_says_so(caplog):
    Path("local/README.md").unlink()
    assert (rows("train[:7]"), caplog.text) == (ROWS[:7], "")
    assert rows("train[:10%]") == ROWS[:30]
    assert "does not say how many rows" in caplog.text


def test_a_dataset_of_several_configs_lists_them():
    configs = [{"config_name": name, "data_files": "train-0.jsonl"} for name in ("de-en", "fr-en")]
    write("local/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    with pytest.raises(UserError, match=r"'de-en', 'fr-en'.*data\.subset"):
        rows(None)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "It is gated. Accept its terms"),
        (errors.RepositoryNotFoundError, "nothing of that name. Check the spelling"),
        (errors.RevisionNotFoundError, "no such revision"),
    ],
)
def test_a_gated_and_a_mistyped_model_are_told_apart(monkeypatch, kind, message):
    error = kind("401 Client Error.\n\nMore", response=mock.Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(UserError, match=message):
        lmtrain.load("owner/model")


@pytest.mark.parametrize("run", ["predictor_run", "language_model"])
def test_an_export_names_no_folder_and_still_finds_its_data_on_this_machine(run, request, tmp_path, monkeypatch):
    model = lmtrain.load(run := request.getfixturevalue(run))
    for file in (*model.export("out").rglob("*.*"), *(run.path / "best_model").rglob("*.*")):
        assert tmp_path.parent.name.encode() + b"/" not in file.read_bytes(), file
    assert lmtrain.load("out").data == model.data
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine's"))
    assert lmtrain.load(shutil.move("out", "there")).data["path"] == Path(model.data["path"]).name

from pathlib import Path

import pytest
from own_code import train_mine, write_experiment

from lmtrain import UserError

CODE = """
    def with_paths(weights_path: str = "", table_dir: str | None = None, log_path: str = "") -> nn.Module:
        return network(4)

    class WithPaths(Spirals):
        def __init__(self, path: str = "", labels_path: str = "", tokenizer: str = "", seed: int = 0) -> None:
            super().__init__(100, 8, seed)
"""
YAML = "module: own.Classifier\nmodel: {_target_: own.with_paths}\ndata: {_target_: own.WithPaths}\nepochs: 0.1"


@pytest.fixture(autouse=True)
def _experiment():
    write_experiment(YAML, CODE, "spirals")


@pytest.mark.parametrize("setting", ["model.weights_path", "model.table_dir", "data.labels_path", "data.tokenizer"])
def test_a_path_of_the_users_own_tells_two_runs_apart(setting):
    first = train_mine(f"{setting}=a")
    assert train_mine(f"{setting}=b") != first
    with pytest.raises(UserError, match=f"{setting} was a and is now b"):
        train_mine(f"{setting}=b", f"run_dir={first}")


def test_a_file_counts_by_its_content():
    Path("a").write_text("1")
    first = train_mine("model.weights_path=a")
    Path("a").rename("moved")
    assert train_mine("model.weights_path=moved") == first
    Path("moved").write_text("2")
    assert train_mine("model.weights_path=moved") != first


def test_a_file_that_the_run_writes_does_not_keep_it_from_resuming():
    settings = ("model.log_path=log", "model.weights_path=made_later")
    Path("log").write_text("an earlier run's")
    run = train_mine(*settings)
    for steps in (3, 4):
        Path("log").write_text(str(steps)), Path("made_later").write_text(str(steps))
        assert train_mine(*settings, f"run_dir={run}", f"trainer.max_steps={steps}").results["step"] == steps


def test_a_path_that_is_null_leaves_the_run_id_alone():
    assert train_mine("model.table_dir=null") == train_mine()


def test_the_datas_fingerprint_still_stands_for_its_path():
    assert train_mine("data.path=a") == train_mine("data.path=b")


def test_a_folder_that_its_own_code_reads_counts_by_its_name():
    train_mine("model.table_dir=a", "run_dir=run")
    assert train_mine("model.table_dir=a", "run_dir=run", "trainer.max_steps=3").results["step"] == 3
    with pytest.raises(UserError, match="table_dir was a and is now b"):
        train_mine("model.table_dir=b", "run_dir=run", "trainer.max_steps=4")

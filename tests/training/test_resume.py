import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from breaks import LONGER, SETTINGS, assert_same, broken_at, crash, finish, start, wait_for
from samples import train, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lmtrain.core.upgrade import FORMAT_VERSION
from lmtrain.errors import Interrupted, UserError
from lmtrain.kline.tokenizer_module import TokenizerModule
from lmtrain.kline.windows import Windows
from lmtrain.training.run_folder import Run

RUN = Run(Path("run"))


@pytest.fixture(scope="module")
def unbroken(candle_file, tmp_path_factory):
    return train(candle_file, tmp_path_factory.mktemp("unbroken"), *SETTINGS)


def crash_at(micro_batch, candle_file, *overrides):
    with broken_at(micro_batch, crash), pytest.raises(RuntimeError, match="power cut"):
        train(candle_file, "run", *SETTINGS, *overrides)


def curve(run, tag):
    return [(event.step, event.value) for event in EventAccumulator(f"{run}/tensorboard").Reload().Scalars(tag)]


# In mid-accumulation, on a step that validates, and on the last step.
@pytest.mark.parametrize(("micro_batch", "number"), [(2, signal.SIGINT), (7, signal.SIGUSR1), (22, signal.SIGTERM)])
def test_a_signal_saves_and_the_same_command_ends_as_if_unbroken(candle_file, unbroken, micro_batch, number):
    handler = signal.getsignal(number)
    with broken_at(micro_batch, lambda: signal.raise_signal(number)), pytest.raises(Interrupted, match="same command"):
        train(candle_file, "run", *SETTINGS)
    assert (RUN.results["status"], RUN.results["step"]) == ("interrupted", micro_batch // 2 + 1)
    assert signal.getsignal(number) == handler
    assert_same(train(candle_file, "run", *SETTINGS), unbroken)


def test_ctrl_c_on_the_command_says_how_to_resume(candle_file):
    process = start(candle_file, "run", *LONGER)
    wait_for(RUN.path / "checkpoints/last.ckpt", process)
    os.killpg(process.pid, signal.SIGINT)
    errors = finish(process, 130)[1]
    assert errors.endswith(f"Interrupted at step {RUN.results['step']}. The same command continues the run in run\n")


@pytest.mark.parametrize("micro_batches", [[1], [11], [5, 13, 23]])
def test_crashes_change_nothing_and_leave_one_curve(candle_file, unbroken, micro_batches):
    for micro_batch in micro_batches:
        crash_at(micro_batch, candle_file)
    assert_same(train(candle_file, "run", *SETTINGS, "data.workers=1"), unbroken)
    for tag in ("train/loss", "val/mse", "optim/lr", "test/mse"):
        assert curve(RUN, tag) == curve(unbroken, tag)


def test_each_start_charts_in_one_file_of_a_later_second(candle_file):
    """Within a second, the names of TensorBoard's files can sort out of order."""
    for micro_batch in (1, 3):
        crash_at(micro_batch, candle_file)
    train(candle_file, "run", *SETTINGS)
    seconds = [path.name.split(".")[3] for path in (RUN.path / "tensorboard").iterdir()]
    assert len(seconds) == len({*seconds}) == 3


def test_a_crash_in_the_final_scoring_changes_nothing(candle_file, unbroken, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="power cut"):
        patch.setattr(TokenizerModule, "pictures", lambda *args: crash())
        train(candle_file, "run", *SETTINGS)
    assert_same(train(candle_file, "run", *SETTINGS), unbroken)


def test_real_signals_with_loader_workers_change_nothing(candle_file):
    """A terminal or SLURM signals the workers too. After `kill -9` they are orphans, and hold a copy of the lock."""
    process = start(candle_file, "run", *LONGER, "data.workers=2")
    wait_for(RUN.path / "checkpoints/last.ckpt", process)
    os.killpg(process.pid, signal.SIGTERM)
    assert "The same command continues the run in run" in finish(process, 130)[1]
    (RUN.path / "checkpoints/last.ckpt").unlink()

    process = start(candle_file, "run", *LONGER, "data.workers=2")
    wait_for(RUN.path / "checkpoints/last.ckpt", process)
    with pytest.raises(UserError, match="Another process is training"):
        train(candle_file, "run", *LONGER)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert not RUN.is_complete
    assert_same(train(candle_file, "run", *LONGER), train(candle_file, "unbroken", *LONGER))


def test_a_resume_reads_no_earlier_batch(candle_file, monkeypatch):
    crash_at(19, candle_file)
    sizes, cut = [], Windows.__getitem__
    monkeypatch.setattr(Windows, "__getitem__", lambda self, rows: sizes.append(len(rows)) or cut(self, rows))
    train(candle_file, "run", *SETTINGS)
    assert sizes.count(4) == 2 * (12 - 9)


def test_a_restart_clears_temporary_files_and_no_others(candle_file):
    crash_at(9, candle_file)
    left = [RUN.path / name for name in ("checkpoints/.last.ckpt.12.tmp", ".best_model.12.tmp/config.json", ".my.tmp")]
    for path in left:
        path.parent.mkdir(exist_ok=True)
        path.write_text("half")
    train(candle_file, "run", *SETTINGS)
    assert list(RUN.path.rglob("*.tmp")) == left[-1:]


@pytest.mark.parametrize("damage", [lambda data: data[:1000], lambda data: data[:9000] + b"\1" * 9000 + data[18000:]])
def test_a_damaged_last_checkpoint_is_named_with_a_remedy(candle_file, unbroken, damage):
    crash_at(13, candle_file)
    RUN.last_checkpoint.write_bytes(damage(RUN.last_checkpoint.read_bytes()))
    with pytest.raises(UserError, match=r"last.ckpt is damaged.*Delete it.*best.ckpt, at step 4"):
        train(candle_file, "run", *SETTINGS)
    RUN.last_checkpoint.unlink()
    assert_same(train(candle_file, "run", *SETTINGS), unbroken)


@pytest.mark.parametrize("schedule", ["hold_decay", "one_cycle"])
def test_a_larger_budget_extends_a_run_on_the_new_schedule(candle_file, schedule):
    settings = (*SETTINGS, f"schedule={schedule}")
    first = train(candle_file, "run", *settings, "trainer.max_steps=7").metrics
    extended, whole = (train(candle_file, name, *settings, "trainer.max_steps=20") for name in ("run", "whole"))
    assert (extended.results["status"], extended.results["step"]) == ("finished", 20)
    assert extended.metrics["val/mse"] < first["val/mse"]
    assert curve(extended, "optim/lr")[7:] == curve(whole, "optim/lr")[7:]
    assert [step for step, _ in curve(extended, "val/mse")] == [0, 4, 7, 8, 12, 16, 20]


def test_a_run_that_stopped_early_resumes_with_a_larger_budget_and_no_target(candle_file):
    train(candle_file, "run", "early_stopping.target=100")
    assert train(candle_file, "run", "trainer.max_steps=11").results["step"] == 11


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_steps=11", "trainer.max_steps was 12 and is now 11"),
        ("early_stopping.patience=1", "early_stopping.patience was None and is now 1"),
        ("data.batch_size=8", "data.batch_size times accumulation and devices was 8 and is now 16"),
        ("trainer.devices=9", "too few for 9 devices"),
        ("data.lookback=11", "data.lookback was 12 and is now 11"),
        ("optim.lr=0.5", "optim.lr was 0.013 and is now 0.5"),
    ],
)
def test_other_changes_are_refused_by_name(candle_file, unbroken, override, message):
    shutil.copytree(unbroken, "run")
    with pytest.raises(UserError, match=message):
        train(candle_file, "run", *SETTINGS, override)
    assert RUN.results == unbroken.results
    torch.testing.assert_close(weights(RUN), weights(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["run.json", "results.json"])
def test_a_newer_run_folder_is_refused(candle_file, unbroken, name):
    path = shutil.copytree(unbroken, RUN.path) / name
    path.write_text(path.read_text().replace(f'"format_version": {FORMAT_VERSION}', '"format_version": 99'))
    with pytest.raises(UserError, match=r"has format 99.*Upgrade"):
        train(candle_file, "run", *SETTINGS)

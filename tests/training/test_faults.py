import errno
import resource
import shlex
from pathlib import Path

import pytest
import safetensors.torch
import torch
from breaks import SETTINGS, assert_same, broken_at
from samples import DIVISIBLE, train, weights

import lmtrain
from lmtrain import UserError
from lmtrain.kline.tokenizer_module import TokenizerModule
from lmtrain.training import failures
from lmtrain.training.run_folder import Run

RUN = Run(Path("run"))


def spoil(monkeypatch, steps, how):
    losses = TokenizerModule.losses

    def spoilt(self, batch):
        terms = losses(self, batch)
        return terms | {"loss": how(terms["loss"])} if self.global_step + 1 in steps else terms

    monkeypatch.setattr(TokenizerModule, "losses", spoilt)


def nan_loss(loss):
    return loss * torch.nan


def infinite_loss_with_a_sound_gradient(loss):
    return loss + torch.inf


def sound_loss_with_an_infinite_gradient(loss):
    return loss + (loss - loss.detach()).sqrt()


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("how", [nan_loss, infinite_loss_with_a_sound_gradient, sound_loss_with_an_infinite_gradient])
def test_a_step_that_is_not_finite_leaves_weights_and_optimiser_alone(candle_file, monkeypatch, capsys, how, precision):
    settings = ("schedule=constant", f"trainer.precision={precision}", "trainer.accumulate_grad_batches=2")
    before = train(candle_file, "before", *settings, "trainer.max_steps=6")
    spoil(monkeypatch, {7, 8}, how)
    after = train(candle_file, "after", *settings, "trainer.max_steps=8")
    states = [torch.load(run.last_checkpoint)["optimizer_states"][0]["state"] for run in (before, after)]
    torch.testing.assert_close(weights(after), weights(before), rtol=0, atol=0)
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert after.results["skipped_steps"] == before.results["skipped_steps"] + 2
    assert "Steps skipped" in capsys.readouterr().out


def test_only_skipped_steps_in_a_row_stop_a_run(candle_file, monkeypatch):
    spoil(monkeypatch, {1, 2, 3, 4, *range(6, 20)}, sound_loss_with_an_infinite_gradient)
    with pytest.raises(UserError, match="at step 10, for 5 steps in a row, the gradient was not finite"):
        train(candle_file, "run", "trainer.max_steps=20")
    assert RUN.results["status"] == "failed"
    assert all(weight.isfinite().all() for weight in weights(RUN).values())


def test_out_of_memory_keeps_the_last_step_and_its_advice_works(candle_file):
    settings = (*DIVISIBLE, "trainer.max_steps=9", "trainer.accumulate_grad_batches=2")
    with broken_at(15, lambda: torch.empty(1 << 55)), pytest.raises(UserError, match="after step 7") as failure:
        train(candle_file, "run", *settings)
    advice = shlex.split(str(failure.value).partition("resume with ")[2])
    assert advice == ["data.batch_size=2", "trainer.accumulate_grad_batches=4", "run_dir=run"]
    assert (RUN.results["status"], torch.load(RUN.last_checkpoint)["global_step"]) == ("failed", 7)
    resumed, whole = train(candle_file, None, *settings, *advice), train(candle_file, "whole", *settings)
    torch.testing.assert_close(weights(resumed), weights(whole))


@pytest.mark.parametrize(
    ("sizes", "advice"),
    [
        ({"data.batch_size": 9}, "data.batch_size=3 trainer.accumulate_grad_batches=6 run_dir='my run'"),
        ({"data.batch_size": 512, "data.batch_tokens": 1000}, "=256 data.batch_tokens=500 trainer.accumulate"),
        ({"data.batch_size": 1}, "cannot be divided further"),
    ],
)
def test_the_advice_keeps_the_effective_batch(sizes, advice):
    assert advice in failures.memory_advice(sizes, 2, "my run")


def test_a_full_disk_spares_the_earlier_checkpoint(candle_file):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        fill = broken_at(11, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1])))
        with fill, pytest.raises(UserError, match=r"Cannot write run/checkpoints/last.ckpt: File too large"):
            train(candle_file, "run", *SETTINGS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (RUN.results["status"], torch.load(RUN.last_checkpoint)["global_step"]) == ("failed", 3)
    assert not list(RUN.path.rglob("*.tmp"))
    assert_same(train(candle_file, "run", *SETTINGS), train(candle_file, "whole", *SETTINGS))


def assert_exported(run):
    exported, best = (lmtrain.load(path).network.state_dict() for path in (run.path / "best_model", run))
    torch.testing.assert_close(exported, best, rtol=0, atol=0)


def test_a_run_is_complete_only_when_its_export_is(candle_file):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        fill = broken_at(0, lambda: patch.setattr(safetensors.torch, "save_file", no_space))
        with fill, pytest.raises(UserError, match=r"No space left.*same command"):
            train(candle_file, "run", *SETTINGS)
    assert RUN.results["status"] == "failed"
    with pytest.raises(UserError):  # it holds the untrained weights
        lmtrain.load("run/best_model")
    assert_same(train(candle_file, "run", *SETTINGS), train(candle_file, "whole", *SETTINGS))
    assert RUN.results["best_step"] > 0
    assert_exported(RUN)


def test_the_same_command_repairs_the_export_of_a_complete_run(candle_file):
    folder = train(candle_file, "run").path / "best_model"
    written = (folder / "model.safetensors").stat().st_ino
    train(candle_file, "run")
    assert (folder / "model.safetensors").stat().st_ino == written
    stale = lmtrain.load(RUN)
    stale.outcome = {}  # as in an export from before the end of the run
    next(stale.network.parameters()).data += 1
    for damage in (lambda: stale.export(folder, overwrite=True), (folder / "config.json").unlink):
        damage()
        assert_exported(train(candle_file, "run"))


def test_a_folder_that_cannot_be_made_is_refused(candle_file):
    Path("file").touch()
    with pytest.raises(UserError, match="Cannot use file/run as a run folder"):
        train(candle_file, "file/run")


@pytest.mark.parametrize("optim", ["muon", "adamw"])
@pytest.mark.parametrize("how", [nan_loss, infinite_loss_with_a_sound_gradient, sound_loss_with_an_infinite_gradient])
def test_as_on_a_gpu_steps_are_read_late_and_skipped_all_the_same(candle_file, monkeypatch, optim, how):
    settings = (
        f"optim={optim}",
        "trainer.max_steps=12",
        "trainer.log_every_n_steps=6",
        "eval_every=12",
        "checkpoint_every=12",
    )
    spoil(monkeypatch, {3, 8}, how)
    waiting, reads, step = train(candle_file, "waiting", *settings), set(), [0]
    training_step, item, tolist = TokenizerModule.training_step, torch.Tensor.item, torch.Tensor.tolist
    monkeypatch.setattr(TokenizerModule, "runs_ahead", True)
    monkeypatch.setattr(
        TokenizerModule, "training_step", lambda *args: step.append(args[2] + 1) or training_step(*args)
    )
    monkeypatch.setattr(torch.Tensor, "item", lambda tensor: reads.add(step[-1]) or item(tensor))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.add(step[-1]) or tolist(tensor))
    ahead = train(candle_file, "ahead", *settings)
    assert reads == {0, 1, 6, 12}
    assert ahead.results["skipped_steps"] == 2
    torch.testing.assert_close(weights(ahead), weights(waiting), atol=1e-5, rtol=1e-4)
    assert ahead.metrics == pytest.approx(waiting.metrics, rel=1e-3)


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("MPS backend out of memory (MPS allocated: 17.9 GB, other allocations: 384 KB)", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_each_devices_words_for_out_of_memory_are_known(message, is_memory):
    assert failures.is_out_of_memory(RuntimeError(message)) == is_memory


def test_files_that_are_open_elsewhere_as_on_windows_do_not_end_a_run(candle_file, monkeypatch, capsys):
    whole, replace, busy = train(candle_file, "whole"), Path.replace, ["last.ckpt"] * 3

    def unless_open(source, target):
        if target.name == "history.csv" or (target.name in busy and busy.pop()):
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unless_open)
    run = train(candle_file, "run")
    assert (run.metrics, busy) == (whole.metrics, [])
    assert capsys.readouterr().err.count("Cannot write run/history.csv: Access is denied") == 1

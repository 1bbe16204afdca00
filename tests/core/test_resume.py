import signal

import pytest
import torch
from samples import DIVISIBLE, command, smoke_overrides, train, weights

from lmtrain.core.errors import Interrupted, UserError
from lmtrain.core.run_folder import Run
from lmtrain.kline.tokenizer_module import TokenizerModule

SETTINGS = (
    "trainer.max_steps=12",
    "eval_every=4",
    "checkpoint_every=3",
    "model.dropout=0.1",
    "trainer.accumulate_grad_batches=2",
)


def assert_same(run, reference):
    for name in ("last", "best"):
        torch.testing.assert_close(weights(run, name), weights(reference, name), rtol=0, atol=0)
    assert run.metrics == reference.metrics
    assert (run.path / "history.csv").read_text() == (reference.path / "history.csv").read_text()


def break_at(patch, micro_batch, action):
    step = TokenizerModule.training_step

    def training_step(self, batch, batch_idx):
        if batch_idx == micro_batch:
            action()
        return step(self, batch, batch_idx)

    patch.setattr(TokenizerModule, "training_step", training_step)


def crash():
    raise RuntimeError("power cut")


@pytest.fixture(scope="module")
def unbroken(candle_file, tmp_path_factory):
    return train(candle_file, tmp_path_factory.mktemp("unbroken"), *SETTINGS)


# In mid-accumulation, on a step that validates, and on the last step.
@pytest.mark.parametrize(("micro_batch", "number"), [(2, signal.SIGINT), (7, signal.SIGTERM), (22, signal.SIGTERM)])
def test_a_signal_saves_and_the_same_command_ends_as_if_unbroken(
    candle_file, unbroken, monkeypatch, tmp_path, micro_batch, number
):
    handler = signal.getsignal(number)
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="same command"):
        break_at(patch, micro_batch, lambda: signal.raise_signal(number))
        train(candle_file, "run", *SETTINGS)
    results = Run(tmp_path / "run").results
    assert (results["status"], results["step"]) == ("interrupted", micro_batch // 2 + 1)
    assert signal.getsignal(number) == handler
    assert_same(train(candle_file, "run", *SETTINGS), unbroken)


@pytest.mark.parametrize("micro_batches", [[1], [9], [7, 13, 19]])
def test_crashes_change_nothing(candle_file, unbroken, monkeypatch, micro_batches):
    for micro_batch in micro_batches:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="power cut"):
            break_at(patch, micro_batch, crash)
            train(candle_file, "run", *SETTINGS)
    assert_same(train(candle_file, "run", *SETTINGS, "data.workers=1"), unbroken)


def test_a_damaged_last_checkpoint_is_named_with_a_way_on(candle_file, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        break_at(patch, 9, crash)
        train(candle_file, "run", *SETTINGS)
    (tmp_path / "run/checkpoints/last.ckpt").write_text("cut short")
    with pytest.raises(UserError, match=r"last.ckpt is damaged.*init_from"):
        train(candle_file, "run", *SETTINGS)


def test_two_ranks_match_one_and_keep_a_log_each(candle_file, tmp_path):
    overrides = smoke_overrides(candle_file, "两个, ranks", "trainer.devices=2", "data.batch_size=4", *DIVISIBLE)
    done = command("lmtrain.run", "experiment=kline_tokenizer", *overrides)
    assert done.returncode == 0, done.stderr
    two, one = Run(tmp_path / "两个, ranks"), train(candle_file, "one", "data.batch_size=8", *DIVISIBLE)
    torch.testing.assert_close(weights(two), weights(one))
    assert two.metrics == pytest.approx(one.metrics, rel=1e-3)
    assert done.stdout.count("Finished") == done.stderr.count("parameters") == 1
    assert "step 3" in (two.path / "train.rank1.log").read_text()

"""Ways to break a run, and to tell that it came to no harm."""

import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from samples import smoke_overrides, weights

from lmtrain.kline.tokenizer_module import TokenizerModule

SETTINGS = (
    "trainer.max_steps=12",
    "eval_every=4",
    "checkpoint_every=3",
    "model.dropout=0.1",
    "trainer.accumulate_grad_batches=2",
)
LONGER = (*SETTINGS, "trainer.max_steps=100", "eval_every=40")  # enough to be stopped from outside


def assert_same(run, reference):
    for name in ("last", "best"):
        torch.testing.assert_close(weights(run, name), weights(reference, name), rtol=0, atol=0)
    assert run.metrics == reference.metrics
    assert run.results["best_step"] == reference.results["best_step"]
    assert (run.path / "history.csv").read_text() == (reference.path / "history.csv").read_text()


@contextmanager
def broken_at(micro_batch, action, module=TokenizerModule):
    step = module.training_step

    def training_step(self, batch, batch_idx):
        if batch_idx == micro_batch:
            action()
        return step(self, batch, batch_idx)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "training_step", training_step)
        yield


def crash():
    raise RuntimeError("power cut")


def start(path, run_dir, *overrides, launcher=(), within=(), **options):
    arguments = ["-m", "lmtrain.run", "experiment=kline_tokenizer", *smoke_overrides(path, run_dir, *overrides)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [*within, sys.executable, *launcher, *arguments], **pipes, start_new_session=True, **options
    )


def finish(process, status=0):
    """Standard output and standard error, once every process that holds them has ended."""
    output, errors = process.communicate(timeout=200)
    assert process.returncode == status, errors
    assert status < 0 or "Traceback" not in errors  # a killed run's loader workers may complain as they end
    return output, errors


def wait_for(path, process, ready=lambda: True):
    while not (path.exists() and ready()):
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)

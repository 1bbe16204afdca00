import os
import subprocess
import sys
import time

import pytest
import torch
from samples import smoke_overrides

from lmtrain.training import contention

needs_two_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it takes Linux and two cores"
)
# A run whose load is made up: quiet throughout, or changing at every look.
RUN = """
import itertools, sys, lmtrain
from lmtrain.training import contention
counts, moves, move = itertools.cycle(eval(sys.argv[1])), [], contention._move_to
contention._LOOK_EVERY, contention.count_free = 0.05, lambda *load: next(counts)
contention._move_to = lambda cores: (moves.append(cores), move(cores))
lmtrain.train("kline_tokenizer", *sys.argv[2:])
assert bool(moves) == (sys.argv[1] != "[2]")
"""


@pytest.mark.parametrize(
    ("idle", "own", "cores", "free"),
    [(0, 2, 2, 2), (0.9, 1, 2, 2), (0, 1.3, 2, 1), (0, 1, 2, 1), (0, 0.2, 2, 1), (1, 5, 8, 6), (7.1, 1, 8, 8)],
)
def test_the_free_cores_are_those_that_are_idle_or_ours(idle, own, cores, free):
    assert contention.count_free(idle, own, cores) == free


@needs_two_cores
def test_the_process_has_all_its_cores_again_after_a_crowded_run(monkeypatch):
    monkeypatch.setattr(contention, "count_free", lambda *load: 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    cores, deadline = os.sched_getaffinity(0), time.monotonic() + 30
    with contention.sharing_cores():
        while len(os.sched_getaffinity(0)) > 1:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert os.sched_getaffinity(0) == cores


@needs_two_cores
@pytest.mark.slow
def test_the_weights_do_not_depend_on_the_load(candle_file):
    def weights(folder, counts):
        settings = smoke_overrides(candle_file, folder, "model.width=64", "data.batch_size=64", "trainer.max_steps=30")
        environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
        subprocess.run([sys.executable, "-c", RUN, counts, *settings], env=environment, check=True)
        return torch.load(f"{folder}/checkpoints/last.ckpt", weights_only=True)["state_dict"]

    torch.testing.assert_close(weights("crowded", "[1, 1, 2]"), weights("quiet", "[2]"), rtol=0, atol=0)

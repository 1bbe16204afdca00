"""`minutes=` and `dry_run=`, on a clock that only the run's own work moves."""

import shlex
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from breaks import assert_same, broken_at, crash
from omegaconf import OmegaConf
from own_code import EXAMPLES
from samples import train

import lmtrain
from lmtrain import UserError, tasks
from lmtrain.config.settings import Section
from lmtrain.core.data import TensorData
from lmtrain.core.module import TaskModule
from lmtrain.kline.predictor_module import PredictorModule
from lmtrain.training import speed
from lmtrain.training.rehearsal import seconds_a_step


class Clock:
    """A step takes a second, and a scored batch a fifth of one."""

    def __init__(self, patch):
        self.now, self.step, self.batch = 0.0, 1.0, 0.2
        patch.setattr(time, "monotonic", self.read)
        patch.setattr(speed, "training_flops_per_second", lambda trainer: 1e6 / self.step)
        for hook, cost in (("on_train_batch_start", "step"), ("on_validation_batch_start", "batch")):
            patch.setattr(TaskModule, hook, lambda *_, cost=cost: self.advance(getattr(self, cost)))

    def read(self):
        self.now += 1e-6
        return self.now

    def advance(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def spirals(*overrides):
    small = ("data.points=320", "eval_every=10", "checkpoint_every=10", "trainer.precision=32-true")
    return lmtrain.train("spirals", *small, *overrides, config_dir=EXAMPLES / "spirals")


def config(run):
    return OmegaConf.load(run.path / "config.yaml")


def width_by_flops(values, source):
    return {"model.width": int(values["flops"] ** 0.25 / 4), "epoch_limit": 8} if values["flops"] else {}


@pytest.fixture
def sized(monkeypatch):
    rule = replace(tasks.TASKS["custom"], defaults=f"{__name__}.width_by_flops")
    monkeypatch.setitem(tasks.TASKS, "custom", rule)


@pytest.mark.parametrize(("budget", "step"), [("minutes=1", 1), ("trainer.max_time=00:00:01:00", 3)])
def test_a_run_ends_on_time_with_its_rate_decayed(clock, budget, step):
    clock.step = step
    run = spirals(budget)
    assert 0.9 < clock.now / 60 <= 1
    assert run.results["step"] == config(run).trainer.max_steps > 40 / step
    assert torch.load(run.last_checkpoint)["optimizer_states"][0]["param_groups"][0]["lr"] == 0
    assert not list(run.path.glob(".rehearsal"))


def test_preparation_and_the_closing_work_count(clock, monkeypatch):
    monkeypatch.setattr(TaskModule, "start_from_data", lambda self: clock.advance(20))
    monkeypatch.setattr(TaskModule, "finish", lambda self, stop: clock.advance(8))
    spirals("minutes=1")
    assert 0.9 < clock.now / 60 <= 1


def test_a_time_that_preparation_uses_up_still_trains_and_says_so(clock, monkeypatch, capsys):
    monkeypatch.setattr(TaskModule, "start_from_data", lambda self: clock.advance(100))
    assert spirals("minutes=1").results["step"] in (11, 12)
    assert "minutes=1 is too short here" in capsys.readouterr().err


def test_another_budget_that_is_shorter_ends_the_run_first(clock):
    assert spirals("minutes=1", "trainer.max_steps=7").results["step"] == 7


def test_the_printed_settings_repeat_the_run(clock, sized):
    timed = spirals("minutes=0.5")
    printed = next(line for line in timed.summary.splitlines() if line.startswith("To repeat")).partition(": ")[2]
    assert "model.width=15" in printed  # of 15 s at a million FLOPs a second
    assert_same(spirals(*shlex.split(printed)), timed)


def test_the_same_command_resumes_exactly_on_a_machine_of_another_speed(clock, sized):
    whole = spirals("minutes=0.5", "run_dir=whole")
    with broken_at(15, crash, TaskModule), pytest.raises(RuntimeError, match="power cut"):
        spirals("minutes=0.5")
    clock.step = 5
    assert_same(spirals("minutes=0.5"), whole)
    assert len(list(Path("runs/spirals").iterdir())) == 1


@pytest.mark.parametrize("budget", ["minutes=2", "flops=1e9"])
def test_a_task_caps_the_steps_and_the_same_command_keeps_that(clock, sized, budget):
    assert [spirals(budget, "run_dir=run").results["step"] for _ in range(2)] == [32, 32]


def test_more_minutes_extend_a_run_and_fewer_are_refused(clock):
    first = spirals("minutes=0.5", "run_dir=run").results["step"]
    extended = spirals("minutes=1", "run_dir=run")
    assert extended.results["step"] > 1.8 * first
    assert "To repeat" not in extended.summary  # as one run of as many steps has another schedule
    assert 0.9 < clock.now / 60 <= 1
    with pytest.raises(UserError, match="holds a run of 1 minutes"):
        spirals("minutes=0.5", "run_dir=run")


@pytest.mark.slow
def test_a_stage_shares_the_time(clock, candle_file, monkeypatch):
    monkeypatch.setattr(PredictorModule, "finish", lambda self, stop: None)
    monkeypatch.setattr(PredictorModule, "time_finish", lambda self: 0.0)
    clock.step, clock.batch = 3, 0.01
    run = train(candle_file, "run", "minutes=1.5", "tokenizer_steps=4", experiment="kline_predictor")
    assert run.results["repeat"]["tokenizer_steps"] == 4
    assert 0.9 < clock.now / 90 <= 1


def test_the_final_scoring_takes_under_a_tenth_of_the_time(clock, monkeypatch):
    monkeypatch.setattr(TensorData.__init__, "__defaults__", (64,))  # its `val_limit`
    clock.batch = 0.5
    run = spirals("minutes=1", "data.points=5000")  # the 16 batches of its validation split would take 8 s
    assert "614 of 1,000 in val" in run.summary
    assert 0.9 < clock.now / 60 <= 1


def test_without_a_clock_scoring_takes_a_fifth_as_many_examples_as_training():
    settings = ("data.points=20000", "data.batch_size=1000", "trainer.max_steps=10")
    assert spirals(*settings).results["scored"] == {"val": [2000, 4000]}
    assert spirals(*settings, "score_limit=null", "run_dir=all").results["scored"] == {}


def test_a_dry_run_foretells_the_run_and_leaves_nothing(clock):
    report = spirals("trainer.max_steps=40", "dry_run=true").summary
    assert not list(Path().iterdir())
    assert "4,482 parameters" in report
    assert "40 steps of 64 examples, which is 10 passes" in report
    assert "max_steps: 40" in report
    began = clock.now
    spirals("trainer.max_steps=40")
    assert f"Expected time: {clock.now - began:.0f} s" in report


def test_a_wrong_max_time_is_refused():
    with pytest.raises(UserError, match="is not DD:HH:MM:SS"):
        spirals("trainer.max_time=90")


def test_the_pace_has_periodic_work_and_neither_warming_up_nor_a_busy_moment():
    seconds = [5.0] * 10 + [2.0 if step % 10 == 0 else 1.0 for step in range(140)]
    seconds[100] = 30
    marks = list(enumerate(pd.Series(seconds).cumsum()))
    assert seconds_a_step(marks) == pytest.approx(1.1, rel=0.01)
    assert seconds_a_step([(1, 9.0), (2, 11.0)]) == 2


def test_a_cpus_ranks_share_its_speed(monkeypatch):
    ticks = iter(range(1000))
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks))
    trainer = Section({"accelerator": "cpu", "devices": 1, "num_nodes": 1, "precision": "32-true"})
    one = speed.training_flops_per_second(trainer)
    assert speed.training_flops_per_second(trainer.updated({"devices": 2})) == one
    assert speed.training_flops_per_second(trainer.updated({"num_nodes": 2})) == 2 * one


@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", "bf16-mixed", 312e12),
        ("NVIDIA L40S", "bf16-mixed", 362e12),
        ("Tesla T4", "16-mixed", 65e12),
        ("Tesla T4", "32-true", None),
        ("NVIDIA T400", "16-mixed", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bf16-mixed", None),
    ],
)
def test_a_gpus_peak_is_known_by_its_whole_name(name, precision, peak):
    assert speed.peak_flops_per_second(name, precision) == peak

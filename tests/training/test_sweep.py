import json
import math
import os
import random
import signal
from pathlib import Path

import pandas as pd
import pytest
from breaks import LONGER, assert_same, finish, start, wait_for
from omegaconf import OmegaConf
from samples import command, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from lmtrain.training import ranking
from lmtrain.training.run_folder import Run
from lmtrain.training.sweep import job_name

ONE_STEP = "trainer.max_steps=1"


def table(folder="sweep"):
    return pd.read_csv(f"{folder}/sweep.csv")


def jobs(folder="sweep"):
    return {path.parent.name: Run(path.parent) for path in sorted(Path(folder).glob("*/results.json"))}


def test_bad_jobs_are_recorded_and_the_rest_are_ranked(candle_file):
    swept = ("-m", "optim=adamm,adam", "optim.lr=-1,1e-2", "seed=1,2")
    output, _ = finish(start(candle_file, "a,b", *swept), status=1)
    runs, best = jobs("a,b"), table("a,b").iloc[0]
    good = [runs.pop(f"optim=adam,optim.lr=0.01,seed={seed}") for seed in (1, 2)]
    assert [run.results["status"] for run in runs.values()] == ["failed"] * 6
    assert "greater than 0" in runs["optim=adam,optim.lr=-1,seed=2"].results["error"]
    scores = pd.Series([run.metrics["val/mse"] for run in good])
    assert (best["mean"], best["spread"]) == pytest.approx((scores.mean(), scores.std()))
    assert (best["rank"], best["seeds"], best["parameters"]) == (1, 2, good[0].results["parameters"])
    assert table("a,b")["status"].tolist() == ["finished", "failed", "failed", "failed"]
    assert f"{scores.mean():.4g}" in output
    assert "Did you mean adam?" in output

    events = EventAccumulator(str(good[0].path / "tensorboard")).Reload()
    content = events.PluginTagToContent(metadata.PLUGIN_NAME)
    shown = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG]).hparams
    assert (shown["optim"].string_value, shown["optim.lr"].number_value) == ("adam", 0.01)
    assert events.Scalars("best/mse")[-1].value == pytest.approx(scores[0])


@pytest.mark.slow
def test_the_same_command_skips_finished_jobs_and_continues_the_others(candle_file):
    swept = (*LONGER, "-m", "seed=1,2,3")
    process = start(candle_file, "sweep", *swept)
    wait_for(Path("sweep/seed=2/checkpoints/last.ckpt"), process)
    process.terminate()
    assert "continues the sweep in sweep" in finish(process, 130)[1]
    assert [run.results["status"] for run in jobs().values()] == ["finished", "interrupted"]
    written = jobs()["seed=1"].last_checkpoint.stat().st_mtime_ns

    assert finish(start(candle_file, "sweep", *swept))[1].count("Continuing from step") == 1
    assert jobs()["seed=1"].last_checkpoint.stat().st_mtime_ns == written
    assert table()["seeds"].tolist() == [3]
    assert_same(jobs()["seed=2"], train(candle_file, "alone", *LONGER, "seed=2"))

    before = jobs()["seed=2"].results
    assert "holds another run" in finish(start(candle_file, "sweep", *swept, "model.width=32"), 1)[0]
    assert jobs()["seed=2"].results == before


@pytest.mark.slow
def test_jobs_may_have_several_devices(candle_file):
    finish(start(candle_file, None, ONE_STEP, "-m", "trainer.devices=2", "optim.lr=1e-3,1e-2"))
    (folder,) = Path("runs/sweep").iterdir()
    assert table(folder)["optim.lr"].tolist() == [1e-2, 1e-3]
    for name, run in jobs(folder).items():
        assert f"optim.lr={OmegaConf.load(run.path / 'config.yaml').optim.lr}" == name
        assert (run.path / "train.rank1.log").read_text().count("Budget") == 1


@pytest.mark.slow
def test_the_preset_gives_both_models_the_same_flops(text_file):
    small = ("model.width=16", "model.heads=2", "data.context=24", "data.vocab_size=300", f"data.path={text_file}")
    done = command("lmtrain.run", "sweep=mor_vs_transformer", *small, "flops=5e8", "seed=0", "run_dir=sweep")
    assert done.returncode == 0, done.stderr
    steps = {name: run.results["step"] for name, run in jobs().items()}
    width, tokens, layers, hidden = 16, 24, 6, 32
    vocabulary = len(
        json.loads(Path("sweep/experiment=mor_lm/best_model/lmtrain.json").read_text())["data"]["token_counts"]
    )
    products = layers * (4 * width**2 + 3 * width * hidden + 2 * tokens * width) + width * vocabulary
    assert steps["experiment=transformer_lm"] == math.ceil(5e8 / (6 * products * tokens * 8))
    assert steps["experiment=mor_lm"] > steps["experiment=transformer_lm"]
    assert table()["metric"].tolist() == ["val/bits_per_byte"] * 2
    assert table()["mean"].is_monotonic_increasing


@pytest.mark.slow
def test_a_search_outlives_failed_trials_and_draws_the_same_ones_again(candle_file):
    search = (ONE_STEP, "sweep=optuna", "hydra.sweeper.n_trials=5", "hydra.sweeper.sampler.n_startup_trials=3")
    search += ("model.heads=2,3,5",)
    finish(start(candle_file, "sweep", *search), status=1)
    first = table()
    assert {*first["status"]} == {"finished", "failed"}
    assert first["optim.lr"].between(3e-4, 3e-2).sum() == 5
    assert OmegaConf.load("sweep/optimization_results.yaml").best_value == pytest.approx(first["mean"][0])
    assert "Budget" not in finish(start(candle_file, "sweep", *search), status=1)[1]
    pd.testing.assert_frame_equal(table(), first)


@pytest.mark.slow
def test_joblib_runs_jobs_side_by_side_and_ctrl_c_saves_them(candle_file):
    process = start(candle_file, "sweep", "sweep=joblib", "seed=1,2,3", "trainer.max_steps=9000")
    for seed in (1, 2):
        wait_for(Path(f"sweep/seed={seed}/checkpoints/last.ckpt"), process)
    os.killpg(process.pid, signal.SIGINT)
    finish(process, 130)
    assert [run.results["status"] for run in jobs().values()] == ["interrupted"] * 2


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
@pytest.mark.slow
def test_a_launcher_runs_good_jobs_beside_bad_ones(candle_file, launcher):
    finish(start(candle_file, "sweep", ONE_STEP, f"sweep={launcher}", "model.heads=3,2"), status=1)
    assert table()[["model.heads", "status"]].to_numpy().tolist() == [[2, "finished"], [3, "failed"]]


@pytest.mark.slow
def test_the_slurm_preset_submits_jobs_that_are_warned_before_their_time_is_up(candle_file, tmp_path):
    """This `sbatch` runs the script at once, and this `srun` runs its command."""
    variables = "SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_JOB_NUM_NODES=1"
    programs = {
        "sbatch": f'cp "$1" submitted.sh; {variables} bash submitted.sh > job.log 2>&1 & echo Submitted batch job 7',
        "srun": 'while [[ $1 != */python* ]]; do shift; done; exec "$@"',
    }
    for name, script in programs.items():
        Path(name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        Path(name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    finish(start(candle_file, "sweep", ONE_STEP, "sweep=submitit", env=environment))
    assert "--signal=USR2@120" in Path("submitted.sh").read_text()
    assert table()["status"].tolist() == ["finished"]


def test_a_missing_extra_is_named_with_its_install_command(candle_file):
    Path("hydra_plugins.py").write_text("__path__ = []")  # it hides those that are installed
    assert "-m pip install 'lmtrain[optuna]'" in finish(start(candle_file, "sweep", "sweep=optuna"), 1)[1]


def job(folder, score, headline="val/bleu", **settings):
    results = {"headline": headline, "headline_rises": headline == "val/bleu", "monitor": "val/loss"}
    results |= {"metrics": {"val/loss": len(folder), headline: score}, "parameters": 5, "train_seconds": 2.0}
    return {"folder": folder, "settings": settings} | results


def test_higher_bleu_ranks_first_and_other_metrics_rank_apart():
    seeds = [job("a", 10, x=1, seed=1), job("b", 30, x=1, seed=2)]
    rows = ranking.table([job("c", 3, "val/mse", x=4), *seeds, job("long", 25, x=2), job("d", 25, x=3)])
    assert [(row["rank"], row["x"], row["folder"]) for row in rows] == [
        (1, 3, "d"),
        (2, 2, "long"),
        (3, 1, "b"),
        (1, 4, "c"),
    ]


def test_a_setting_never_acts_as_a_formula():
    assert ranking.to_csv(ranking.table([job("a", 1, path="=cmd()", x=-1)])).splitlines()[1].startswith("1,'=cmd(),-1,")


def test_any_values_give_distinct_names_of_one_folder():
    rng = random.Random(0)
    values = {"".join(rng.choices(["/", "_", "..", "漢" * 40, " ", "a", "\0"], k=rng.randrange(6))) for _ in range(300)}
    for value in values:
        Path(job_name({"data.path": value})).mkdir()
    assert len(list(Path().iterdir())) == len(values)

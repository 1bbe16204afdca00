import os
import pty
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from own_code import train_mine, write_experiment
from samples import command, random_candles, save, smoke_overrides, train

import lmtrain
from lmtrain import UserError
from lmtrain.config.overrides import CONF, choices
from lmtrain.tasks import TASKS
from lmtrain.training.run_folder import Run


def test_a_run_speaks_plainly_and_its_next_command_works(tmp_path):
    done = command("lmtrain.run", "experiment=kline_tokenizer", "debug=smoke", "run_dir=my run")
    assert done.returncode == 0, done.stderr
    for fact in ("parameters", "precision", "8,506 candles", "step 0 ", "windows/s", "left"):
        assert fact in done.stderr
    for fact in ("passes over", "still improving", "repeating the previous candle", "Files: my run"):
        assert fact in done.stdout
    assert "\x1b" not in done.stderr
    assert "warn" not in done.stderr.lower()
    assert [path.name for path in tmp_path.iterdir()] == ["my run"]
    subprocess.run(shlex.split(done.stdout.partition("Next:")[2]), check=True)
    assert len((tmp_path / "tokens.csv").read_text().splitlines()) == 1 + 12_154


@pytest.mark.slow
def test_a_terminal_gets_a_bar(candle_file):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "lmtrain.run", "experiment=kline_tokenizer", *smoke_overrides(candle_file, "run")]
    with subprocess.Popen(line, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}) as process:
        shown = b""
        while b"Scoring" not in shown and b"Error" not in shown:
            shown += os.read(ours, 4096)
    assert process.returncode == 0
    assert "━" in shown.decode()
    assert "windows/s" in shown.decode()


@pytest.mark.parametrize("arguments", [[], ["experiment=kline_tokeniser"]])
def test_no_experiment_or_a_wrong_one_lists_them(arguments):
    done = command("lmtrain.run", *arguments)
    assert done.returncode == 1
    assert "  experiment=kline_tokenizer\n  experiment=kline_tokenizer_classic" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.widht=8", "no setting model.widht. Did you mean model.width?"),
        ("+model.widht=8", "Did you mean model.width?"),
        ("modle.width=8", "Did you mean model.width?"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("optim.learning_rate=0.1", "Did you mean optim.lr?"),
        ("max_steps=5", "Did you mean trainer.max_steps?"),
        ("trainer.max_step=5", "Did you mean trainer.max_steps?"),
        ("trainer.max_epochs=5", "Did you mean epochs?"),
        ("optimizer=adam", "Did you mean optim?"),
        ("experimnt=x", "Did you mean experiment?"),
        ("optim=adamm", "Did you mean adam?"),
        ("optim.lr=-1", "optim.lr=-1 is not allowed: input should be greater than 0"),
        ("optim.lr=nan", "finite"),
        ("optim.lr=fast", "valid number"),
        ("optim.betas=[0.9,1.5]", "less than 1"),
        ("model.dropout=1", "less than 1"),
        ("model.heads=3", "multiple of 6"),
        ("model.s1_bits=40", "less than or equal to 20"),
        ("data.batch_size=0", "greater than or equal to 1"),
        ("data.batch_size=true", "should be a number"),
        ("data.batch_size=2.5", "valid integer"),
        ("trainer.max_steps=0", "greater than or equal to 1"),
        ("trainer.max_steps=null", "no budget"),
        ("trainer.precision=fp8", "'bf16-mixed'"),
        ("trainer.strategy=nonsense", "'fsdp'"),
        ("trainer.strategy=fsdp", "is for language models"),
        ("trainer.profiler=nonsense", "Lightning refuses"),
        ("trainer.num_nodes=2", "needs a process on each machine"),
        ("sweep=optuna", "trains one run"),
        ("eval_every=0", "greater than or equal to 1"),
        ("seed=-1", "greater than or equal to 0"),
        ("compile=maybe", "'auto'"),
        ("early_stopping.patience=0", "greater than or equal to 1"),
        ("model.d_model=8", "no setting model.d_model.\nmodel takes: attention_dropout, beta"),
        ("trainer.min_epochs=3", "cannot be set"),
        ("+trainer.limit_val_batches=3", "Did you mean data.val_limit?"),
        ("trainer.fast_dev_run=true", "Did you mean debug=smoke?"),
        ("trainer.overfit_batches=1", "a Trainer of your own"),
        ("ckpt_path=last.ckpt", "name its folder in run_dir"),
        ("logger=csv", "Did you mean loggers=NAME?"),
        ("+callbacks=summary", "callbacks=model_summary"),
        ("trainer.deterministic=maybe", "valid boolean"),
        ("trainer=3", "trainer=default"),
        ("seed=1,2", "sweep"),
        ("seed", "Write name=value"),
        ("data=null", "data=kline"),
        ("early_stopping=3", "early_stopping is a section"),
        ("data.path=missing.csv", "There is no file missing.csv"),
        ("data.path=", "is empty"),
        ("init_from=missing", "There is no model at missing"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(candle_file, tmp_path, override, message):
    with pytest.raises(UserError) as refusal:
        train(candle_file, "run", override)
    assert message in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a b, c", "行情 (2024)=x", "it's [1]", "2024", "back\\slash", "~x", "${x}", "'q"])
def test_any_path_works(tmp_path, name):
    (tmp_path / name).mkdir()
    save(random_candles(), tmp_path / name / f"{name}.csv")
    run = train(f"{name}/{name}.csv", f"{name}/{name}", "trainer.max_steps=1")
    assert Run(tmp_path / name / name).is_complete
    assert lmtrain.load(run).evaluate()["windows"] == 45


def test_asking_for_a_gpu_that_is_not_there_is_refused(candle_file, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="needs a GPU"):
        train(candle_file, "run", "trainer.accelerator=cuda", "trainer.precision=auto")


def test_any_argument_of_lightnings_can_be_set(candle_file):
    run = train(candle_file, "run", "trainer.detect_anomaly=true", "trainer.max_steps=1")
    assert OmegaConf.load(run.path / "config.yaml").trainer.detect_anomaly is True


def test_hydras_and_the_trainers_habits(candle_file, capsys):
    write_experiment("defaults: [kline_tokenizer]\ntags: [first, try]\nhydra: {run: {dir: 'out/${seed}'}}")
    Path("configs/paths").mkdir()
    Path("configs/paths/here.yaml").write_text(f"# @package _global_\ndata: {{path: {candle_file}}}")
    settings = [one for one in smoke_overrides(candle_file, "run") if not one.startswith(("run_dir", "data.path"))]
    settings += ["+paths=here", "trainer.max_steps=2", "trainer.profiler=simple", "loggers=csv"]
    settings.append("+callbacks=[model_summary,lr_monitor,device_stats]")
    run = train_mine(*settings)
    shown = capsys.readouterr().err
    assert str(run) == "out/0"
    assert all(words in shown for words in ("FIT Profiler Report", "Trainable params", "acme.csv"))
    logged = OmegaConf.load(run.path / "csv/version_0/hparams.yaml")
    assert (logged.experiment, logged.tags, logged.model.width) == ("mine", ["first", "try"], 16)
    assert "val/mse" in (run.path / "csv/version_0/metrics.csv").read_text()
    assert train_mine(*settings, "tags=[other]", "hydra.run.dir=out/0").results == run.results


def test_help_gives_each_kind_an_example():
    template = OmegaConf.load(CONF / "config.yaml").hydra.help.template
    kinds = {name for name in choices("experiment") if name in TASKS and not name.endswith("_classic")}
    assert set(re.findall(r"experiment=(\w+) data", template)) == kinds


def test_the_classic_is_upstreams_recipe(tmp_path):
    path = save(random_candles(700), tmp_path / "a.csv")
    run = lmtrain.train("kline_tokenizer_classic", f"data.path={path}", "run_dir=run", "early_stopping.target=100")
    config, checkpoint = OmegaConf.load(run.path / "config.yaml"), torch.load(run.last_checkpoint, weights_only=True)
    (group,) = checkpoint["optimizer_states"][0]["param_groups"]
    assert run.results["parameters"] == 3_958_042
    assert (config.seed, config.data.batch_size, config.trainer.gradient_clip_val) == (42, 32, 2)
    assert (config.trainer.max_steps, config.eval_every) == (366, 13)  # 390 windows of 101
    assert (group["max_lr"], group["lr"], group["weight_decay"]) == pytest.approx((2e-4, 2e-5, 0.1))
    assert checkpoint["lr_schedulers"][0]["_schedule_phases"][0]["end_step"] == pytest.approx(0.03 * 366 - 1)
    assert (checkpoint["model"]["beta"], checkpoint["model"]["zeta"]) == (0.05, 0.05)

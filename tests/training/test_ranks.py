import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import torch
from breaks import LONGER, assert_same, finish, start, wait_for
from samples import DIVISIBLE, train, weights
from texts import train_text

import lmtrain
from lmtrain import UserError
from lmtrain.training.cluster import cluster_environment
from lmtrain.training.run_folder import Run

RUN = Run(Path("run"))
TWO_NODES = (*LONGER, "trainer.num_nodes=2")


@pytest.fixture(scope="module")
def unbroken(candle_file, tmp_path_factory):
    return train(candle_file, tmp_path_factory.mktemp("unbroken"), *LONGER, "trainer.devices=2")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def start_nodes(candle_file, variables):
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [start(candle_file, "run", *TWO_NODES, env=shared | variables(str(node))) for node in range(2)]


def children(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def test_two_ranks_match_one_and_only_the_first_speaks(candle_file):
    output, errors = finish(start(candle_file, "两个, ranks", "trainer.devices=2", "data.batch_size=4", *DIVISIBLE))
    two, one = Run(Path("两个, ranks")), train(candle_file, "one", "data.batch_size=8", *DIVISIBLE)
    torch.testing.assert_close(weights(two), weights(one))
    assert two.metrics == pytest.approx(one.metrics, rel=1e-3)
    assert output.count("Finished") == errors.count("parameters") == 1
    assert "step 3" in (two.path / "train.rank1.log").read_text()


@pytest.mark.slow
def test_ctrl_c_and_a_dead_rank_change_nothing(candle_file, unbroken):
    last = RUN.path / "checkpoints/last.ckpt"
    process = start(candle_file, "run", *LONGER, "trainer.devices=2")
    wait_for(last, process)
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process, 130)[1].count("same command") == 1
    assert RUN.results["status"] == "interrupted"

    process = start(candle_file, "run", *LONGER, "trainer.devices=2")
    saved = last.stat().st_mtime_ns
    wait_for(last, process, lambda: last.stat().st_mtime_ns > saved)
    os.kill(children(process)[1], signal.SIGKILL)
    assert "ended without warning (Killed)" in finish(process, 1)[1]
    assert RUN.results["status"] == "failed"
    assert_same(train(candle_file, "run", *LONGER, "trainer.devices=2"), unbroken)


@pytest.mark.slow
def test_two_nodes_resume_under_another_launcher_after_one_dies(candle_file, unbroken):
    first, second = start_nodes(candle_file, lambda node: {"NODE_RANK": node})
    wait_for(RUN.path / "checkpoints/last.ckpt", first)
    second.kill()
    finish(second, -signal.SIGKILL)
    assert "Another rank has failed" in finish(first, 1)[1]

    torchrun = ("-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    nodes = [start(candle_file, "run", *TWO_NODES, launcher=(*torchrun, f"--node-rank={node}")) for node in range(2)]
    (output, errors), (other_output, other_errors) = map(finish, nodes)
    assert "Finished" in output
    assert "Continuing from step" in errors
    assert not other_output
    assert "step" not in other_errors
    assert_same(RUN, unbroken)


@pytest.mark.slow
def test_slurms_warning_to_one_task_stops_all_and_one_device_resumes(candle_file):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "train", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1"}
    tasks = start_nodes(
        candle_file, lambda node: job | {"SLURM_PROCID": node, "SLURM_NODEID": node, "SLURM_LOCALID": "0"}
    )
    wait_for(RUN.path / "checkpoints/last.ckpt", tasks[0])
    tasks[1].send_signal(signal.SIGUSR1)
    for task in tasks:
        finish(task, 130)
    assert (RUN.results["status"], RUN.results["step"]) == (
        "interrupted",
        torch.load(RUN.last_checkpoint)["global_step"],
    )
    assert train(candle_file, "run", *LONGER).results["passes"] == pytest.approx(100 * 16 / 685)


@pytest.mark.slow
def test_another_number_of_devices_keeps_each_steps_examples(candle_file):
    settings = (*DIVISIBLE, "schedule=constant", "data.batch_size=5")
    train(candle_file, "run", *settings)
    train(candle_file, "run", *settings, "trainer.max_steps=6", "trainer.devices=2")
    whole = train(candle_file, "whole", *settings, "trainer.max_steps=6")
    torch.testing.assert_close(weights(RUN), weights(whole))


@pytest.mark.parametrize(("experiment", "optim"), [("transformer_lm", "adamw"), ("mor_lm", "muon")])
@pytest.mark.slow
def test_fsdp_trades_checkpoints_with_one_device_and_takes_the_same_steps(text_file, experiment, optim):
    settings = (f"optim={optim}", "optim.eps=1e-3", "schedule=constant", "trainer.max_steps=2")
    settings += ("model.choice_weight=0",) * (experiment == "mor_lm")
    one = train_text(experiment, text_file, "one", *settings)
    shutil.copytree(one, "run")
    sharded = ("trainer.devices=2", "trainer.strategy=fsdp", "trainer.max_steps=4")
    metrics = train_text(experiment, text_file, "run", *settings, *sharded).metrics
    for model in ("run", "run/best_model"):
        assert lmtrain.load(model).evaluate()["loss"] == pytest.approx(metrics["val/loss"], rel=1e-4)
    for folder in ("run", "one"):
        train_text(experiment, text_file, folder, *settings, "trainer.max_steps=6")
    torch.testing.assert_close(weights(RUN), weights(one), rtol=0, atol=1e-4 if optim == "adamw" else 3e-3)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, "devices=4 trainer.num_nodes=2"),
        ({"SLURM_NTASKS": "6", "SLURM_NTASKS_PER_NODE": "2"}, "devices=2 trainer.num_nodes=3"),
        ({"SLURM_NTASKS": "2"}, "--ntasks-per-node"),
    ],
)
def test_a_launcher_that_disagrees_with_the_settings_is_refused(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        cluster_environment({"devices": 2, "num_nodes": 1})


@pytest.fixture
def machines():
    """Two network namespaces with a cable between them, and the command that plugs it in or pulls it."""
    names = [f"lmtrain{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        if os.environ.get("LMTRAIN_TEST_ALL"):
            pytest.fail("This test needs iproute2, and the right to make network namespaces.")
        pytest.skip("network namespaces cannot be made here")

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            for line in (f"address add 10.77.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {line}")
        yield names, lambda state: ip(f"-n {names[1]} link set cable {state}")
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.slow
def test_a_cut_link_ends_both_machines_and_the_same_command_finishes_the_run(candle_file, unbroken, machines):
    names, set_cable = machines
    shared = {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "cable"}
    shared = os.environ | shared | {"LMTRAIN_RANK_TIMEOUT": "10"}

    def start_both():
        return [
            start(
                candle_file,
                "run",
                *TWO_NODES,
                env=shared | {"NODE_RANK": str(node)},
                within=("ip", "netns", "exec", name),
            )
            for node, name in enumerate(names)
        ]

    nodes = start_both()
    wait_for(RUN.path / "checkpoints/last.ckpt", nodes[0])
    set_cable("down")
    for node in nodes:
        assert "out of reach. The same command continues" in finish(node, 1)[1]
    set_cable("up")
    (_, errors), _ = map(finish, start_both())
    assert "Continuing from step" in errors
    assert_same(RUN, unbroken)

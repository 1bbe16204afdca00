"""Every experiment in bf16 and fp16, compiled and not; a resume; every verb; and speed beside the peers.

python checks/gpu_check.py [--kronos CHECKOUT] [--peak TFLOPS]

Without a GPU it runs at smoke size, and graphs are traced but not built. It ends with status 1 if anything failed.
"""

import argparse
import itertools
import multiprocessing
import os
import signal
import statistics
import string
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, nullcontext, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pandas as pd
import torch

import lmtrain
from lmtrain import cli
from lmtrain.config.overrides import choices
from lmtrain.core import hardware
from lmtrain.core.module import TaskModule
from lmtrain.errors import Interrupted
from lmtrain.kline import sample_path

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))  # it times its runs as they do
from timing import US, compare, matmul_limit, steps_beside, watch

ON_GPU = torch.cuda.is_available()
PRECISIONS = ("bf16-mixed", "16-mixed")
SHORT = ("trainer.max_steps=20", "data.val_limit=32") if ON_GPU else ("debug=smoke", "trainer.max_steps=2")
# Many runs share the GPU, so those that are sized to fill it get a smaller batch.
DATA = {
    "kline": ("data.path=candles.csv", "data.lookback=32", "data.horizon=2"),
    "transformer": ("data.path=words.txt", "data.cache_dir=cache", "data.vocab_size=512", "data.batch_size=4"),
    "seq2seq": ("data.path=pairs.tsv", "data.held_out_pairs=8"),
    "text": ("data.path=labelled.csv",),
}
DATA["transformer"] += () if ON_GPU else ("data.context=16", "data.val_ratio=0.02")
DATA["mor"] = DATA["transformer"]
VERBS = {
    "kline_forecaster": (
        "forecast candles.csv",
        "features candles.csv",
        "backtest",
        "update candles.csv -o updated_forecaster",
        "evaluate",
    ),
    "kline_predictor": ("forecast candles.csv", "features candles.csv", "update candles.csv -o updated_predictor"),
    "kline_tokenizer": ("encode candles.csv -o tokens.csv", "decode tokens.csv", "features candles.csv", "evaluate"),
    "transformer_lm": ("generate a --precision auto", "score words.txt", "evaluate", "export exported"),
    "mor_lm": ("generate a --max-tokens 20", "evaluate"),
    "transformer_mlm": ("fill a<mask>", "embed labelled.csv"),
    "text_classifier": ("classify labelled.csv", "embed labelled.csv", "evaluate"),
    "seq2seq": ("translate sources.txt --n-best 2", "evaluate"),
    "chat": ("chat hello --max-tokens 20",),
}


def made_up_lines(lines: int, words: int, length: int = 16) -> list[str]:
    rng = np.random.default_rng(0)
    spellings = ["".join(letters) for letters in rng.choice(list(string.ascii_lowercase), (words, 6))]
    return [" ".join(line) for line in rng.choice(spellings, (lines, length))]


def write_data() -> None:
    lines = made_up_lines(300, 40)
    pd.read_csv(sample_path(), nrows=500).to_csv("candles.csv", index=False)
    chat = '{{"messages": [{{"role": "user", "content": "{0}"}}, {{"role": "assistant", "content": "{0}"}}]}}'
    files = {
        "words.txt": made_up_lines(4000 if ON_GPU else 150, 40, 32),  # mor_lm_classic keeps lines of 30 tokens
        "sources.txt": lines[:3],
        "pairs.tsv": [f"{line[:27]}\t{line[26::-1]}" for line in lines],
        "labelled.csv": ["text,label", *(f"{line},{line < 'm'}" for line in lines)],
        "chats.jsonl": [chat.format(line[:27]) for line in lines],
    }
    for name, content in files.items():
        Path(name).write_text("\n".join(content) + "\n")


def train(experiment: str, run_dir: str, *overrides: str) -> "lmtrain.training.run_folder.Run":
    data = DATA[experiment.partition("_")[0]]
    with nullcontext() if ON_GPU else torch.compiler.set_stance(force_backend="eager"):
        return lmtrain.train(experiment, *SHORT, *data, *overrides, f"run_dir={run_dir}")


def one_run(experiment: str, precision: str, compiled: bool) -> str:
    # Each predictor would first train a tokenizer of its own.
    given = ["tokenizer=tokenizer"] * experiment.startswith("kline_predictor")
    results = train(
        experiment,
        f"{experiment}-{precision}-{compiled}",
        f"trainer.precision={precision}",
        f"compile={compiled}",
        *given,
    ).results
    return (
        f"{results['monitor']} {results['metrics'][results['monitor']]:.4f}, {results['skipped_steps']} steps skipped"
    )


def resume(precision: str) -> str:
    settings = (
        f"trainer.precision={precision}",
        "trainer.deterministic=true",
        "model.dropout=0.1",
        "trainer.max_steps=8",
    )
    step = TaskModule.training_step

    def stopped_midway(module: TaskModule, batch: object, number: int) -> torch.Tensor:
        if number == 4:
            signal.raise_signal(signal.SIGTERM)
        return step(module, batch, number)

    with mock.patch.object(TaskModule, "training_step", stopped_midway), suppress(Interrupted):
        train("kline_tokenizer", f"resumed-{precision}", *settings)
    runs = [train("kline_tokenizer", f"{name}-{precision}", *settings) for name in ("resumed", "unbroken")]
    assert "Continuing from step 5" in (runs[0].path / "train.log").read_text()
    torch.testing.assert_close(*(torch.load(run.last_checkpoint)["state_dict"] for run in runs), rtol=0, atol=0)
    return "the same weights as an unbroken run"


def verbs(kind: str) -> str:
    run = train("transformer_lm", kind, "data.path=chats.jsonl", "data.context=128").path if kind == "chat" else None
    for verb, *arguments in map(str.split, VERBS[kind]):
        line = ["lmtrain", verb, str(run or f"{kind}-{PRECISIONS[0]}-False"), *arguments]
        with mock.patch.object(sys, "argv", line):
            try:
                cli.main()
            except SystemExit as ending:
                assert not ending.code, f"{verb}: {ending.code}"
    return ", ".join(line.split()[0] for line in VERBS[kind])


def attempt(job: Callable[[], str]) -> tuple[bool, str]:
    try:
        with Path(os.devnull).open("w", encoding="utf-8") as quiet, redirect_stdout(quiet), redirect_stderr(quiet):
            return True, job()
    except Exception:
        return False, f"FAILED\n{traceback.format_exc()}"
    finally:
        torch.use_deterministic_algorithms(False)  # Lightning leaves it on
        torch.cuda.empty_cache()


def check_everything() -> int:
    """Return the number of failures."""
    # On a CPU, Lightning takes bf16 for fp16, so half of the grid would repeat the other half.
    ways = [*itertools.product(PRECISIONS, (False, True))] if ON_GPU else [*zip(PRECISIONS, (False, True), strict=True)]
    rounds = [
        [partial(first_stage), *(partial(resume, precision) for precision in PRECISIONS)],
        [partial(one_run, experiment, *way) for experiment in choices("experiment") for way in ways],
        [partial(verbs, kind) for kind in VERBS],
    ]
    workers, failures = min(os.cpu_count() or 1, 8), 0
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for jobs in rounds:
            for job, (passed, outcome) in zip(jobs, pool.map(attempt, jobs), strict=True):
                print(f"{job.func.__name__:12} {' '.join(map(str, job.args)):44} {outcome}", flush=True)
                failures += not passed
    return failures


def first_stage() -> str:
    bits = () if ON_GPU else ("model.s1_bits=4", "model.s2_bits=4")
    return f"{train('kline_tokenizer', 'tokenizer', *bits).results['step']} steps"


def transformers_step(module: TaskModule) -> dict[str, Callable]:
    """Transformers' Llama of our sizes, with fused AdamW and the same precision, compiled if we are."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config, device = module.network.config, module.device
    sizes = {"hidden_size": config.width, "num_hidden_layers": config.layers, "num_attention_heads": config.heads}
    sizes |= {"intermediate_size": config.sizes["ff_width"], "vocab_size": module.network.vocab_size}
    network = LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False)).to(device)
    forward, optimizer = (
        torch.compile(network) if ON_GPU else network,
        torch.optim.AdamW(network.parameters(), fused=True),
    )

    def step(batch: tuple) -> None:
        with torch.autocast(device.type, torch.bfloat16, hardware.has_fast_bf16(device.type)):
            loss = forward(batch.tokens, labels=batch.tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return {"transformers": step}


def utilisation(peak: float) -> None:
    """MFU as PaLM counts it: 6 FLOPs a weight and token, and the whole square of attention."""
    Path("many.txt").write_text("\n".join(made_up_lines(*((120_000, 100_000) if ON_GPU else (300, 40)))))
    settings = ["data.path=many.txt", "data.cache_dir=cache", "data.val_limit=8"]
    if ON_GPU:  # both networks must fit at once
        settings += [f"data.batch_size={max(1, min(32, torch.cuda.mem_get_info()[1] // 2**30 // 3))}"]
    else:
        settings += ["debug=smoke", "data.context=16"]
    steps = 40 if ON_GPU else 6
    run = watch("transformer_lm_gpu", *settings, steps=steps, peers=transformers_step)
    config, data = run.module.network.config, run.module.data
    weights = sum(weight.numel() for weight in run.module.network.parameters())
    for name, seconds in run.times.items():
        speed = data.batch_size * data.context / statistics.median(seconds[steps // 2 :])
        used = speed * (6 * weights + 12 * config.layers * config.width * data.context) / peak
        print(f"{name:14} {weights / 1e6:.3g}M weights: {speed:,.0f} tokens a second, MFU {used:.1%}")


def tokenizer_speed(kronos: Path | None) -> None:
    from speed_kline import Upstream

    settings = () if ON_GPU else ("debug=smoke",)
    peers = kronos and (lambda module: {"upstream": Upstream(kronos, 1000, module.device).step})
    times = steps_beside(peers, 60 if ON_GPU else 3, "kline_tokenizer_classic", *settings)
    print(f"kline_tokenizer_classic: {1 / statistics.median(times[US]):.3g} steps a second")
    if kronos:
        compare("a step of kline_tokenizer_classic, upstream's and ours", times["upstream"], times[US])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kronos", type=lambda path: Path(path).absolute(), help="a checkout of upstream Kronos")
    parser.add_argument(
        "--peak", type=float, default=989, help="the GPU's dense bf16 TFLOP/s; an H100 SXM's by default"
    )
    arguments, began = parser.parse_args(), time.monotonic()
    print(f"On {hardware.device_name(hardware.find_device('auto'))}, with torch {torch.__version__}")
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, chdir(folder):
        os.environ["XDG_CACHE_HOME"] = folder
        write_data()
        failures = check_everything()
        tokenizer_speed(arguments.kronos)
        utilisation(arguments.peak * 1e12 if ON_GPU else matmul_limit(torch.float32))
    print(f"{failures} failures, in {time.monotonic() - began:.0f} s")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

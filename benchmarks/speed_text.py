"""The language models beside nanoGPT, transformers, litgpt and llama.cpp. `speed.py` runs these."""

import json
import math
import pickle
import re
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from processes import report, train, verb
from timing import US, compare, in_turn, matmul_limit, steps_beside, timed

import lmtrain
from lmtrain.core import hardware
from lmtrain.nn.sampling import sample
from lmtrain.text.config import TransformerConfig
from lmtrain.text.generation import continue_prompts
from lmtrain.text.networks.transformer import Transformer

NATS_A_CHARACTER = 1.88
NANOGPT_ON_CPU = {"device": "cpu", "compile": False, "eval_iters": 20, "log_interval": 1, "block_size": 64}
NANOGPT_ON_CPU |= {"batch_size": 12, "n_layer": 4, "n_head": 4, "n_embd": 128, "dropout": 0.0}
NANOGPT_ON_CPU |= {"max_iters": 2000, "lr_decay_iters": 2000}
LLAMA = {"width": 256, "layers": 4, "heads": 4, "ff_width": 704, "qk_norm": False}
VOCABULARY, ROWS, CONTEXT = 2048, 8, 256


def _nanogpt(text: str, checkout: Path, folder: Path) -> tuple[float, float, float]:
    """Its seconds of training without evaluations, those of its process, and its last validation loss."""
    shutil.copytree(checkout, folder, ignore=shutil.ignore_patterns(".git"))
    letters, tokens = np.unique(list(text), return_inverse=True)
    data = folder / "data/shakespeare_char"
    for name, part in zip(("train", "val"), np.split(tokens.astype(np.uint16), [int(0.9 * len(text))]), strict=True):
        part.tofile(data / f"{name}.bin")
    (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(letters)}))
    options, began = [f"--{name}={value}" for name, value in NANOGPT_ON_CPU.items()], time.perf_counter()
    line = [sys.executable, "train.py", "config/train_shakespeare_char.py", *options]
    printed = subprocess.run(line, cwd=folder, capture_output=True, text=True, check=True).stdout
    whole = time.perf_counter() - began
    steps = [float(ms) for step, ms in re.findall(r"iter (\d+):.*time ([\d.]+)ms", printed) if int(step) % 250]
    return 2 * statistics.mean(steps), whole, float(re.findall(r"val loss ([\d.]+)", printed)[-1])


def time_to_loss(data: Path, peers: Path, out: Path) -> None:
    """Ours is the default recipe with the least budget of 40, 50, ... steps that is as good on the whole split."""
    path = data / "tinyshakespeare.txt"
    training, whole, loss = _nanogpt(path.read_text(), peers / "nanoGPT", out / "nanoGPT")
    runs, steps = [], 40
    for seed in range(3):
        while True:
            name = f"to_loss_{seed}_{steps}"
            settings = f"data.path={path}", f"data.cache_dir={out / name}.cache", f"seed={seed}"
            results = train(out / name, "experiment=transformer_lm", *settings, f"trainer.max_steps={steps}")
            if results["metrics"]["val/bits_per_byte"] * math.log(2) <= NATS_A_CHARACTER:
                break
            steps += 10
        runs.append(results)
    print(f"nanoGPT ends at {loss:.3f} nats a character; we take {[run['step'] for run in runs]} steps")
    compare(f"to {NATS_A_CHARACTER} nats a character, training", [training], [run["train_seconds"] for run in runs])
    compare("  as a whole process", [whole], [run["seconds"] for run in runs])


def _transformers_llama(sizes: dict) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    names = {"hidden_size": "width", "num_hidden_layers": "layers", "intermediate_size": "ff_width"}
    settings = {theirs: sizes[ours] for theirs, ours in (names | {"num_attention_heads": "heads"}).items()}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **settings))


def _trainer_step(out: Path, compiled: bool):
    """What the loop of transformers' `Trainer` does with a batch, once a first step has set it up."""
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (ROWS, CONTEXT))]
    options = {"use_cpu": True, "bf16": hardware.has_fast_bf16("cpu"), "torch_compile": compiled, "disable_tqdm": True}
    options |= {"per_device_train_batch_size": ROWS, "max_steps": 1, "save_strategy": "no", "report_to": []}
    arguments = TrainingArguments(out, lr_scheduler_type="constant", **options)
    trainer = Trainer(_transformers_llama(LLAMA), arguments, train_dataset=rows)
    trainer.train()
    network = trainer.model_wrapped
    assert hasattr(network, "_orig_mod") == compiled

    def step(batch) -> None:
        inputs = {"input_ids": batch.tokens, "labels": batch.tokens}
        trainer.training_step(network, inputs, torch.tensor(batch.tokens.numel()))
        trainer.accelerator.clip_grad_norm_(network.parameters(), 1.0)
        trainer.optimizer.step()
        network.zero_grad()

    return step


def _litgpt_step(compiled: bool):
    """What the loop of `litgpt pretrain` does with a batch."""
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    sizes = {"n_embd": LLAMA["width"], "n_layer": LLAMA["layers"], "n_head": LLAMA["heads"], "block_size": CONTEXT}
    shape = {"rotary_percentage": 1.0, "parallel_residual": False, "bias": False, "norm_class_name": "RMSNorm"}
    shape |= {"mlp_class_name": "LLaMAMLP", "intermediate_size": LLAMA["ff_width"], "padded_vocab_size": VOCABULARY}
    network = GPT(Config(**sizes, **shape))
    network.transformer.wte.weight = network.lm_head.weight
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    forward = torch.compile(network) if compiled else network

    def step(batch) -> None:
        with torch.autocast("cpu", enabled=hardware.has_fast_bf16("cpu")):
            logits = forward(batch.tokens)
        chunked_cross_entropy(logits.float(), batch.targets).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def training_tokens(data: Path, peers: Path, out: Path, steps: int = 30) -> None:
    """All three have the same sizes, batch, precision and fused AdamW."""
    settings = [f"model.{name}={value}" for name, value in LLAMA.items()]
    settings += [f"data.path={data / 'tinyshakespeare.txt'}", f"data.batch_size={ROWS}", f"data.context={CONTEXT}"]
    for compiled in (False, True):

        def both(_, compiled: bool = compiled) -> dict:
            return {"litgpt": _litgpt_step(compiled), "transformers' Trainer": _trainer_step(out / "trainer", compiled)}

        times = steps_beside(both, steps, "transformer_lm", *settings, "optim=adamw", f"compile={compiled}")
        for peer in sorted(times.keys() - {US}):
            compare(f"a step of {ROWS * CONTEXT:,} tokens, {peer}, compile={compiled}", times[peer], times[US])
    weights = sum(weight.numel() for weight in Transformer(TransformerConfig(**LLAMA), VOCABULARY).parameters())
    work = ROWS * CONTEXT * (6 * weights + 6 * LLAMA["layers"] * LLAMA["width"] * CONTEXT)  # attention is causal
    limit = matmul_limit(torch.bfloat16 if hardware.has_fast_bf16("cpu") else torch.float32)
    report(f"  our share of the matmul limit, {limit / 1e9:.0f} GFLOP/s", work / statistics.median(times[US]) / limit)


def decode(network, prompts: list[list[int]], steps: int, temperature: float = 0) -> None:
    """With no end token, so that every row goes the whole way."""
    pick = partial(sample, temperature=temperature, generator=torch.Generator().manual_seed(0))
    assert len(list(continue_prompts(network, prompts, CONTEXT, (), steps, pick))) == steps


def generated_tokens(data: Path, peers: Path, out: Path, steps: int = 128) -> None:
    """Greedy, in float32, with random weights."""
    ours, theirs = Transformer(TransformerConfig(**LLAMA), VOCABULARY).eval(), _transformers_llama(LLAMA).eval()
    for rows in (1, 16):
        prompts = torch.randint(VOCABULARY, (rows, 16))
        options = {"min_new_tokens": steps, "max_new_tokens": steps, "do_sample": False, "pad_token_id": 0}
        generate = partial(theirs.generate, prompts, attention_mask=torch.ones_like(prompts), **options)
        times = in_turn({"transformers": generate, US: partial(decode, ours, prompts.tolist(), steps)}, 7)
        compare(f"generating {steps} tokens for {rows} prompt(s), transformers", times["transformers"], times[US])


def llama_cpp(data: Path, peers: Path, out: Path, steps: int = 64) -> None:
    """One row of SmolLM2-135M in float32. Every weight is read once a token, so memory sets the limit."""
    name, file, threads = "HuggingFaceTB/SmolLM2-135M-Instruct", out / "smollm2.gguf", str(torch.get_num_threads())
    verb(out, "export", name, file, "--dtype", "f32")
    network, line = lmtrain.load(name).network, ["llama-bench", "-m", file, "-t", threads, "-o", "json", "-p", "0"]
    theirs, ours = [], []
    for _ in range(5):
        printed = subprocess.run([*line, "-n", str(steps), "-r", "1"], capture_output=True, check=True).stdout
        theirs.append(json.loads(printed)[0]["avg_ns"] / 1e9)
        ours += in_turn({US: partial(decode, network, [[1]], steps)}, 1)[US]
    compare(f"generating {steps} tokens with SmolLM2-135M, llama.cpp", theirs, ours)
    weights = torch.ones(sum(weight.numel() for weight in network.parameters()))
    report(
        "  the share of that time which reading the weights takes",
        steps * min(timed(weights.sum) for _ in range(10)) / statistics.median(ours),
    )


def recursive_decoding(data: Path, peers: Path, out: Path, steps: int = 64) -> None:
    """Routers must be trained to route. The plain network's weights do not change its cost, so they are random."""
    path = data / "tinyshakespeare.txt"
    depth = train(out / "mor", "experiment=mor_lm", "auto_size=false", f"data.path={path}")["metrics"]["val/mean_depth"]
    model = lmtrain.load(out / "mor")
    sizes = {size: model.network.config.sizes[size] for size in ("width", "heads", "layers")}
    networks = {"plain": Transformer(TransformerConfig(**sizes), model.tokenizer.size).eval(), "mor": model.network}
    networks["shallow"] = model.network.at_depth(1)
    for rows in (64, 256):
        prompts = np.reshape(model.tokenizer.encode(path.read_text()[-50_000:])[: 16 * rows], (rows, 16)).tolist()
        times = in_turn({kind: partial(decode, one, prompts, steps, 0.8) for kind, one in networks.items()}, 5)
        compare(f"decoding {rows} rows at a mean depth of {depth:.2f}", times["plain"], times["mor"])
        compare(f"decoding {rows} rows at a limit of one recursion", times["plain"], times["shallow"])

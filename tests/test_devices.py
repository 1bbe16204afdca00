"""Verbs on another device than the CPU, and in 16 bits."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from stand_in import DEVICE, stand_in_device

import lmtrain
from lmtrain import UserError
from lmtrain.cli.common import app

STORED = Path(__file__).parent / "stored"
CANDLES, TEXT = STORED / "candles.csv", STORED / "animals.txt"
FORECASTS = [
    lambda model: model.forecast(CANDLES, horizon=3, paths=8),
    lambda model: model.features(CANDLES),
    lambda model: model.update_windows(lmtrain.kline.read_candles(CANDLES)).loss(np.arange(4)).item(),
]
WRITING = [
    lambda model: model.generate(["the cat", "a"], max_tokens=20, seed=1, top_p=0.9, repetition_penalty=1.2),
    lambda model: model.score(["the cat purrs", "the owl"]),
]
VERBS = {
    "kline_forecaster": FORECASTS,
    "kline_predictor": FORECASTS,
    "kline_tokenizer": [lambda model: model.decode(model.encode(CANDLES)), lambda model: model.features(CANDLES)],
    "transformer_lm": WRITING,
    "transformer_lm_classic": WRITING,
    "mor_lm": [*WRITING, lambda model: model.depths("the cat purrs")],
    "transformer_mlm": [lambda model: model.fill("the <mask> purrs"), lambda model: model.embed(["the cat", "a"])],
    "text_classifier": [lambda model: model.classify(["the cat", "a"]), lambda model: model.embed(["the cat", "a"])],
    "seq2seq": [lambda model: model.n_best(["eins zwei", "drei"]), lambda model: model.attention("eins")[2].numpy()],
}


def results(kind, **where):
    model = lmtrain.load(STORED / "format1" / kind, **where)
    scores = model.evaluate(STORED / json.loads((STORED / "format1" / kind / "expected.json").read_text())["path"])
    numbers = {name: value for name, value in scores.items() if isinstance(value, float)}
    return model, [pd.Series(numbers), *(verb(model) for verb in VERBS[kind])]


@cache
def usual_results(kind):
    return results(kind, device="cpu", precision="32-true")[1]


def assert_alike(ours, theirs):
    if isinstance(ours, pd.DataFrame | pd.Series | np.ndarray):
        pd.testing.assert_frame_equal(pd.DataFrame(ours), pd.DataFrame(theirs), rtol=1e-3, atol=1e-4)
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    else:
        assert ours == (pytest.approx(theirs, abs=1e-4) if isinstance(ours, float) else theirs)


@pytest.mark.parametrize("kind", VERBS)
def test_each_verb_keeps_to_its_device_without_float64_and_answers_as_on_the_cpu(kind):
    with stand_in_device():
        model, there = results(kind)
        assert {part.device for part in (model, *model.parts.values())} == {DEVICE}
    assert_alike(there, usual_results(kind))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("kind", [kind for kind in VERBS if not kind.startswith("kline")])
def test_a_model_of_text_runs_in_16_bits_and_scores_nearly_alike(kind, precision):
    name = "calibration_error" if kind == "text_classifier" else "loss"
    low, full = results(kind, device="cpu", precision=precision)[1][0][name], usual_results(kind)[0][name]
    assert low != full
    assert low == pytest.approx(full, abs=0.03)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"device": "tpu"}, "There is no device tpu"),
        ({"device": "cuda:99"}, "cuda:99 is not here"),
        ({"precision": "8"}, "There is no precision 8"),
        ({"precision": "bf16"}, "runs in float32 alone"),
    ],
)
def test_what_cannot_run_is_refused_by_python_and_by_a_verb(where, message, verb):
    with pytest.raises(UserError, match=message):
        lmtrain.load(STORED / "format1/kline_tokenizer", **where)
    ((name, value),) = where.items()
    assert message in verb("encode", STORED / "format1/kline_tokenizer", CANDLES, f"--{name}", value)[0]


def test_every_verb_that_runs_a_model_takes_a_device():
    for name, command in typer.main.get_command(app).commands.items():
        flags = {parameter.name for parameter in command.params}
        assert ({"device", "precision"} <= flags) == ("model" in flags and name not in ("export", "inspect")), name


@pytest.mark.parametrize("mistake", [lambda x: x + torch.ones(2), lambda x: x.numpy(), lambda x: x.double()])
def test_the_stand_in_refuses_what_a_gpu_would(mistake):
    with stand_in_device(), pytest.raises(AssertionError):
        mistake(torch.ones(2, device=DEVICE).exp())

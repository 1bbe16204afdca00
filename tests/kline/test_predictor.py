import json

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from markets import random_model, random_predictor
from safetensors.torch import load_file
from samples import random_candles

import lmtrain
from lmtrain.config.overrides import CONF
from lmtrain.core.settings import build_section
from lmtrain.kline import KlinePredictor, calendar, read_candles
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecasting.futures import Sampling

each_reference = pytest.mark.parametrize("name", ["predictor", "predictor_fixed_time"])


def random_tokens(batch=3, length=12):
    limits = torch.tensor([1024, 1024, *calendar.FIELDS.values()])
    return (torch.rand(batch, length, 7, generator=torch.Generator().manual_seed(0)) * limits).long()


@each_reference
def test_logits_and_loss_match_upstream(test_data, name):
    expected = load_file(test_data / "kronos/expected.safetensors")
    network = KlinePredictor.from_pretrained(test_data / "kronos" / name)
    tokens = torch.cat([expected["s1"][..., None], expected["s2"][..., None], expected["calendar"].long()], -1)
    coarse, fine = network(tokens[:, :-1], tokens[:, 1:, 0])
    unrotated = network.fine_logits(network.hidden(tokens[:, :-1]), tokens[:, -1:, 0], start=None)
    found = {"s1_logits": coarse, "s2_logits": fine, "s2_logits_last_unrotated": unrotated}
    for key, value in (found | {"loss": network.losses(tokens)["loss"]}).items():
        torch.testing.assert_close(value.squeeze(), expected[f"{name}.{key}"].squeeze(), atol=1e-4, rtol=0)


@each_reference
def test_an_export_has_upstreams_keys_and_values(test_data, tmp_path, name):
    folder = test_data / "kronos" / name
    lmtrain.load(folder, test_data / "kronos/tokenizer").export(tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text()) == json.loads((folder / "config.json").read_text())
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), load_file(folder / "model.safetensors"))
    assert lmtrain.load(tmp_path / "out").tokenizer.bits == (6, 6)


@pytest.mark.parametrize("context", [64, 34])
def test_greedy_forecasts_match_upstream(test_data, context):
    folder = test_data / "kronos"
    history, expected = read_candles(folder / "history.csv"), pd.read_csv(folder / f"forecast_context{context}.csv")
    times = np.concatenate([history["timestamps"], pd.to_datetime(expected["timestamps"])])
    model = lmtrain.load(folder / "predictor", folder / "tokenizer")
    sampler = model.forecaster(Sampling(temperature=0, context=context, unrotated=True)).sampler
    raw = sampler.raw_paths(history[CHANNELS].to_numpy()[None], calendar.fields(times[None]), np.zeros((1, 2, 10, 2)))
    for path in raw[0]:
        np.testing.assert_allclose(path[1:], expected[CHANNELS], rtol=1e-4)


@pytest.mark.parametrize(("size", "millions"), [("mini", 4.1), ("small", 24.7), ("base", 102.3)])
def test_the_published_sizes_have_the_published_weights(size, millions):
    network = KlinePredictor(build_section(yaml.safe_load((CONF / f"model/kline_predictor_{size}.yaml").read_text())))
    assert round(sum(weight.numel() for weight in network.parameters()) / 1e6, 1) == millions


def test_no_logit_depends_on_a_later_candle():
    network, tokens = random_predictor(), random_tokens()
    changed = tokens.clone()
    changed[:, 7:] = tokens.flip(0)[:, 7:]
    for before, after in zip(*(network(one[:, :-1], one[:, 1:, 0]) for one in (tokens, changed)), strict=True):
        assert torch.equal(before[:, :6], after[:, :6])
        assert not torch.allclose(before[:, 7:], after[:, 7:])


def test_scoring_the_last_positions_gives_their_logits_in_the_whole():
    network, tokens = random_predictor(), random_tokens()
    for whole, last in zip(
        network(tokens[:, :-1], tokens[:, 1:, 0]), network(tokens[:, :-1], tokens[:, -4:, 0]), strict=True
    ):
        torch.testing.assert_close(whole[:, -4:], last)


@pytest.mark.parametrize("context", [64, 23])
@torch.no_grad()
def test_cached_paths_are_those_of_running_the_whole_window_at_each_step(context):
    model, rng = random_model(), np.random.default_rng(0)
    history = np.stack([random_candles(20, seed=seed)[CHANNELS] for seed in (0, 1)])
    fields, luck = random_tokens(2, 26)[..., 2:], rng.random((2, 3, 6, 2))
    sampler = model.forecaster(Sampling(context=context, lookback=20)).sampler
    found = sampler.raw_paths(history, fields.numpy(), luck)

    spec, tokenizer = type(model.spec)(20), model.tokenizer.network
    mean, std = spec.statistics(history)
    for origin, path in np.ndindex(2, 3):
        tokens = torch.cat([torch.zeros(1, 26, 2).long(), fields[origin, None]], -1)
        tokens[:, :20, :2] = torch.stack(tokenizer.encode(spec.scale(history[origin, None])), -1)
        for row, level in np.ndindex(6, 2):
            logits = model.network(tokens[:, : 20 + row][:, -context:], tokens[:, 20 + row, :1])[level]
            tokens[0, 20 + row, level] = (logits[0, 0].softmax(-1).cumsum(-1) < luck[origin, path, row, level]).sum()
        scaled = tokenizer.decode(*tokens[:, -context:, :2].unbind(-1))[0, -7:].numpy()
        np.testing.assert_allclose(found[origin, path], mean[origin] + scaled * (std[origin] + 1e-5), rtol=1e-3)

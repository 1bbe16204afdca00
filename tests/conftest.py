import os
from pathlib import Path

import pytest
from samples import random_candles, save, train

from lmtrain.kline.tokenizer_module import TokenizerModule


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    """They take longer than a smoke run. `trained` is made before this applies, and has them."""
    monkeypatch.setattr(TokenizerModule, "pictures", lambda self: {})


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("LMTRAIN_TEST_DATA")
    if not folder:
        pytest.skip("LMTRAIN_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def candle_file(tmp_path_factory):
    return save(random_candles(1000), tmp_path_factory.mktemp("data") / "acme.csv")


@pytest.fixture(scope="session")
def trained(candle_file, tmp_path_factory):
    """A small run that has learnt something. Tests only read it."""
    overrides = ("trainer.max_steps=300", "eval_every=100", "checkpoint_every=100", "trainer.log_every_n_steps=10")
    return train(candle_file, tmp_path_factory.mktemp("trained"), "model.width=32", "data.batch_size=16", *overrides)

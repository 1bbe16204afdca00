import gc
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from markets import stormy, train_forecaster, train_predictor
from remembering import remember_kmeans, remember_lists_of_configs
from samples import random_candles, save, train
from texts import sentences, train_text, write

from lmtrain.cli import main
from lmtrain.kline.forecasting.module import ForecastModule
from lmtrain.kline.tokenizer_module import TokenizerModule
from lmtrain.text.classifier.module import ClassifierModule
from lmtrain.text.modules import RecursiveModule
from lmtrain.translation.module import TranslationModule

DRAWING = (TokenizerModule, ForecastModule, RecursiveModule, TranslationModule, ClassifierModule)
PICTURES = {module: module.pictures for module in DRAWING}
LEARN = ("model.width=32", "data.batch_size=16", "trainer.max_steps=150", "eval_every=75", "checkpoint_every=75")


@pytest.fixture(autouse=True, scope="module")
def _frozen_libraries():
    """Each run collects garbage, and would spend a third of a second on what the imports left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    """The tests run side by side, and a run's bits depend on its number of threads."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_as_in_a_terminal():
    """A background job ignores Ctrl-C, and so would every command that the tests start from one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_repeated_work():
    with pytest.MonkeyPatch.context() as patch:
        remember_lists_of_configs(patch)
        remember_kmeans(patch)
        yield


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _own_code_is_forgotten(monkeypatch):
    """Several tests write a module of the same name, each into a folder that lmtrain makes importable."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    sys.modules.pop("own", None)


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    """They take longer than a smoke run."""
    for module in PICTURES:
        monkeypatch.setattr(module, "pictures", lambda self: {})


def with_pictures(train_run, *arguments):
    """A shared run has its pictures, also if a test asks for it late, when `_no_pictures` already applies."""
    with pytest.MonkeyPatch.context() as patch:
        for module, pictures in PICTURES.items():
            patch.setattr(module, "pictures", pictures)
        return train_run(*arguments)


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("LMTRAIN_TEST_DATA")
    if not folder:
        pytest.skip("LMTRAIN_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def llama_cpp():
    if not (shutil.which("llama-completion") or os.environ.get("LMTRAIN_TEST_ALL")):
        pytest.skip("llama.cpp is not on the path")


@pytest.fixture(scope="session")
def ollama():
    if not (shutil.which("ollama") or os.environ.get("LMTRAIN_TEST_ALL")):
        pytest.skip("Ollama is not on the path")


@pytest.fixture(scope="session")
def smollm2():
    if not os.environ.get("LMTRAIN_TEST_ALL"):
        pytest.skip("LMTRAIN_TEST_ALL is not set, and this test downloads a model")
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def candle_file(tmp_path_factory):
    return save(random_candles(1000), tmp_path_factory.mktemp("data") / "acme.csv")


@pytest.fixture(scope="session")
def trained(candle_file, tmp_path_factory):
    """A small run that has learnt something. Tests only read it."""
    overrides = ("trainer.max_steps=300", "eval_every=100", "checkpoint_every=100", "trainer.log_every_n_steps=10")
    return with_pictures(
        train, candle_file, tmp_path_factory.mktemp("trained"), "model.width=32", "data.batch_size=16", *overrides
    )


@pytest.fixture(scope="session")
def forecaster_run(tmp_path_factory):
    """A forecaster that has learnt when the market of `stormy` is wild."""
    path = save(stormy(4000), tmp_path_factory.mktemp("data") / "stormy.csv")
    return with_pictures(train_forecaster, path, tmp_path_factory.mktemp("forecaster"), *LEARN, "model.width=16")


@pytest.fixture(scope="session")
def predictor_run(candle_file, trained, tmp_path_factory):
    settings = ("trainer.max_steps=200", "eval_every=100", "checkpoint_every=100", "data.val_limit=128")
    return with_pictures(
        train_predictor, candle_file, tmp_path_factory.mktemp("walk"), *LEARN, *settings, f"tokenizer={trained}"
    )


@pytest.fixture(params=["forecaster", "predictor"])
def either_run(request):
    return request.getfixturevalue(f"{request.param}_run")


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "animals.txt", sentences(1000))


@pytest.fixture(scope="session")
def language_model(text_file, tmp_path_factory):
    """Like the next two, a run that has learnt which animal makes which sound."""
    return with_pictures(train_text, "transformer_lm", text_file, tmp_path_factory.mktemp("lm"), *LEARN)


@pytest.fixture(scope="session")
def recursive_model(text_file, tmp_path_factory):
    return with_pictures(train_text, "mor_lm", text_file, tmp_path_factory.mktemp("mor"), *LEARN, "data.mode=lines")


@pytest.fixture(scope="session")
def masked_model(text_file, tmp_path_factory):
    return with_pictures(
        train_text, "transformer_mlm", text_file, tmp_path_factory.mktemp("mlm"), *LEARN, "data.mode=lines"
    )


@pytest.fixture
def verb(monkeypatch, capsys):
    """The `lmtrain` command in this process: its status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lmtrain", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run

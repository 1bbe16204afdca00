import re
import shutil
from pathlib import Path

import pytest
import yaml
from markets import random_predictor
from samples import random_tokenizer

import lmtrain
from lmtrain import UserError
from lmtrain.cli.kronos import train_from_yaml
from lmtrain.core.weights import weights_fingerprint

TEMPLATE = """
# 这是一份模板
data: {lookback_window: 12, predict_window: 3, max_context: 512, clip: 4.0, train_ratio: 0.8, val_ratio: 0.1}
training:
  {tokenizer_epochs: 2, epochs: 1, batch_size: 200, log_interval: 2, num_workers: 0, seed: 7, accumulation_steps: 2,
   tokenizer_learning_rate: 3e-4, predictor_learning_rate: 0.000001, adam_beta1: 0.8, adam_weight_decay: 0.2}
model_paths:
  {pretrained_tokenizer: tok, pretrained_predictor: pre, exp_name: 我的 run, base_path: out/, base_save_path: "",
   finetuned_tokenizer: "", tokenizer_save_name: tokenizer, basemodel_save_name: basemodel}
experiment: {name: mine, use_comet: false, train_tokenizer: true, train_basemodel: true}
device: {use_cuda: false, device_id: 0}
"""
FEW_ORIGINS = ["data.val_limit=16"]


@pytest.fixture
def config(candle_file):
    random_tokenizer(s1_bits=5, s2_bits=5, beta=0.25).save_pretrained("tok")
    random_predictor((5, 5), dropout=0.1).save_pretrained("pre")

    def write(**changes):
        content = yaml.safe_load(TEMPLATE)
        content["data"]["data_path"] = str(candle_file)
        for section, values in changes.items():
            content[section] = content.get(section, {}) | values
        Path("config.yaml").write_text(yaml.safe_dump(content, allow_unicode=True))
        return Path("config.yaml")

    return write


def settings_of(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_both_stages_honour_the_keys_and_leave_their_models_where_upstream_would(config, verb):
    status, _, err = verb("kronos", config(training={"learning_rat": 1}), *FEW_ORIGINS)
    assert status == 0
    for key in ("data.max_context", "experiment.name", "experiment.use_comet", "training.learning_rat"):
        assert f"Ignored {key}" in err
    assert re.search(r"With this tokenizer \d+% of the coarse tokens and \d+% of the fine ones changed", err)
    first, second = settings_of("out/我的 run/tokenizer"), settings_of("out/我的 run/basemodel")
    for stage in (first, second):
        assert [stage["data"][name] for name in ("lookback", "horizon", "clip", "test_ratio")] == [12, 3, 4, 0.1]
        assert (stage["seed"], stage["optim"]["weight_decay"]) == (7, 0.2)
    assert (first["init_from"], first["epochs"], first["model"]["beta"], first["optim"]["lr"]) == ("tok", 2, 0.25, 3e-4)
    assert (first["data"]["batch_size"], first["trainer"]["accumulate_grad_batches"]) == (100, 2)
    assert (second["init_from"], second["epochs"], second["model"]["dropout"]) == ("pre", 1, 0.1)
    assert (second["optim"]["lr"], second["optim"]["betas"], second["data"]["batch_size"]) == (1e-6, [0.8, 0.95], 200)
    tokenizer, predictor = (lmtrain.load(f"out/我的 run/{name}/best_model") for name in ("tokenizer", "basemodel"))
    assert weights_fingerprint(predictor.tokenizer.network) == weights_fingerprint(tokenizer.network)


def test_without_pre_training_a_folder_gives_only_its_config(config):
    for folder in ("tok", "pre"):
        Path(folder, "model.safetensors").unlink()
    paths = {
        "base_save_path": "all/{exp_name}",
        "exp_name": "x",
        "finetuned_tokenizer": "all/{exp_name}/tokenizer/best_model",
    }
    runs = train_from_yaml(config(experiment={"pre_trained": False}, model_paths=paths), FEW_ORIGINS)
    assert [str(run) for run in runs] == ["all/x/tokenizer", "all/x/basemodel"]
    assert [(settings_of(run)["init_from"], settings_of(run)["model"]["width"]) for run in runs] == [(None, 16)] * 2


def test_an_existing_model_is_skipped_or_kept(config):
    shutil.copytree("tok", "out/我的 run/tokenizer/best_model")
    with pytest.raises(UserError, match=r"would overwrite its best_model\. Set another model_paths\.exp_name"):
        train_from_yaml(config(), [])
    (run,) = train_from_yaml(config(experiment={"skip_existing": True}), FEW_ORIGINS)
    assert run.results["experiment"] == "kline_predictor_classic"


def test_a_test_split_too_short_for_a_window_joins_validation(config):
    (run,) = train_from_yaml(config(data={"val_ratio": 0.19}, experiment={"train_basemodel": False}), [])
    assert [settings_of(run)["data"][name] for name in ("val_ratio", "test_ratio")] == [0.2, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"train_ratio": 1.0, "val_ratio": 0}}, "validation split is empty"),
        ({"data": {"lookback_window": 512}}, "lower data.lookback_window"),
        ({"data": {"data_path": None}}, "no data.data_path"),
        ({"training": {"batch_size": "many"}}, "training.batch_size=many is not allowed"),
        ({"training": {"accumulation_steps": 3}}, "does not divide"),
        ({"model_paths": {"pretrained_predictor": "/xxx/Kronos-base"}}, "pretrained_predictor: There is no model"),
        ({"model_paths": {"pretrained_predictor": "tok"}}, "holds a Kronos tokenizer"),
        ({"experiment": {"train_tokenizer": False}}, "finetuned_tokenizer: There is no model"),
    ],
)
def test_a_mistake_is_named_in_upstreams_words_before_either_stage(config, changes, message):
    with pytest.raises(UserError, match=message):
        train_from_yaml(config(**changes), [])
    assert not Path("out").exists()

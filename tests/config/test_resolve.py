"""Which value wins, of those that conf/, a user's YAML, the command line and the model in `init_from` give."""

import pickle
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf
from own_code import train_mine, write_experiment
from texts import text_overrides, train_text

import lmtrain
import lmtrain.run
from lmtrain import UserError
from lmtrain.config.overrides import CONF
from lmtrain.config.settings import Section
from lmtrain.config.validation import validate_settings

ADAMW, MUON = "lmtrain.core.optim.adamw", "lmtrain.core.optim.muon"
LIKE_ITS_SOURCE = ("model.width=32", "trainer.max_steps=2")


@pytest.fixture
def pretrained(language_model):
    """A folder as transformers writes it."""
    folder = lmtrain.load(language_model).export("pretrained")
    for ours in ("lmtrain.json", "README.md"):
        (folder / ours).unlink()
    return folder


def config(run):
    return OmegaConf.load(run.path / "config.yaml")


def fine_tune(source, text_file, yaml, *overrides):
    write_experiment(yaml)
    return train_mine(*text_overrides(text_file, "run", f"init_from={source}", *LIKE_ITS_SOURCE, *overrides))


@pytest.mark.parametrize(
    ("yaml", "overrides", "expected"),
    [
        ("defaults: [transformer_lm]", [], (ADAMW, 1e-4, 0)),
        ("defaults: [transformer_lm]\noptim: {lr: 3e-5, momentum: 0.9}", [], (ADAMW, 3e-5, 0)),
        (
            "defaults: [transformer_lm]\noptim: {lr: {scratch: 1, fine_tune: 2e-5}, weight_decay: 0.5}",
            [],
            (ADAMW, 2e-5, 0.5),
        ),
        ("defaults: [transformer_lm]\noptim: {lr: 3e-5}", ["optim.lr=7e-5"], (ADAMW, 7e-5, 0)),
        ("defaults: [transformer_lm, override /optim: muon]", [], (MUON, 5e-4, 0)),
    ],
)
def test_a_users_yaml_counts_when_a_pretrained_model_is_fine_tuned(pretrained, text_file, yaml, overrides, expected):
    optim = config(fine_tune(pretrained, text_file, yaml, *overrides)).optim
    assert (optim._target_, optim.lr, optim.weight_decay) == expected


def test_a_users_yaml_wins_over_the_data_settings_of_init_from_but_not_its_sizes(language_model, text_file):
    run = fine_tune(language_model, text_file, "defaults: [transformer_lm]\ndata: {mode: lines}\nmodel: {layers: 9}")
    assert (config(run).data.mode, config(run).model.layers) == ("lines", 3)


def test_a_users_yaml_wins_over_the_budget_of_the_experiment_that_it_extends(text_file):
    write_experiment("defaults: [transformer_lm]\nepochs: 0.25\nmodel: {width: 16, heads: 2}")
    assert train_mine(f"data.path={text_file}").results["passes"] < 0.5


def test_a_fine_tune_of_a_fine_tune_of_a_pretrained_model_keeps_the_gentle_recipe(pretrained, text_file):
    source = pretrained
    for folder in ("first", "second", "third"):
        run = train_text("transformer_lm", text_file, folder, f"init_from={source}", *LIKE_ITS_SOURCE)
        assert (config(run).optim._target_, config(run).optim.lr) == (ADAMW, 1e-4)
        source = run.path / "best_model" if folder == "first" else run


def test_a_fine_tune_of_our_own_model_keeps_our_recipe(language_model, text_file):
    first = train_text("transformer_lm", text_file, "first", f"init_from={language_model}", *LIKE_ITS_SOURCE)
    second = train_text("transformer_lm", text_file, "second", f"init_from={first}", *LIKE_ITS_SOURCE)
    assert (config(second).optim._target_, config(second).optim.lr) == (MUON, 3e-3)


def test_a_subclass_of_a_built_in_config_gets_its_tasks_stage(candle_file):
    code = "from lmtrain.kline import PredictorConfig\nclass Smaller(PredictorConfig): pass"
    write_experiment("defaults: [kline_predictor]\nmodel: {_target_: own.Smaller}", code)
    run = train_mine("debug=smoke", f"data.path={candle_file}", "data.lookback=12", "trainer.max_steps=1")
    assert lmtrain.load(run, config_dir="configs").tokenizer.kind == "kline_tokenizer"


@pytest.mark.parametrize(("override", "message"), [("~seed", "seed is missing"), ("module=3", "Cannot import 3")])
def test_a_setting_that_is_gone_or_garbled_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        lmtrain.train("seq2seq", override)
    assert not Path("runs").exists()


def test_settings_cannot_be_changed():
    given = {"optim": {"lr": 1, "betas": [0.9, 0.99]}}
    section = Section(given)
    given["optim"]["lr"] = 2
    section["optim.betas"].clear()
    section.to_dict()["optim"].clear()
    with pytest.raises(TypeError):
        section["optim"]["lr"] = 3
    assert section.updated({"optim.lr": 4})["optim"]["lr"] == 4
    assert pickle.loads(pickle.dumps(section)).to_dict() == {"optim": {"lr": 1, "betas": [0.9, 0.99]}}


@pytest.mark.parametrize(
    ("experiment", "config"),
    [("transformer_lm", "text.config.TransformerConfig"), ("kline_tokenizer", "kline.TokenizerConfig")],
)
def test_a_subclass_of_a_built_in_config_trains_and_opens(experiment, config, text_file, candle_file):
    code = f"""
        import dataclasses, lmtrain.kline, lmtrain.text.config

        @dataclasses.dataclass(frozen=True)
        class Mine(lmtrain.{config}):
            note: str = ""
    """
    write_experiment(f"defaults: [{experiment}]\nmodel: {{_target_: own.Mine, note: mine}}", code)
    run = train_mine("debug=smoke", f"data.path={text_file if experiment == 'transformer_lm' else candle_file}")
    assert lmtrain.load(run, config_dir="configs").kind == experiment


def test_a_setting_may_refer_to_one_that_has_two_sides():
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        request = lmtrain.run._compose(["experiment=transformer_lm", "eval_every=${trainer.max_steps}"])
    values = validate_settings(request)
    assert values["eval_every"] == values["trainer.max_steps"] == request.values["trainer"]["max_steps"]["scratch"]

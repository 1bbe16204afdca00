"""The table of tasks: one entry for each kind of model. Training, loading and the command all look a kind up here.

Classes are named by their import paths, so that reading the table imports no task, nor torch or Lightning.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Stage:
    """A model that a task builds on, and keeps frozen. The task's module gets it as the argument `name`.

    The setting `name` gives a trained one. Without it, the run first trains the experiment `kind` on the same data,
    for `{name}_steps` steps, in the subfolder `name`.
    """

    name: str
    kind: str

    @property
    def steps_setting(self) -> str:
        return f"{self.name}_steps"


@dataclass(frozen=True)
class Task:
    """A kind of model. An experiment may name subclasses of its config, module and data module."""

    kind: str  # stored with each model
    config: str | None  # extends core.config.ModelConfig. None: `model._target_` builds the network itself.
    module: str  # extends core.module.TaskModule
    data: str  # extends core.data.TaskData
    trained: str  # extends core.stored.TrainedModel. These are the only classes that a model's files can lead to.
    stages: tuple[Stage, ...] = ()
    # The defaults for fine-tuning a model that another tool has pretrained. A section replaces the experiment's.
    fine_tuning: Mapping[str, Any] = field(default_factory=dict)
    recognises: Callable[[Mapping[str, Any]], bool] | None = None  # another tool's folder, by its config.json
    also_starts_from: tuple[str, ...] = ()  # the other kinds that `init_from` may hold
    published: str = ""  # in words, the models of other tools that `init_from` may hold
    defaults: Mapping[str, Any] = field(default_factory=dict)  # by dotted name, in place of those in conf/
    options: str | None = None  # a dataclass of further top-level settings
    converts_types: bool = True  # whether the `model.` settings are checked against their annotations
    builder: str = "lmtrain.core.build"  # the Python module whose `build_data` and `build_module` make the objects
    # A function from the settings and the model in `init_from` to defaults that suit them, by dotted name.
    suited_defaults: str | None = None
    # In place of `defaults`, those that a run keeps if it began before this `identity.REVISION`.
    defaults_before: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    # What null meant for a `data.` setting before this revision, by dotted name. Such a run still reads its data so.
    nulls_before: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    keeps_table: str | None = None  # a function that saves data from memory, and returns the settings that read it


ENCODERS = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")  # as transformers calls them
_AN_ENCODER = "a BERT, RoBERTa, DistilBERT or MPNet encoder, such as sentence-transformers/all-MiniLM-L6-v2"


def is_encoder_config(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in ENCODERS and not config.get("is_decoder")


def _has_labels(config: Mapping[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


_LANGUAGE_MODEL = Task(
    "transformer_lm",
    config="lmtrain.text.config.TransformerConfig",
    module="lmtrain.text.modules.LanguageModule",
    data="lmtrain.text.data.TextData",
    trained="lmtrain.text.trained_causal.TrainedLanguageModel",
    suited_defaults="lmtrain.text.recipes.suited_defaults",
)
_OWN_NETWORK = Task(
    "custom",
    config=None,
    module="lmtrain.core.module.TaskModule",
    data="lightning.LightningDataModule",
    trained="lmtrain.custom.trained.TrainedNetwork",
    builder="lmtrain.custom.build",
)
_KEEP_CANDLES = "lmtrain.kline.candles.keeping.keep_candles"
_DATES_IN_UTC = {3: {"data.timezone": "UTC"}}  # which put daily candles from east of Greenwich on the day before

_ENTRIES = (
    replace(
        _LANGUAGE_MODEL,
        # Our own recipe, Muon at a high rate, makes a pretrained model worse, and at its size costs most of a step.
        fine_tuning={
            "optim": {"_target_": "lmtrain.core.optim.adamw", "lr": 1e-4, "betas": [0.9, 0.99], "weight_decay": 0.0}
        },
        recognises=lambda config: "model_type" in config and not is_encoder_config(config),
        published="a causal language model, such as HuggingFaceTB/SmolLM2-135M-Instruct",
        defaults={"data.words": "standard"},  # which llama.cpp knows
        defaults_before={3: {"data.words": "bounded"}},
        options="lmtrain.text.recipes.Options",
        builder="lmtrain.text.recipes",
    ),
    replace(_LANGUAGE_MODEL, kind="transformer_lm_classic", config="lmtrain.text.config.ClassicConfig"),
    replace(
        _LANGUAGE_MODEL,
        kind="mor_lm",
        config="lmtrain.text.config.RecursiveConfig",
        module="lmtrain.text.modules.RecursiveModule",
    ),
    Task(
        "transformer_mlm",
        config="lmtrain.text.config.MaskedConfig",
        module="lmtrain.text.modules.MaskedModule",
        data="lmtrain.text.data.MaskedTextData",
        trained="lmtrain.text.trained_masked.TrainedMaskedModel",
        fine_tuning={"optim": {"_target_": "lmtrain.core.optim.adamw", "lr": 1e-4}},
        recognises=lambda config: is_encoder_config(config) and not _has_labels(config),
        published=_AN_ENCODER,
    ),
    Task(
        "text_classifier",
        config="lmtrain.text.classifier.config.ClassifierConfig",
        module="lmtrain.text.classifier.module.ClassifierModule",
        data="lmtrain.text.classifier.data.LabelledData",
        trained="lmtrain.text.classifier.trained.TrainedClassifier",
        fine_tuning={"optim": {"_target_": "lmtrain.core.optim.adamw", "lr": 1e-4}},
        recognises=lambda config: is_encoder_config(config) and _has_labels(config),
        also_starts_from=("transformer_mlm",),
        published=_AN_ENCODER,
        suited_defaults="lmtrain.text.classifier.module.suited_defaults",
    ),
    Task(
        "kline_forecaster",
        config="lmtrain.kline.forecaster_config.ForecasterConfig",
        module="lmtrain.kline.forecaster_module.ForecasterModule",
        data="lmtrain.kline.forecaster_data.ForecasterData",
        trained="lmtrain.kline.forecaster_trained.TrainedForecaster",
        keeps_table=_KEEP_CANDLES,
    ),
    Task(
        "kline_predictor",
        config="lmtrain.kline.predictor_config.PredictorConfig",
        module="lmtrain.kline.predictor_module.PredictorModule",
        data="lmtrain.kline.data.DatedKlineData",
        trained="lmtrain.kline.predictor_trained.TrainedPredictor",
        stages=(Stage("tokenizer", "kline_tokenizer"),),
        recognises=lambda config: "learn_te" in config,
        published="a Kronos predictor, such as NeoQuasar/Kronos-small",
        nulls_before=_DATES_IN_UTC,
        keeps_table=_KEEP_CANDLES,
    ),
    Task(
        "kline_tokenizer",
        config="lmtrain.kline.tokenizer_config.TokenizerConfig",
        module="lmtrain.kline.tokenizer_module.TokenizerModule",
        data="lmtrain.kline.data.KlineData",
        trained="lmtrain.kline.tokenizer_trained.TrainedTokenizer",
        # Upstream has a default for every key, so its config may be empty.
        recognises=lambda config: (
            not config or bool({"d_in", "d_model", "n_enc_layers", "s1_bits", "beta"} & {*config})
        ),
        published="a Kronos tokenizer, such as NeoQuasar/Kronos-Tokenizer-base",
        nulls_before=_DATES_IN_UTC,
        keeps_table=_KEEP_CANDLES,
    ),
    Task(
        "seq2seq",
        config="lmtrain.translation.config.TranslatorConfig",
        module="lmtrain.translation.module.TranslationModule",
        data="lmtrain.translation.data.TranslationData",
        trained="lmtrain.translation.trained.TrainedTranslator",
    ),
    _OWN_NETWORK,
    replace(
        _OWN_NETWORK,
        kind="lightning_module",
        module="lightning.pytorch.core.module.LightningModule",
        # A plain module was written for Lightning's own defaults.
        defaults={"eval_every": "epoch", "trainer.gradient_clip_val": None, "trainer.precision": "32-true"},
        options="lmtrain.custom.plain.Options",
        converts_types=False,
    ),
)
TASKS = {task.kind: task for task in _ENTRIES}

"""The table of tasks: one entry for each kind of model. Training, loading and the command all look a kind up here.

Classes are named by their import paths, so that reading the table imports no task, nor torch or Lightning.
"""

from dataclasses import dataclass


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
    config: str | None  # extends core.settings.ModelConfig. None: `model._target_` builds the network itself.
    module: str  # extends core.module.TaskModule
    data: str  # extends core.data.TaskData
    trained: str  # extends core.stored.TrainedModel. These are the only classes that a model's files can lead to.
    # A function `defaults(values, source)`, from the settings and the model that the run builds on, if any, to the
    # defaults that suit them. They replace those of conf/, by dotted name; one that is a mapping replaces its section.
    # `values` has two further entries: `given`, the names that the user has set, and under `minutes=`, its `flops`.
    defaults: str | None = None
    options: str | None = None  # a dataclass of further top-level settings, which the module's `apply_options` gets
    stages: tuple[Stage, ...] = ()
    also_starts_from: tuple[str, ...] = ()  # the other kinds that `init_from` may hold


_ENTRIES = (
    Task(
        "transformer_lm",
        config="lmtrain.text.config.TransformerConfig",
        module="lmtrain.text.modules.LanguageModule",
        data="lmtrain.text.data.TextData",
        trained="lmtrain.text.trained_causal.TrainedLanguageModel",
        defaults="lmtrain.text.defaults.transformer_defaults",
        options="lmtrain.text.modules.Options",
    ),
    Task(
        "transformer_lm_classic",
        config="lmtrain.text.config.ClassicConfig",
        module="lmtrain.text.modules.LanguageModule",
        data="lmtrain.text.data.TextData",
        trained="lmtrain.text.trained_causal.TrainedLanguageModel",
        defaults="lmtrain.text.defaults.causal_defaults",
    ),
    Task(
        "mor_lm",
        config="lmtrain.text.config.RecursiveConfig",
        module="lmtrain.text.modules.RecursiveModule",
        data="lmtrain.text.data.TextData",
        trained="lmtrain.text.trained_causal.TrainedLanguageModel",
        defaults="lmtrain.text.defaults.causal_defaults",
        options="lmtrain.text.modules.TextOptions",
    ),
    Task(
        "transformer_mlm",
        config="lmtrain.text.config.MaskedConfig",
        module="lmtrain.text.modules.MaskedModule",
        data="lmtrain.text.data.MaskedTextData",
        trained="lmtrain.text.trained_masked.TrainedMaskedModel",
        defaults="lmtrain.text.defaults.masked_defaults",
        options="lmtrain.text.modules.TextOptions",
    ),
    Task(
        "text_classifier",
        config="lmtrain.text.classifier.config.ClassifierConfig",
        module="lmtrain.text.classifier.module.ClassifierModule",
        data="lmtrain.text.classifier.data.LabelledData",
        trained="lmtrain.text.classifier.trained.TrainedClassifier",
        defaults="lmtrain.text.defaults.classifier_defaults",
        also_starts_from=("transformer_mlm",),
    ),
    Task(
        "kline_forecaster",
        config="lmtrain.kline.forecaster_config.ForecasterConfig",
        module="lmtrain.kline.forecaster_module.ForecasterModule",
        data="lmtrain.kline.forecaster_data.ForecasterData",
        trained="lmtrain.kline.forecaster_trained.TrainedForecaster",
        defaults="lmtrain.kline.data.candle_defaults",
    ),
    Task(
        "kline_predictor",
        config="lmtrain.kline.predictor_config.PredictorConfig",
        module="lmtrain.kline.predictor_module.PredictorModule",
        data="lmtrain.kline.data.DatedKlineData",
        trained="lmtrain.kline.predictor_trained.TrainedPredictor",
        defaults="lmtrain.kline.data.candle_defaults",
        stages=(Stage("tokenizer", "kline_tokenizer"),),
    ),
    Task(
        "kline_tokenizer",
        config="lmtrain.kline.tokenizer_config.TokenizerConfig",
        module="lmtrain.kline.tokenizer_module.TokenizerModule",
        data="lmtrain.kline.data.KlineData",
        trained="lmtrain.kline.tokenizer_trained.TrainedTokenizer",
        defaults="lmtrain.kline.tokenizer_module.tokenizer_defaults",
    ),
    Task(
        "seq2seq",
        config="lmtrain.translation.config.TranslatorConfig",
        module="lmtrain.translation.module.TranslationModule",
        data="lmtrain.translation.data.TranslationData",
        trained="lmtrain.translation.trained.TrainedTranslator",
        defaults="lmtrain.translation.sizing.translator_defaults",
    ),
    Task(
        "custom",
        config=None,
        module="lmtrain.custom.Module",
        data="lmtrain.custom.plain.PlainData",
        trained="lmtrain.custom.trained.TrainedNetwork",
    ),
    Task(
        "lightning_module",  # the task of any LightningModule that extends none of the modules above
        config=None,
        module="lmtrain.custom.plain.PlainModule",
        data="lmtrain.custom.plain.PlainData",
        trained="lmtrain.custom.trained.TrainedNetwork",
        defaults="lmtrain.custom.plain.lightning_defaults",
        options="lmtrain.custom.plain.Options",
    ),
)
TASKS = {task.kind: task for task in _ENTRIES}

"""From a stored model to the task that can use it."""

import pkgutil
from pathlib import Path

from lmtrain.core.errors import UserError
from lmtrain.core.files import StrPath, read_json
from lmtrain.core.stored import CUSTOM_KIND, RECORD_FILE, TrainedModel, locate, read_checkpoint, read_record

# The only classes that a model's files can lead to.
KINDS = {
    "kline_tokenizer": "lmtrain.kline.trained_tokenizer:TrainedTokenizer",
    "kline_predictor": "lmtrain.kline.trained_predictor:TrainedPredictor",
    "transformer_lm": "lmtrain.text.trained_causal:TrainedLanguageModel",
    "transformer_lm_classic": "lmtrain.text.trained_causal:TrainedLanguageModel",
    "mor_lm": "lmtrain.text.trained_causal:TrainedLanguageModel",
    "transformer_mlm": "lmtrain.text.trained_masked:TrainedMaskedModel",
    "seq2seq": "lmtrain.translation.trained:TrainedTranslator",
}


def load_model(model: StrPath, tokenizer: StrPath | None = None) -> TrainedModel:
    loaded = _open(locate(model))
    if tokenizer is None:
        return loaded
    if not hasattr(loaded, "with_tokenizer"):
        raise UserError(
            f"{model} holds a {loaded.kind}, and only a kline_predictor takes a tokenizer. Name a predictor."
        )
    return loaded.with_tokenizer(load_model(tokenizer))


def _open(path: Path) -> TrainedModel:
    if path.is_file():
        record = read_checkpoint(path)
        model = _task(record.get("kind"), path).from_checkpoint(record, path)
    else:
        record = read_record(path) if (path / RECORD_FILE).exists() else {"kind": _foreign_kind(path)}
        model = _task(record.get("kind"), path).from_folder(path, record.get("data", {}))
    model.outcome = record.get("outcome", {})
    return model


def _foreign_kind(folder: Path) -> str:
    """Of a folder that transformers or upstream Kronos wrote."""
    settings = read_json(folder / "config.json")
    if "model_type" in settings:
        return "transformer_lm"
    return "kline_predictor" if "learn_te" in settings else "kline_tokenizer"


def _task(kind: object, path: Path) -> type[TrainedModel]:
    if kind == CUSTOM_KIND:
        raise UserError(f"{path} holds a network of your own. Build it, and load best_model/model.safetensors into it.")
    if str(kind) not in KINDS:
        raise UserError(f"{path} holds a model of kind {kind}, and this lmtrain knows {', '.join(KINDS)}. Upgrade it.")
    return pkgutil.resolve_name(KINDS[str(kind)])

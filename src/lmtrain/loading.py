"""From a stored model to the task that can use it."""

import pkgutil
from pathlib import Path

from lmtrain.core.errors import UserError
from lmtrain.core.files import StrPath, read_json
from lmtrain.core.stored import RECORD_FILE, TrainedModel, locate, read_checkpoint, read_record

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
        checkpoint = read_checkpoint(path)
        return _task(checkpoint.get("kind"), path).from_checkpoint(checkpoint, path)
    if not (path / RECORD_FILE).exists():  # upstream Kronos wrote it
        kind = "kline_predictor" if "learn_te" in read_json(path / "config.json") else "kline_tokenizer"
        return _task(kind, path).from_folder(path, {})
    record = read_record(path)
    return _task(record.get("kind"), path).from_folder(path, record.get("data", {}))


def _task(kind: object, path: Path) -> type[TrainedModel]:
    if str(kind) not in KINDS:
        raise UserError(f"{path} holds a model of kind {kind}, and this lmtrain knows {', '.join(KINDS)}. Upgrade it.")
    return pkgutil.resolve_name(KINDS[str(kind)])

"""From a stored model to the task that can use it."""

import pkgutil
from pathlib import Path

from lmtrain.core.errors import UserError
from lmtrain.core.files import StrPath, read_json
from lmtrain.core.stored import RECORD_FILE, TrainedModel, check_version, locate, read_checkpoint

# The only classes that a model's files can lead to.
KINDS = {
    "kline_tokenizer": "lmtrain.kline.trained_tokenizer:TrainedTokenizer",
    "transformer_lm": "lmtrain.text.trained_causal:TrainedLanguageModel",
    "transformer_lm_classic": "lmtrain.text.trained_causal:TrainedLanguageModel",
    "mor_lm": "lmtrain.text.trained_causal:TrainedLanguageModel",
    "transformer_mlm": "lmtrain.text.trained_masked:TrainedMaskedModel",
    "seq2seq": "lmtrain.translation.trained:TrainedTranslator",
}


def load_model(model: StrPath) -> TrainedModel:
    path = locate(model)
    if path.is_file():
        checkpoint = read_checkpoint(path)
        return _task(checkpoint.get("kind"), path).from_checkpoint(checkpoint, path)
    if not (path / RECORD_FILE).exists():  # upstream Kronos wrote it
        return _task("kline_tokenizer", path).from_folder(path, {})
    record = read_json(path / RECORD_FILE)
    check_version(record, path / RECORD_FILE)
    return _task(record.get("kind"), path).from_folder(path, record.get("data", {}))


def _task(kind: object, path: Path) -> type[TrainedModel]:
    if str(kind) not in KINDS:
        raise UserError(f"{path} holds a model of kind {kind}, and this lmtrain knows {', '.join(KINDS)}. Upgrade it.")
    return pkgutil.resolve_name(KINDS[str(kind)])

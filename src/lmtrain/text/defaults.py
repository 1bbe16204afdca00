"""The defaults of the text models that conf/ cannot hold, as they follow from the data or from `init_from`.

Each function whose name ends in `defaults` is one task's `defaults`. It returns settings by dotted name, and a mapping
for a whole section.
"""

import logging
import math
from collections import Counter
from contextlib import suppress
from typing import Any

from lmtrain.config.trainer import count_ranks, on_this_machine
from lmtrain.core.settings import Values, build
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import UserError
from lmtrain.text import sizing
from lmtrain.text.corpus.prepare import Corpus, LineFilter, documents_of
from lmtrain.text.tokenizer import TextTokenizer
from lmtrain.text.trained import TrainedTextModel

log = logging.getLogger(__name__)

_MOST_COUNTED = 32_000_000  # bytes of text. The size of a longer one is taken to be that of its files.
# Our own recipe, Muon at a high rate, makes a pretrained model worse, and at its size costs most of a step.
_PRETRAINED_OPTIMIZER = {"_target_": "lmtrain.core.optim.adamw", "lr": 1e-4}
_LORA_RATE = 5e-4
_ENCODER_RATE = 2e-4
_ENCODER_WIDTH = 384  # MiniLM's, for which that rate was chosen. A wider encoder needs a lower one.
_CHAT_CONTEXT = 1024
_PRETRAINED_ON_CHATS = {
    "data.batch_size": 8,
    "data.val_limit": 32,
    "epoch_limit": 2,
    "eval_every": 50,
    "checkpoint_every": 100,
}
_PRETRAINED_CLASSIFIER = {
    "model.dropout": 0.0,
    "model.mask_ratio": 0.1,
    "trainer.max_steps": 1300,
    "epoch_limit": 10,
    "eval_every": 260,
    "checkpoint_every": 260,
}


def transformer_defaults(values: Values, source: TrainedTextModel | None) -> dict[str, Any]:
    defaults: dict[str, Any] = {"data.words": "standard"}  # llama.cpp knows this way to cut text into words
    if source and source.is_pretrained:
        defaults["optim"] = _PRETRAINED_OPTIMIZER | {"betas": [0.9, 0.99], "weight_decay": 0.0}
    if values.get("lora.rank"):
        if source is None:
            raise UserError("lora.rank adapts a model that is trained already. Name one with init_from=.")
        defaults["optim.lr"] = _LORA_RATE
    return defaults | causal_defaults(values, source)


def causal_defaults(values: Values, source: TrainedTextModel | None) -> dict[str, Any]:
    if not _holds_chats(values["data"]):
        return _samples_as_in(source) | _fitted_to_budget(values, source)
    if source and source.is_pretrained:
        return {"data.mode": "chats", "data.context": chat_context(source)} | _PRETRAINED_ON_CHATS
    return {"data.mode": "chats", "data.context": chat_context(source)}


def chat_context(source: TrainedTextModel | None) -> int:
    return min(_CHAT_CONTEXT, source.positions) if source and source.is_pretrained else _CHAT_CONTEXT


def masked_defaults(values: Values, source: TrainedTextModel | None) -> dict[str, Any]:
    defaults = _samples_as_in(source) | _fitted_to_budget(values, source)
    if source and source.is_pretrained:
        defaults["optim"] = _PRETRAINED_OPTIMIZER
    return defaults


def classifier_defaults(values: Values, source: TrainedModel | None) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if source and source.is_pretrained:
        defaults["optim"] = _PRETRAINED_OPTIMIZER
    if source and source.network.config.transformers:
        rate = _ENCODER_RATE * min(1, _ENCODER_WIDTH / source.network.config.width) ** 2
        defaults |= {"optim.lr": rate} | _PRETRAINED_CLASSIFIER
    return defaults


def _fitted_to_budget(values: Any, source: TrainedTextModel | None) -> dict[str, Any]:
    """Size a new model by its FLOPs and its text. A budget in steps or epochs leaves the sizes of conf/."""
    given = {name: values[name] for name in values["given"] if values.get(name) is not None}
    is_in_steps = not values["flops"] and given.keys() & {"trainer.max_steps", "epochs"}
    if source or is_in_steps or not values.get("auto_size"):
        return {}
    corpus, trainer = build(Corpus, values["data"]), on_this_machine(values["trainer"])
    text_bytes, documents = _measure(corpus)
    if not text_bytes:
        return {}  # reading the data will refuse it
    on_gpu = trainer["accelerator"] == "cuda"
    flops = values["flops"] or sizing.usual_flops(text_bytes, on_gpu)
    if "model" in given:  # a file of that group, whose sizes then count as the user's
        given |= {name: values[name] for name in ("model.width", "model.layers", "model.heads") if values.get(name)}
    if corpus.tokenizer != "bpe":
        given["data.vocab_size"] = TextTokenizer.named(corpus.tokenizer, corpus.words).size
    job = sizing.Job(
        flops,
        text_bytes,
        given,
        on_gpu,
        ranks=count_ranks(trainer),
        sample_bytes=math.inf if corpus.mode == "packed" else text_bytes / documents,
        predicted=values.get("data.mask_ratio", 1.0),
        recursions=values.get("model.recursions", 1),
        end_layers=2 if values.get("model.sharing", "").startswith("middle") else 0,
    )
    chosen = {name: value for name, value in sizing.sized(job).items() if name not in given}
    if given.keys() & {"optim", "optim._target_"}:  # our rates would not suit it
        chosen = {name: value for name, value in chosen.items() if not name.startswith("optim.")}
    if not values["flops"]:
        chosen |= {"flops": flops, "trainer.max_steps": None}
    # PPMd reads about 3 MB a second, so it takes a twentieth of the run.
    chosen["data.ppmd_megabytes"] = float(min(32, max(2, round(8 * (values["minutes"] or flops / 4e12)))))
    _announce(values.updated({name: value for name, value in chosen.items() if name in values}), job)
    return chosen


def _measure(corpus: Corpus) -> tuple[int, float]:
    """Return the bytes of the training text, and the number of its documents or lines."""
    source = corpus.sources()["train"]
    size = documents = 0
    for document in documents_of(source, corpus.mode, LineFilter(), set(), Counter()):
        documents += 1
        for piece in document:
            size += len(piece.encode(errors="replace"))
            if size > _MOST_COUNTED:
                whole = max(size, source.stored_bytes())
                return whole, documents * whole / size
    return size, documents


def _announce(values: Values, job: sizing.Job) -> None:
    log.info(
        f"Sized for {job.flops:.2g} FLOPs and {job.text_bytes / 1e6:,.2f} MB of text: width {values['model.width']}, "
        f"{values['model.layers']} layers, a context of {values['data.context']}."
        + ("" if "flops" in job.given or values["minutes"] else " For more or less, give minutes=N or flops=N.")
    )


def _samples_as_in(source: TrainedTextModel | None) -> dict[str, Any]:
    """A fine-tune on plain text cuts its samples as its model did."""
    if source is None or source.is_foreign or source.data["mode"] == "chats":
        return {}
    return {"data.context": source.context, "data.mode": source.data["mode"]}


def _holds_chats(data: Values) -> bool:
    with suppress(UserError):  # reading the data will raise it again, in its place
        corpus = build(Corpus, data)
        if corpus.mode == "chats":
            return True
        if corpus.path or corpus.hub:
            return corpus.sources()["train"].holds_chats(corpus.text_column)
    return False

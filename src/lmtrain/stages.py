"""The tokenizer that a predictor builds on: the one named, that of `init_from`, or one that a first stage trains."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from lmtrain.checks import Settings, build_section, settle
from lmtrain.core.batches import evenly_spaced
from lmtrain.core.files import StrPath
from lmtrain.loading import load_model

if TYPE_CHECKING:
    from lmtrain.kline.trained_tokenizer import TrainedTokenizer

log = logging.getLogger(__name__)

_SHARED_BY_TRAINERS = ("accelerator", "devices", "num_nodes", "precision", "deterministic")


@dataclass
class Request:
    """What the user asked for."""

    experiment: str
    settings: Settings
    typed: set[str]  # the settings given on the command line
    swept: dict[str, Any] | None = None  # those that tell a sweep's job from the others; None outside a sweep
    first_stage: "Request | None" = None  # for a predictor: the tokenizer's experiment, under the same `debug=`


def named_tokenizer(settings: Settings, source: Any) -> "TrainedTokenizer | None":
    """None where a first stage has to train one. A fine-tune never gets a fresh one."""
    if not settings["tokenizer"]:
        return source and source.tokenizer
    named = tokenizer_of(settings["tokenizer"])
    if source:
        source.check_fit(named)
    return named


def tokenizer_of(model: StrPath) -> "TrainedTokenizer":
    from lmtrain.kline.trained_predictor import tokenizer_in  # other tasks need none of it

    return tokenizer_in(load_model(model))


def first_stage(request: Request) -> Request:
    """With the predictor's data, seed and devices, and a budget and a batch size of its own."""
    stage, settings, typed = request.first_stage, request.settings, request.typed
    assert stage is not None
    own = {"_target_"} | ({"batch_size"} if "data.batch_size" not in typed else set())
    stage.settings["data"] |= {name: value for name, value in settings["data"].items() if name not in own}
    stage.settings["trainer"] |= {
        name: value for name, value in settings["trainer"].items() if name in _SHARED_BY_TRAINERS
    }
    stage.settings["seed"], stage.swept = settings["seed"], None if request.swept is None else {}
    if settings["tokenizer_steps"]:
        stage.settings["trainer"]["max_steps"] = settings["tokenizer_steps"]
    settle(stage.settings, stage.typed)
    return stage


def untrained_tokenizer(stage: Request) -> "TrainedTokenizer":
    """To check the predictor's settings with, before the first stage takes its time."""
    from lmtrain.kline.tokenizer import KlineTokenizer
    from lmtrain.kline.trained_tokenizer import TrainedTokenizer

    return TrainedTokenizer(KlineTokenizer(build_section(stage.settings["model"])), {})


def report_changed_tokens(source: Any, tokenizer: "TrainedTokenizer", data: Any) -> None:
    if not source or not source.has_another_tokenizer(tokenizer):
        return
    windows = data.windows["val"]
    x = windows[evenly_spaced(len(windows), data.eval_batch_size)]
    before, after = (torch.stack(model.network.encode(x)) for model in (source.tokenizer, tokenizer))
    coarse, fine = (before != after).flatten(1).float().mean(1)
    log.warning(
        f"With this tokenizer {coarse:.0%} of the coarse tokens and {fine:.0%} of the fine ones changed, "
        f"on {before[0].numel():,} validation candles. The predictor has to learn those anew."
    )

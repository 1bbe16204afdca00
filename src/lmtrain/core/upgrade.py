"""The only code that knows an earlier format. It turns a stored record into today's as the record is read.

It renames keys, and fills in what a later format added with the value that then applied. Nothing after it asks how
old a run is. It keeps stored work usable, but no fault alive: a model that read its data wrongly opens whole, and then
reads new data rightly. A change of format raises `FORMAT_VERSION`, and adds one step to `upgrade`.
"""

from pathlib import Path
from typing import Any

from lmtrain.core.byte_level import is_ours, read_definition
from lmtrain.errors import as_user_error
from lmtrain.files.digests import digest
from lmtrain.files.writing import read_yaml

FORMAT_VERSION = 2

Record = dict[str, Any]

_CALLBACKS_IN_1 = {"Keeper": "CheckpointCallback", "Reporter": "ProgressCallback"}
_DAY = 24 * 60 * 60 * 10**6  # in microseconds, as a record has its `period`


def upgrade(record: Record, path: Path) -> Record:
    """Return the content of a checkpoint or of one of our JSON files, which was read from `path`, in today's format."""
    with as_user_error(f"{path} is damaged", "Restore it from a copy.", AttributeError, LookupError, TypeError):
        if record["format_version"] < 2 and "identity" in record:
            record = _run_from_1(record, path.parent)
        elif record["format_version"] < 2 and "kind" in record:
            record = _model_from_1(record, path) | _own_code_from_1(record, path)
        elif record["format_version"] < 2 and "forecasts" in record:
            record = record | {"forecasts": _forecasts_from_1(record["forecasts"])}
    return record | {"format_version": FORMAT_VERSION}


def always_added_epsilon(format_version: Any) -> Any:
    """Whether the rows of a token table were scaled with Kronos's 1e-5 even where their deviation was tiny."""
    return format_version < 2


def _run_from_1(run: Record, folder: Path) -> Record:
    """Gather the settings, which `run.json` did not hold.

    `config.yaml` has them all, but with each `auto` resolved. The identity has those that decide the result, as given.
    """
    settings = _read_config(folder)
    settings.get("trainer", {}).pop("max_epochs", None)  # it followed from the budget
    given = {
        name: value
        for name, value in run["identity"].items()
        if name != "experiment" and "fingerprint" not in name and not str(value).startswith("a file with the digest")
    }
    given |= run["stopping"] | {"trainer.max_steps": run["steps"], "flops": None, "epochs": None}
    if not settings:
        given |= run["batching"]["on_device"] | {"epoch_limit": None}
    for name, value in given.items():
        *sections, last = name.split(".")
        section = settings
        for key in sections:
            section = section.setdefault(key, {})
        section[last] = value
    # Which file of conf/ was chosen was not stored. For these two groups, the target's name tells.
    choices = {group: settings[group]["_target_"].rpartition(".")[2] for group in ("optim", "schedule")}
    return run | {"settings": settings, "choices": choices, "typed": []}


def _model_from_1(model: Record, path: Path) -> Record:
    model = dict(model)
    if "callbacks" in model:
        model["callbacks"] = {_CALLBACKS_IN_1.get(name, name): state for name, state in model["callbacks"].items()}
    data = model.get("data", {})
    if str(model["kind"]).startswith("kline_") and data:
        hints = {"adjust": False, "repair": False} | data.get("hints", {})  # The files were taken at their word.
        model["data"] = _with_timezone(data | {"hints": hints})
    if model["kind"] == "kline_predictor" and "tokenizer" in model:
        model["tokenizer"] = _model_from_1(model["tokenizer"], path)
    if data.get("tokenizer") == "init_from" and "pretrained" not in data:
        # A fine-tune has its model's tokenizer, so one that we did not train shows that the model was pretrained.
        definition = model.get("tokenizer") or read_definition(path.with_name("tokenizer.json"))
        model["data"] = data | {"pretrained": not is_ours(definition)}
    if model["kind"] == "text_classifier" and data:
        model["data"] = _with_blend(model["data"])
    if model["kind"] == "seq2seq" and data:
        model["data"] = _without_words({"sentences": {}} | data)  # With no rules learnt, the general ones apply.
    if model["kind"] == "custom" and "recipe" not in model:
        config = _read_config(path.absolute().parents[1])  # above checkpoints/ or best_model/
        model["recipe"] = {name: config[name] for name in ("module", "model", "data", "seed") if name in config}
    return model


def _with_blend(data: Record) -> Record:
    """A classifier was its network at a temperature. It gave one label, from the start of a text."""
    data = dict(data)
    blend = {"weights": {"network": 1 / data.pop("temperature", 1.0)}, "multi_label": False}
    return data | {"blend": blend, "rival": None, "windows": False}


def _without_words(data: Record) -> Record:
    """Replace the words that a translator kept of its training text by digests. Addresses and long numbers go."""
    rules = dict(data["sentences"])
    for name in rules.keys() & {"abbreviations", "starters", "openers"}:
        rules[name] = sorted(map(digest, rules[name]))
    rules["followers"] = {digest(word): sorted(map(digest, rest)) for word, rest in rules.get("followers", {}).items()}
    if "copying" not in data:
        return data | {"sentences": rules}
    copying = dict(data["copying"])
    words = [word for word in copying.pop("words").split() if sum(map(str.isdigit, word)) <= 4]
    copying["digests"] = " ".join(sorted(digest(word) for word in words if not {"@", "/", "_"} & set(word)))
    return data | {"sentences": rules, "copying": copying}


def _own_code_from_1(model: Record, path: Path) -> Record:
    """Tell a variant by the settings of its run. An export that has left its run folder says nothing of them."""
    run_dir = path.absolute().parents[min(1, len(path.absolute().parents) - 1)]  # above checkpoints/ or best_model/
    if model["kind"] in ("custom", "lightning_module") or not (run_dir / "run.json").is_file():
        return {}
    config = _read_config(run_dir)
    classes = {"module": config.get("module"), "config": config.get("model", {}).get("_target_")}
    own = {role: name for role, name in classes.items() if name and not name.startswith("lmtrain.")}
    if not own:
        return {}
    built = {"module": classes["module"], "arguments": {}, "layers": [], "is_plain_folder": False}
    return {"own_code": built | own | {"names": list(own.values())}}


def _forecasts_from_1(metrics: Record) -> Record:
    """Drop `verdict`. In the results from before there were rivals it was the only one, and was on direction."""
    metrics = dict(metrics)
    return {"direction_verdict": metrics.pop("verdict", None), "risk_ratio": None} | metrics


def _with_timezone(data: Record) -> Record:
    """Tell the zone in which a model reads new candles from the one in which its own were read.

    Daily candles with an offset were once read in UTC, which put those from east of Greenwich at 10:00 or later on the
    day before. The training files are still read so, because the splits and the fingerprint rest on those times.
    """
    hints = data.get("hints", {})
    is_daily = (data.get("period") or 0) >= _DAY
    hours = [time[11:13] for period in data.get("trained_on", []) for time in period]  # of 2020-01-05 15:00:00
    if is_daily and hints.get("timezone") in (None, "UTC") and any(hour >= "10" for hour in hours):
        return data | {"hints": hints | {"timezone": "UTC"}, "timezone": None}
    return data | {"timezone": hints.get("timezone")}


def _read_config(run_dir: Path) -> Record:
    path = run_dir / "config.yaml"
    return read_yaml(path) if path.is_file() else {}

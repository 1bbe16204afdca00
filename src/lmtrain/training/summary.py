"""The last thing that a run prints."""

import shlex
import shutil
import sys
from typing import Any

from lmtrain.config.overrides import as_typed
from lmtrain.training.run_folder import Run

STILL_IMPROVING = 0.01  # a gain over the last quarter of the run that is worth more steps


def summarise(run: Run, baseline: str, next_verb: list[str]) -> str:
    """Describe a complete run. `baseline` names the trivial method, and `next_verb` is a command to suggest."""
    results = run.results
    metrics, headline = results["metrics"], results["headline"]
    ending = f"Stopped early, as {results['stop_reason']}," if results["status"] == "stopped_early" else "Finished"
    passes = "" if results["passes"] is None else f": {results['passes']:.3g} passes over the training data"
    lines = [
        f"{ending} after {results['step']:,} steps and {results['train_seconds']:.0f} s of training{passes}.",
        _trend(results),
        *_fine_tune(results),
    ]
    if results["skipped_steps"]:
        lines.append(f"Steps skipped for numbers that were not finite: {results['skipped_steps']:,}.")
    lines += ["", f"The best checkpoint (step {results['best_step']:,}), {_scored(results)}:"]
    lines += [*_table(metrics), ""]

    trivial = metrics.get(headline.replace("/", "/baseline_"))
    beside = "" if trivial is None else f", beside {trivial:.4g} for {baseline}"
    lines.append(f"{headline} is {metrics[headline]:.4g}{beside}.")
    if "remark" in results:
        lines.append(results["remark"])
    if "repeat" in results:
        lines.append(
            f"To repeat this run with no clock, give these in place of the time: {as_typed(results['repeat'])}"
        )
    lines.append(f"Files: {run}")
    if next_verb:
        program = ["lmtrain"] if shutil.which("lmtrain") else [sys.executable, "-m", "lmtrain"]  # as after `make run`
        lines.append(f"Next:  {shlex.join([*program, *next_verb])}")
    return "\n".join(lines)


def _scored(results: dict[str, Any]) -> str:
    counts = [f"{scored:,} of {size:,} in {split}" for split, (scored, size) in results.get("scored", {}).items()]
    if not counts:
        return "on the whole of each split"
    return f"on evenly spaced examples, {' and '.join(counts)} (score_limit=null scores all)"


def _trend(results: dict[str, Any]) -> str:
    if results["step"] == 0:
        return "No step was taken."
    if results["best_step"] == 0:
        return "Validation never improved on step 0, so the best checkpoint holds the starting weights."
    if results["still_improving"]:
        budget = "more minutes" if "repeat" in results else "a larger trainer.max_steps"
        return f"Validation was still improving: {budget} with this run_dir will extend the run."
    return f"Validation had stopped improving, or gained under {STILL_IMPROVING:.0%} in the last quarter of the run."


def _fine_tune(results: dict[str, Any]) -> list[str]:
    scores = results.get("fine_tune")
    if not scores or results["step"] == 0:
        return []
    before, after = scores["before"], scores["after"]
    change = f"{results['monitor']} on the validation subset was {before:.4g} before"
    last = scores["last"]
    if f"{after:.4g}" != f"{before:.4g}":  # a difference that the figures do not show is none
        return [f"Fine-tuning helped: {change} and {after:.4g} after."]
    if f"{last:.4g}" == f"{before:.4g}":
        return [f"Fine-tuning changed nothing: {change} and {last:.4g} after."]
    return [f"Fine-tuning made things worse: {change} and {last:.4g} after. Try a lower optim.lr, in a new run folder."]


def _table(metrics: dict[str, float]) -> list[str]:
    splits = dict.fromkeys(name.partition("/")[0] for name in metrics)
    names = dict.fromkeys(name.partition("/")[2] for name in metrics)
    width = max(map(len, names)) + 2
    cells = {name: f"{score:10.4g}" for name, score in metrics.items()}
    rows = [f"  {name:{width}}" + "".join(cells.get(f"{split}/{name}", " " * 10) for split in splits) for name in names]
    return ["  " + " " * width + "".join(f"{split:>10}" for split in splits), *rows]

"""A sweep's jobs as one table, best first, with a row for all the seeds of each setting."""

import io
import math
from collections import defaultdict
from itertools import groupby
from statistics import fmean, stdev
from typing import Any

import pandas as pd

from lmtrain.files.output import write_delimited

Job = dict[str, Any]  # its `folder` and swept `settings`, with its results or its `error`
Row = dict[str, Any]

_SCORES = ["metric", "mean", "spread", "seeds", "parameters", "seconds"]


def cost(job: Job) -> float:
    """Return the job's headline score, turned so that lower is better."""
    score = job["metrics"][job["headline"]]
    return -score if job["headline_rises"] else score


def table(jobs: list[Job]) -> list[Row]:
    by_settings = defaultdict(list)
    for job in {job["folder"]: job for job in jobs}.values():  # a search may draw the same settings twice
        by_settings[tuple((name, str(value)) for name, value in job["settings"].items() if name != "seed")].append(job)
    rows = [_row(seeds) for seeds in sorted(by_settings.values(), key=_order)]
    # Scores of different kinds, as of a masked and a causal model, are ranked apart.
    return [
        {"rank": place if metric else None} | row
        for metric, alike in groupby(rows, key=lambda row: row["metric"])
        for place, row in enumerate(alike, 1)
    ]


def _finished(seeds: list[Job]) -> list[Job]:
    return [job for job in seeds if "error" not in job]


def _order(seeds: list[Job]) -> tuple:
    done = _finished(seeds)
    if not done:
        return (math.inf,)
    return 0, done[0]["headline"], fmean(map(cost, done)), fmean(job["metrics"][job["monitor"]] for job in done)


def _row(seeds: list[Job]) -> Row:
    done, unfinished = _finished(seeds), [job for job in seeds if "error" in job]
    row = {name: "null" if value is None else value for name, value in seeds[0]["settings"].items() if name != "seed"}
    row |= dict.fromkeys(_SCORES) | {"seeds": len(done)}
    if done:
        scores = [job["metrics"][job["headline"]] for job in done]
        row |= {
            "metric": done[0]["headline"],
            "mean": fmean(scores),
            "spread": stdev(scores) if len(scores) > 1 else None,
            "parameters": done[0]["parameters"],
            "seconds": round(fmean(job["train_seconds"] for job in done), 1),
        }
    return row | {
        "status": unfinished[0]["status"] if unfinished else "finished",
        "folder": (min(done, key=cost) if done else seeds[0])["folder"],
        "error": unfinished[0]["error"] if unfinished else None,
    }


def to_csv(rows: list[Row]) -> str:
    content = io.BytesIO()
    write_delimited(pd.DataFrame(rows, dtype=object), content)
    return content.getvalue().decode()


def for_screen(rows: list[Row]) -> str:
    def as_text(cell: Any) -> str:
        if cell is None:
            return ""
        return f"{cell:.4g}" if isinstance(cell, float) else str(cell)

    table = pd.DataFrame([{name: as_text(cell) for name, cell in row.items()} for row in rows])
    lines = ["", table.drop(columns=["folder", "error"]).to_string(index=False), ""]
    lines += dict.fromkeys(f"Failed: {row['error']}" for row in rows if row["status"] == "failed")
    if rows[0]["rank"]:
        lines += ["The spread is the standard deviation over seeds.", f"Best:   {rows[0]['folder']}"]
    return "\n".join(lines)

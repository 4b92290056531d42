"""The paper's four analyses on one model: probes, route cuts, patches and the route search."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import lesion
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.papers.digits import task
from lesion.papers.digits.reported import CUTS, DEPTH, PROBES
from lesion.papers.protocol import Run
from lesion.results.result import Result
from lesion.stats.shares import share

_DIGITS = {"n": {"1", "2", "3"}, "b": {"5", "6"}, "d": {"8"}}
_COMPETENT = 0.95
Note = Callable[..., None]


def prompts(split: str) -> pd.DataFrame:
    rows = pd.DataFrame(task.splits()[split], columns=["n", "b", "d"])
    rows[["prompt", "answer"]] = [task.text(*row) for row in rows.to_numpy().tolist()]
    power = rows["b"] ** rows["d"]
    quantities = {"power": power, "quotient": rows["n"] / power, "floor": rows["n"] // power}
    return rows.assign(**quantities, value=rows["answer"].astype(int))


def measure(run: Run, model: Model, label: str, seed: int) -> None:
    """On a model of another depth, layers are scaled. A cut that would end inside a layer is not made."""

    def note(key: str, *values: float) -> None:
        run.log.add(f"{label} {key}", seed, *values)

    test = prompts("test")
    if len(model.tokenizer.encode(test["prompt"][0])) != task.PROMPT:
        raise LesionError(f"{quote(model.name, 200)} is no model of the digit task. Make one with --train.")
    right = lesion.run(model, test, keep_logits=False).correct.numpy()
    note("accuracy", *share(right))
    if right.mean() < _COMPETENT:
        run.log.warnings.append(f"{label} gets only {right.mean():.1%} right, so it does not do the task.")

    both = pd.concat([prompts("validation"), test], ignore_index=True)
    # Position 10 holds the answer's first digit.
    longer = both.assign(prompt=both["prompt"] + both["answer"].str[0], answer=" " + both["answer"].str[1])
    probe = partial(lesion.probe, model, kind="numeric", seed=seed, progress=run.progress.shown)
    for key, _, position, layer, *_ in PROBES:
        site = probe(longer, target=key, at=position, layers=layer * model.n_layers // DEPTH, holdout=0)
        row = site.tables["sites"].iloc[0]
        note(f"{key} score", row["score"], row["low"], row["high"])
        note(f"{key} untrained", row["untrained"])

    # Routes are found on one half of the held-out intersections, and scored on the other.
    options: dict[str, Any] = {"at": "each", "layers": 0, "holdout": 0.5, "untrained": False}
    _routes(note, model, probe(both, target="d", routes=True, factors="n,b,d", **options))


def _routes(note: Note, model: Model, result: Result) -> None:
    cuts = {
        (row["end"], row["n_layers"]): row
        for row in result.tables["cuts"].to_dict("records")
        if row["source"] == "8"
    }
    for end, n, _ in CUTS:
        if row := cuts.get((end, n * model.n_layers / DEPTH)):
            note(f"cut {end} {n}", row["accuracy"], row["accuracy_low"], row["accuracy_high"])
    patches = result.tables.get("patches", pd.DataFrame(columns=["source"]))
    for row in patches[patches["source"] == "8"].to_dict("records"):
        for name in ("kept", "donor"):
            if not np.isnan(row[name]):
                note(f"patch {row['factor']} {name}", row[name], row[f"{name}_low"], row[f"{name}_high"])
    for row in result.tables["sensitivity"].to_dict("records"):
        name = f"routes {row['threshold']:g}"
        note(f"{name} accuracy", row["accuracy"], row["accuracy_low"], row["accuracy_high"])
        note(f"{name} random", row["random"], row["random_low"], row["random_high"])
        note(f"{name} edges", row["share_of_edges"])
    routes = result.tables["routes"]
    routes = routes[routes["threshold"] == result.summary["routes"]["threshold"]]
    into = {name: set(routes["source"][routes["destination"] == name]) for name in ("8", "the answer")}
    note("routes into d", len(into["8"] & (_DIGITS["n"] | _DIGITS["b"])))
    note("routes into answer", sum(bool(into["the answer"] & own) for own in _DIGITS.values()))

"""The paper's four analyses on one model: probes, route cuts, patches and the route search."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import lesion
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.papers.claims import Log
from lesion.papers.digits import task
from lesion.papers.digits.reported import CUTS, DEPTH, PROBES
from lesion.results.result import Result
from lesion.stats.shares import share

_DIGITS = {"n": {"1", "2", "3"}, "b": {"5", "6"}, "d": {"8"}}
_COMPETENT = 0.95


def prompts(split: str) -> pd.DataFrame:
    rows = pd.DataFrame(task.splits()[split], columns=["n", "b", "d"])
    rows[["prompt", "answer"]] = [task.text(*row) for row in rows.to_numpy().tolist()]
    power = rows["b"] ** rows["d"]
    quantities = {"power": power, "quotient": rows["n"] / power, "floor": rows["n"] // power}
    return rows.assign(**quantities, value=rows["answer"].astype(int))


def measure(log: Log, model: Model, progress: bool) -> None:
    """On a model of another depth, layers are scaled. A cut that would end inside a layer is not made."""
    test = prompts("test")
    if len(model.tokenizer.encode(test["prompt"][0])) != task.PROMPT:
        raise LesionError(f"{quote(model.name, 200)} is no model of the digit task. Make one with --train.")
    right = lesion.run(model, test, keep_logits=False).correct.numpy()
    log.add("accuracy", *share(right))
    if right.mean() < _COMPETENT:
        log.warnings.append(f"{log.prefix}gets only {right.mean():.1%} right, so it does not do the task.")

    both = pd.concat([prompts("validation"), test], ignore_index=True)
    # Position 10 holds the answer's first digit.
    longer = both.assign(prompt=both["prompt"] + both["answer"].str[0], answer=" " + both["answer"].str[1])
    probe = partial(lesion.probe, model, kind="numeric", seed=log.seed, progress=progress)
    for key, _, position, layer, *_ in PROBES:
        site = probe(longer, target=key, at=position, layers=layer * model.n_layers // DEPTH, holdout=0)
        row = site.tables["sites"].iloc[0]
        log.add(f"{key} score", row["score"], row["low"], row["high"])
        log.add(f"{key} untrained", row["untrained"])

    # Routes are found on one half of the held-out intersections, and scored on the other.
    options: dict[str, Any] = {"at": "each", "layers": 0, "holdout": 0.5, "untrained": False}
    _routes(log, model, probe(both, target="d", routes=True, factors="n,b,d", **options))


def _routes(log: Log, model: Model, result: Result) -> None:
    from_d = result.tables["cuts"].query("source == '8'").to_dict("records")
    cuts = {(row["end"], row["n_layers"]): row for row in from_d}
    for end, n, _ in CUTS:
        if row := cuts.get((end, n * model.n_layers / DEPTH)):
            log.add_column(f"cut {end} {n}", row, "accuracy")
    patches = result.tables.get("patches", pd.DataFrame(columns=["source"]))
    for row in patches[patches["source"] == "8"].to_dict("records"):
        for name in ("kept", "donor"):
            if not np.isnan(row[name]):
                log.add_column(f"patch {row['factor']} {name}", row, name)
    for row in result.tables["sensitivity"].to_dict("records"):
        name = f"routes {row['threshold']:g}"
        log.add_column(f"{name} accuracy", row, "accuracy")
        log.add_column(f"{name} random", row, "random")
        log.add(f"{name} edges", row["share_of_edges"])
    routes = result.tables["routes"]
    routes = routes[routes["threshold"] == result.summary["routes"]["threshold"]]
    into = {name: set(routes["source"][routes["destination"] == name]) for name in ("8", "the answer")}
    log.add("routes into d", len(into["8"] & (_DIGITS["n"] | _DIGITS["b"])))
    log.add("routes into answer", sum(bool(into["the answer"] & digits) for digits in _DIGITS.values()))

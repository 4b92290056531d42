"""The paper's four analyses on one model: probes, route cuts, patches and the route search."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import lesion
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.methods.probes.untrained import untrained
from lesion.papers.claims import Log
from lesion.papers.digits import task
from lesion.papers.digits.reported import PROBES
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
    """Layers count from the input whatever the depth, as the paper's own models of two depths suggest."""
    test = prompts("test")
    if len(model.tokenizer.encode(test["prompt"][0])) != task.PROMPT:
        raise LesionError(f"{quote(model.name, 200)} is no model of the digit task. Make one with --train.")
    right = lesion.run(model, test, keep_logits=False).correct.numpy()
    log.add("accuracy", *share(right))
    if right.mean() < _COMPETENT:
        log.warnings.append(f"{log.prefix}gets only {right.mean():.1%} right, so it does not do the task.")

    both = pd.concat([prompts("validation"), test], ignore_index=True)
    probe = partial(lesion.probe, kind="numeric", untrained=False, seed=log.seed, progress=progress)
    for name, network in (("score", model), ("untrained", untrained(model, log.seed))):
        longer = _with_first_digit(network, both)
        for key, _, position, layer, *_ in PROBES:
            layer = min(layer % model.n_layers if layer < 0 else layer, model.n_layers - 1)
            row = (
                probe(network, longer, target=key, at=position, layers=layer, holdout=0)
                .tables["sites"]
                .iloc[0]
            )
            log.add(f"{key} {name}", row["score"], row["low"], row["high"])

    # Routes are found on one half of the held-out intersections, and scored on the other.
    options: dict[str, Any] = {"at": "each", "layers": 0, "holdout": 0.5}
    _routes(log, model, probe(model, both, target="d", routes=True, factors="n,b,d", **options))


def _with_first_digit(model: Model, rows: pd.DataFrame) -> pd.DataFrame:
    """Position 10 holds what this model itself says first. The true digit would give away the answer."""
    logits = lesion.run(model, rows).logits
    assert logits is not None
    said = model.tokenizer.convert_ids_to_tokens(logits.argmax(-1).tolist())
    return rows.assign(prompt=rows["prompt"] + said, answer=" " + rows["answer"].str[1])


def _routes(log: Log, model: Model, result: Result) -> None:
    for row in result.tables["cuts"].query("source == '8'").to_dict("records"):
        log.add_column(f"cut {row['end']} {row['n_layers']} of {model.n_layers}", row, "accuracy")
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
    circuit = result.summary["routes"]["circuit"] or result.summary["routes"]
    log.add("circuit kept", *(circuit[f"accuracy{end}"] / circuit["intact"] for end in ("", "_low", "_high")))
    log.add("circuit edges", circuit["share_of_edges"])
    log.add_column("circuit random", circuit, "random")
    routes = result.tables["routes"]
    routes = routes[routes["threshold"] == result.summary["routes"]["threshold"]]
    into = {name: set(routes["source"][routes["destination"] == name]) for name in ("8", "the answer")}
    log.add("routes into d", len(into["8"] & (_DIGITS["n"] | _DIGITS["b"])))
    log.add("routes into answer", sum(bool(into["the answer"] & digits) for digits in _DIGITS.values()))

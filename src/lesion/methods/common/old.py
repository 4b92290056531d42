"""Checks of the options that methods share. They need no model, so a command can make them first."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral, Real

from lesion.errors import LesionError, quote
from lesion.units import split_list

ABLATIONS = ("zero", "mean", "resample")
COMPENSATIONS = ("refit", "mean", "none")
METRICS = ("logit_difference", "log_probability", "kl")


def check_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise LesionError(f"There is no {what} {quote(value)}. Use one of: {', '.join(choices)}.")


def check_shared(
    *, seed: object, ablation: object = "zero", holdout: object = 0, metric: object = None
) -> None:
    check_choice("ablation", ablation, ABLATIONS)
    if metric is not None and not callable(metric):
        check_choice("metric", metric, METRICS)
    if not isinstance(holdout, Real) or not 0 <= float(holdout) < 1:
        raise LesionError(
            f"The holdout is {quote(holdout)}. Give a fraction from 0 up to but not 1, such as 0.25."
        )
    check_count("seed", seed, 0)


def check_min_gain(min_gain: object) -> None:
    if not isinstance(min_gain, Real) or not 1 <= float(min_gain) < float("inf"):
        raise LesionError(f"The minimum gain is {quote(min_gain)}. Give a factor of 1 or more, such as 1.25.")


def check_count(what: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise LesionError(f"The {what} is {quote(value)}. Give a whole number, {least} or more.")


def check_number(what: str, value: object, *, zero: bool = False) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < float("inf") or not (value or zero):
        raise LesionError(
            f"The {what} is {quote(value)}. Give a number {'of 0 or more' if zero else 'above 0'}."
        )


def check_pruning(
    sparsity: object, compensation: object, length: object, windows: object, eval_windows: object
) -> None:
    if not isinstance(sparsity, Real) or not 0 < float(sparsity) < 1:
        raise LesionError(
            f"The sparsity is {quote(sparsity)}. Give the share of heads to remove, between 0 and 1, "
            "such as 0.5."
        )
    check_choice("compensation", compensation, COMPENSATIONS)
    check_count("window length", length, 4)
    check_count("number of windows", windows)
    check_count("number of evaluation windows", eval_windows, 2)


def read_list(value: object, what: str) -> list[object]:
    items = split_list(value) if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    if not (listed := list[object](items)):
        raise LesionError(f"The list of {what} is empty. Name some, or leave it out.")
    return listed


def read_layers(value: object) -> list[int]:
    layers: set[int] = set()
    for item in read_list(value, "layers"):
        found = (
            re.fullmatch("([0-9]{1,4})(?:-([0-9]{1,4}))?", str(item))
            if isinstance(item, str | Integral)
            else None
        )
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise LesionError(f"{quote(item)} is not a layer. Count from 0, as in 3,6,9 or 0-5.")
        layers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(layers)

"""Checks of the options that methods share. They need no model, so a command can make them first."""

from collections.abc import Sequence
from numbers import Integral, Real

from lesion.errors import LesionError, quote

ABLATIONS = ("zero", "mean", "resample")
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
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise LesionError(f"The seed is {quote(seed)}. Give a whole number, 0 or more.")


def check_min_gain(min_gain: object) -> None:
    if not isinstance(min_gain, Real) or not 1 <= float(min_gain) < float("inf"):
        raise LesionError(f"The minimum gain is {quote(min_gain)}. Give a factor of 1 or more, such as 1.25.")

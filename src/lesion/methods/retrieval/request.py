"""The options of a retrieval study, checked before any model is needed."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeVar

from lesion.errors import LesionError, quote
from lesion.methods.common import old as options
from lesion.units import split_list

if TYPE_CHECKING:
    from lesion.data.needles.reading import NeedleSet

T = TypeVar("T", int, float)
_MAX_TRIALS = 100_000
TABLES = (
    *("scores", "layers", "groups", "trials", "tokens"),
    *("ablation", "specificity", "questions", "cache", "rescue"),
)


@dataclass(frozen=True)
class Request:
    lengths: list[int]
    depths: list[float]
    top: list[int]
    counts: tuple[int, int]
    """Of trials to detect with, and held out."""


def read_request(
    *,
    length: object,
    depths: object,
    top: object,
    trials: int,
    holdout: float,
    score: str,
    ablation: str,
    max_new_tokens: int | None,
) -> Request:
    options.check_choice("score", score, ("direct", "bare"))
    options.check_choice("ablation", ablation, ("query", "output"))
    options.check_count("number of trials", trials)
    if trials > _MAX_TRIALS:
        raise LesionError(f"The number of trials is {trials:,}. Give {_MAX_TRIALS:,} at most.")
    options.check_shared(seed=0, holdout=holdout)
    if max_new_tokens is not None:
        options.check_count("number of new tokens", max_new_tokens)
    if isinstance(length, str) and re.fullmatch(r"[0-9],[0-9]{3}|[0-9]+,0[0-9]{2}", length.strip()):
        raise LesionError(f"The length is {quote(length)}. Commas separate lengths, so write it without one.")
    held = min(round(trials * holdout), int(trials) - 1)
    return Request(
        _numbers(length, int, lambda n: n > 0, "lengths", "numbers of tokens, such as 128,512"),
        _numbers(
            depths, float, lambda x: 0 <= x <= 1, "depths", "fractions from 0 to 1, such as 0.1,0.5,0.9"
        ),
        _numbers(top, int, lambda n: n > 0, "numbers of heads", "whole numbers, such as 5,10,20"),
        (int(trials) - held, held),
    )


def _numbers(values: object, kind: type[T], fits: Callable[[T], bool], what: str, remedy: str) -> list[T]:
    items: Any = split_list(values) if isinstance(values, str) else values
    found: set[T] = set()
    try:
        for item in items if isinstance(items, Iterable) else [items]:
            allowed: Any = str | (Integral if kind is int else Real)
            if not isinstance(item, allowed) or not fits(kind(item)):
                raise ValueError
            found.add(kind(item))
    except ValueError:
        found.clear()
    if not found:
        raise LesionError(f"The {what} are {quote(values)}. Give {remedy}.")
    return sorted(found)


def check_uses(
    request: Request,
    *,
    literal: bool,
    needles: "NeedleSet | None",
    questions: object,
    cache: bool,
    rescue: bool,
) -> None:
    if literal and needles is not None:
        raise LesionError("--literal chooses among the built-in needles. Leave out either it or --needles.")
    if questions is None and not cache and not rescue:
        return
    if not request.counts[1]:
        raise LesionError(
            "--questions, --cache and --rescue need held-out trials. Raise --holdout or --trials."
        )
    if needles and not needles.can_be_split:
        raise LesionError(
            "--questions, --cache and --rescue need held-out needles, but all of these share a text or an "
            "answer. Add others."
        )

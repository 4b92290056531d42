"""Columns of labels, read as numbers or as classes."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import linalg, stats

from lesion.data.prompts import Prompt
from lesion.errors import LesionError, quote
from lesion.stats.bootstrap import Floats
from lesion.stats.ridge import Indices
from lesion.units import join

MOST_CLASSES = 100
_MISSING = re.compile(r"(?i)#?n/a|<na>|nan|null|#(?:value|div/0|ref|num|null)!|#name\?")
_FORMATTED = re.compile(r"[-+$€£]*[0-9][0-9.,'\s]*[%€]?")
# A column is tied to the target if chance would link them so closely less often than this.
_TIED = 0.001


@dataclass(frozen=True)
class Variable:
    name: str
    codes: Floats
    """[prompts, r]: a standardised number, or the class as a corner of a regular simplex."""
    levels: Indices
    """[prompts] the same for equal values. For numbers they rise with the value."""
    corners: Floats | None = None
    """[classes, r]."""

    def accuracy(self, predicted: Floats, rows: Indices) -> float:
        """Of [rows, r] predicted codes. NaN for a number."""
        if self.corners is None:
            return math.nan
        return float(((predicted @ self.corners.T).argmax(1) == self.levels[rows]).mean())

    def weights(self, rows: Indices) -> Floats:
        """[rows] of mean 1. Classes count equally, since erasing hardly moves a common one."""
        levels = self.levels[rows] * (self.corners is not None)
        weights: Floats = len(rows) / len(set(levels)) / np.bincount(levels)[levels]
        return weights


def columns_of(prompts: Sequence[Prompt]) -> list[str]:
    labels = dict.fromkeys(name for prompt in prompts for name in prompt.labels)
    return [
        *labels,
        *["answer"] * bool(prompts[0].answers),
        *["wrong_answer"] * bool(prompts[0].wrong_answers),
    ]


def cells(prompts: Sequence[Prompt], name: str) -> list[str]:
    """A column's text, with no value missing."""
    if name not in (known := columns_of(prompts)):
        theirs = f"Theirs are {quote(known, 200)}." if known else "Add one with a label for each prompt."
        raise LesionError(f"The prompts have no values in a column {quote(name)}. {theirs}")
    found = []
    for prompt in prompts:
        answers = {"answer": prompt.answers, "wrong_answer": prompt.wrong_answers}.get(name)
        text = unicodedata.normalize("NFC", answers[0] if answers else prompt.labels.get(name, "")).strip()
        if not answers and (not text or _MISSING.fullmatch(text)):
            mark = f" (it is {quote(text)})" * bool(text)
            raise LesionError(
                f"The {quote(name)} at {prompt.place} is missing{mark}. Fill it in or remove the row."
            )
        found.append(text)
    return found


def levels_of(prompts: Sequence[Prompt], name: str) -> Indices:
    """[prompts] equal where the values are, so that 1 is 1.0."""
    texts = cells(prompts, name)
    numbers = _numbers(texts)
    return np.unique(numbers if np.isfinite(numbers).all() else texts, return_inverse=True)[1]


def read_target(prompts: Sequence[Prompt], name: str, kind: str, warnings: list[str]) -> Variable:
    texts, levels, column = cells(prompts, name), levels_of(prompts, name), quote(name)
    numbers, count = _numbers(texts), levels.max() + 1
    if count == 1:
        raise LesionError(f"The target {column} is constant: it is {quote(texts[0])} in every row.")
    if kind == "auto":
        kind = "numeric" if len(set(numbers[np.isfinite(numbers)])) > max(2, count / 2) else "categorical"
        if kind == "numeric" and count <= 10 and (numbers == numbers.round()).all():
            warnings.append(f"{column} was read as a number. If it names classes, pass --kind categorical.")
    if kind == "categorical":
        return _classes(prompts, name, texts, levels, warnings)
    if len(bad := np.flatnonzero(~np.isfinite(numbers))):
        raise LesionError(
            f"The {column} at {prompts[bad[0]].place} is {quote(texts[bad[0]])}, which is missing or no "
            "finite number. Write it as in 1234.5, or pass --kind categorical."
        )
    dotted = [text for text in texts if "." in text]
    if 0 < len(dotted) < len(texts) and all(re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", t) for t in dotted):
        warnings.append(f"The points in {column} were read as decimal points, not as marks of thousands.")
    if kind == "log":
        numbers = np.sign(numbers) * np.log1p(np.abs(numbers))
    variable = _numeric(name, numbers, levels)
    if np.sort(variable.codes[:, 0] ** 2)[-max(len(numbers) // 50, 1) :].sum() > 0.5 * len(numbers):
        warnings.append(f"A few extreme values hold most of the variance of {column}. Try --kind log.")
    return variable


def _classes(
    prompts: Sequence[Prompt], name: str, texts: list[str], levels: Indices, warnings: list[str]
) -> Variable:
    sizes, column = np.bincount(levels), quote(name)
    if len(sizes) > MOST_CLASSES or len(sizes) > len(levels) / 2:
        commas = all(map(_FORMATTED.fullmatch, texts))
        raise LesionError(
            f"The target {column} has {len(sizes):,} classes in {len(levels):,} rows. "
            + ("Write numbers as in 1234.5." if commas else f"Merge them into {MOST_CLASSES} or fewer.")
        )
    if len(alone := np.flatnonzero(sizes[levels] == 1)):
        raise LesionError(
            f"The class {quote(texts[alone[0]])} of {column} has only one example, at "
            f"{prompts[alone[0]].place}. Add more, merge it with another, or remove the row."
        )
    if len({text.casefold() for text in texts}) < len(set(texts)):
        warnings.append(f"Some classes of {column} differ only in their capitals, and were kept apart.")
    numbers = np.isfinite(_numbers(texts))
    if {"NA", "?", "-"} & set(texts) or 0.5 < numbers.mean() < 1:
        warnings.append(f"Every value of {column} was read as a class. Remove any that mark a missing one.")
    elif not numbers.all() and all(map(_FORMATTED.fullmatch, texts)):
        warnings.append(f"{column} was read as classes. For numbers, write them as in 1234.5.")
    return _categorical(name, levels)


def _numbers(texts: Sequence[str]) -> Floats:
    """NaN where the text is no number."""
    found = np.full(len(texts), np.nan)
    for index, text in enumerate(texts):
        with suppress(ValueError):
            found[index] = np.nan if "_" in text else float(text.replace("−", "-"))
    return found


def _numeric(name: str, numbers: Floats, levels: Indices) -> Variable:
    scaled = numbers / np.abs(numbers).max()  # The squares of the largest floats would overflow.
    return Variable(name, ((scaled - scaled.mean()) / scaled.std())[:, None], levels)


def _categorical(name: str, levels: Indices) -> Variable:
    corners = linalg.helmert(int(levels.max()) + 1).T
    return Variable(name, corners[levels], levels, corners)


def covariates(
    prompts: Sequence[Prompt], target: Variable, rows: Indices, warnings: list[str]
) -> tuple[dict[str, Floats], list[str]]:
    """The [prompts, k] codes of the columns that only chance links to the target, and those tied to it.

    Holding them fixed keeps that chance out of the target's direction. A column that is really tied to
    the target may be its effect, and holding it fixed would hide that.
    """
    free, tied, room = {}, [], len(rows) // 4
    others = [_other(prompts, name) for name in columns_of(prompts) if name != target.name]
    for other in sorted(filter(None, others), key=lambda other: other.codes.shape[1]):
        if (size := other.codes.shape[1]) > room:
            continue
        chance, overlap = _link(target.codes[rows], other.codes[rows])
        if chance > _TIED:
            free[other.name], room = other.codes, room - size
        # An answer that follows from the target, or the reverse, is the behaviour under study.
        elif other.name != "wrong_answer" and (other.name != "answer" or overlap < 0.9):
            tied.append(other.name)
    if tied:
        warnings.append(
            f"The target goes along with {join(map(quote, tied[:5]))} in these prompts, so a probe or an "
            "erasure may act on that instead. Balance the prompts to tell them apart."
        )
    return free, tied


def _other(prompts: Sequence[Prompt], name: str) -> Variable | None:
    """None for a column that has gaps, is constant, or names single rows."""
    try:
        numbers, levels = _numbers(cells(prompts, name)), levels_of(prompts, name)
    except LesionError:
        return None
    if np.isfinite(numbers).all() and levels.max() >= 10:
        steps = np.diff(numbers)
        return None if (steps == steps[0]).all() else _numeric(name, numbers, levels)
    return _categorical(name, levels) if 0 < levels.max() < MOST_CLASSES else None


def _link(first: Floats, second: Floats) -> tuple[float, float]:
    """From Pillai's trace: the p-value of no linear link, and how much of the narrower the other explains."""
    a, b = (linalg.orth(codes - codes.mean(0), 1e-9) for codes in (first, second))
    if not a.size or not b.size:
        return 1.0, 0.0
    trace, ranks = float(((a.T @ b) ** 2).sum()), (a.shape[1], b.shape[1])
    return float(stats.chi2.sf((len(a) - 1) * trace, math.prod(ranks))), trace / min(ranks)

"""Columns of labels, read as numbers or as classes."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from lesion.data.prompts.prompt import Prompt
from lesion.errors import LesionError, quote
from lesion.stats.bootstrap import Floats
from lesion.stats.ridge import Indices

MOST_CLASSES = 100
_MISSING = re.compile(r"(?i)#?n/a|<na>|nan|null|#(?:value|div/0|ref|num|null)!|#name\?")
_FORMATTED = re.compile(r"[-+$€£]*[0-9][0-9.,'\s]*[%€]?")
_MARKS = ("NA", "na", "?", "-", "--", "–", "—", ".")
_ANSWERS = ("answer", "wrong_answer")
# So few values are read as classes, which hold any function of a number too.
_FEW = 10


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


def texts_of(prompts: Sequence[Prompt], name: str) -> list[str]:
    """A column's text, which is empty in a gap."""
    found = []
    for prompt in prompts:
        answers = {"answer": prompt.answers, "wrong_answer": prompt.wrong_answers}.get(name)
        found.append(
            unicodedata.normalize("NFC", str(answers[0]) if answers else prompt.labels.get(name, ""))
        )
    return [text.strip() for text in found]


def cells(prompts: Sequence[Prompt], name: str) -> list[str]:
    """A column's text, with no value missing."""
    if name not in (known := columns_of(prompts)):
        theirs = f"Theirs are {quote(known, 200)}." if known else "Add one with a label for each prompt."
        raise LesionError(f"The prompts have no values in a column {quote(name)}. {theirs}")
    found = texts_of(prompts, name)
    for prompt, text in zip(prompts, found, strict=True):
        if name not in _ANSWERS and (not text or _MISSING.fullmatch(text)):
            mark = f" (it is {quote(text)})" * bool(text)
            raise LesionError(
                f"The {quote(name)} at {prompt.place} is missing{mark}. Fill it in or remove the row."
            )
    return found


def ranks(texts: Sequence[str]) -> Indices:
    """[texts] equal where the values are, so that 1 is 1.0."""
    numbers = numbers_in(texts)
    return np.unique(numbers if np.isfinite(numbers).all() else texts, return_inverse=True)[1]


def levels_of(prompts: Sequence[Prompt], name: str) -> Indices:
    return ranks(cells(prompts, name))


def read_target(prompts: Sequence[Prompt], name: str, kind: str, warnings: list[str]) -> Variable:
    """`auto` refuses a column whose readings would give different results."""
    texts, column, guessed = cells(prompts, name), quote(name), kind == "auto"
    numbers, levels = numbers_in(texts), ranks(texts)
    if not levels.any():
        raise LesionError(f"The target {column} is constant: it is {quote(texts[0])} in every row.")
    _check_points(prompts, column, texts, kind)
    if guessed:
        kind = _guess(column, numbers, levels)
    if kind == "categorical":
        if guessed and name not in _ANSWERS:
            _check_spelling(prompts, column, texts)
        return _classes(prompts, name, texts, levels)
    if len(bad := np.flatnonzero(~np.isfinite(numbers))):
        raise LesionError(
            f"The {column} at {prompts[bad[0]].place} is {quote(texts[bad[0]])}, which is missing or no "
            "finite number. Write it as in 1234.5, or pass --kind categorical."
        )
    if kind == "log":
        numbers = np.sign(numbers) * np.log1p(np.abs(numbers))
    variable = numeric(name, numbers, levels)
    if np.sort(variable.codes[:, 0] ** 2)[-max(len(numbers) // 50, 1) :].sum() > 0.5 * len(numbers):
        extreme = f"A few extreme values hold most of the variance of {column}"
        if guessed:
            raise LesionError(f"{extreme}. Pass --kind log, or --kind numeric to probe for it as it is.")
        warnings.append(f"{extreme}, so R² is mostly about those rows.")
    return variable


def _guess(column: str, numbers: Floats, levels: Indices) -> str:
    values = np.unique(numbers[np.isfinite(numbers)])
    if len(values) <= max(2, (levels.max() + 1) / 2):
        return "categorical"
    if not np.isfinite(numbers).all() or (values != values.round()).any():
        return "numeric"
    if len(values) <= _FEW:
        return "categorical"
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    if numbered and len(values) <= min(MOST_CLASSES, len(levels) / 2):
        raise LesionError(
            f"The target {column} runs from {values[0]:.0f} to {values[-1]:.0f}, as both a quantity and "
            "numbered classes would. Pass --kind numeric or --kind categorical."
        )
    return "numeric"


def _check_points(prompts: Sequence[Prompt], column: str, texts: list[str], kind: str) -> None:
    """Refuse 1.500 beside 250. Where all or none have a point, the two readings differ only in scale."""
    dotted = [row for row, text in enumerate(texts) if "." in text]
    thousands = all(re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", texts[row]) for row in dotted)
    if kind != "categorical" and thousands and 0 < len(dotted) < np.isfinite(numbers_in(texts)).sum():
        text = texts[dotted[0]]
        raise LesionError(
            f"The {column} at {prompts[dotted[0]].place} is {quote(text)}, whose point may mark decimals or "
            f"thousands. Write such values as {text}0 or as {text.replace('.', '')}."
        )


def _check_spelling(prompts: Sequence[Prompt], column: str, texts: list[str]) -> None:
    """Refuse values that may not be meant as separate classes."""
    keep = "or pass --kind categorical to keep every value as a class."
    finite, spelled = np.isfinite(numbers_in(texts)), dict[str, str]()
    worded, stray = any(char.isalnum() for text in set(texts) for char in text), finite.mean() > 0.5
    for prompt, text, number in zip(prompts, texts, finite, strict=True):
        where = f"The {column} at {prompt.place} is {quote(text)}"
        if (worded and text in _MARKS) or (stray and not number):
            raise LesionError(f"{where}, which may mark a missing value. Remove such rows, {keep}")
        if (other := spelled.setdefault(text.casefold(), text)) != text and not number:
            raise LesionError(f"{where}, and elsewhere {quote(other)}. Use the same capitals, {keep}")
    if len(spelled) > _FEW and not finite.all() and all(map(_FORMATTED.fullmatch, texts)):
        raise LesionError(f"The target {column} holds formatted numbers. Write them as in 1234.5, {keep}")


def _classes(prompts: Sequence[Prompt], name: str, texts: list[str], levels: Indices) -> Variable:
    sizes, column = np.bincount(levels), quote(name)
    number = " If it is a quantity, pass --kind numeric." * bool(np.isfinite(numbers_in(texts)).all())
    if len(sizes) > MOST_CLASSES or len(sizes) > len(levels) / 2:
        raise LesionError(
            f"The target {column} has {len(sizes):,} classes in {len(levels):,} rows. Merge them into "
            f"{min(MOST_CLASSES, max(len(levels) // 2, 2))} or fewer, or add prompts.{number}"
        )
    if len(alone := np.flatnonzero(sizes[levels] == 1)):
        raise LesionError(
            f"The class {quote(texts[alone[0]])} of {column} has only one example, at "
            f"{prompts[alone[0]].place}. Add more, merge it with another, or remove the row.{number}"
        )
    return categorical(name, levels)


def numbers_in(texts: Sequence[str]) -> Floats:
    """NaN where the text is no number."""
    found = np.full(len(texts), np.nan)
    for index, text in enumerate(texts):
        with suppress(ValueError):
            found[index] = np.nan if "_" in text else float(text.replace("−", "-"))
    return found


def numeric(name: str, numbers: Floats, levels: Indices) -> Variable:
    scaled = numbers / np.abs(numbers).max()  # The squares of the largest floats would overflow.
    return Variable(name, ((scaled - scaled.mean()) / scaled.std())[:, None], levels)


def categorical(name: str, levels: Indices) -> Variable:
    corners = linalg.helmert(int(levels.max()) + 1).T
    return Variable(name, corners[levels], levels, corners)

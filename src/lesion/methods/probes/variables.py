"""Columns of labels, read as numbers or as classes."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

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
ANSWERS = ("answer", "wrong_answer")
# So few values are read as classes, which hold any function of a number too.
_FEW = 10


@dataclass(frozen=True)
class Variable:
    name: str
    levels: Indices
    """[prompts] the same for equal values. For numbers they rise with the value."""
    numbers: Floats | None = None
    """[prompts]. None for classes."""

    @property
    def size(self) -> int:
        """r, the number of columns in `codes`."""
        return int(self.levels.max()) if self.numbers is None else 1

    @cached_property
    def codes(self) -> Floats:
        """[prompts, r]: a standardised number, or the class as a corner of a regular simplex."""
        if self.numbers is None:
            return linalg.helmert(self.size + 1).T[self.levels]
        scaled = (
            self.numbers / np.abs(self.numbers).max()
        )  # The squares of the largest floats would overflow.
        return np.asarray((scaled - scaled.mean()) / scaled.std())[:, None]

    def accuracy(self, predicted: Floats, rows: Indices) -> float:
        """Of [rows, r] predicted codes. NaN for a number."""
        if self.numbers is not None:
            return math.nan
        return float(((predicted @ linalg.helmert(self.size + 1)).argmax(1) == self.levels[rows]).mean())

    def weights(self, rows: Indices) -> Floats:
        """[rows] of mean 1. Classes count equally, since erasing hardly moves a common one."""
        levels = self.levels[rows] * (self.numbers is None)
        weights: Floats = len(rows) / len(set(levels)) / np.bincount(levels)[levels]
        return weights


class Labels:
    """A column of the prompts, as text and as numbers."""

    def __init__(self, prompts: Sequence[Prompt], name: str) -> None:
        self.prompts, self.name = prompts, name
        self.texts = [unicodedata.normalize("NFC", _cell(prompt, name)).strip() for prompt in prompts]
        self.numbers = np.full(len(prompts), np.nan)
        """NaN where the text is no number."""
        for row, text in enumerate(self.texts):
            with suppress(ValueError):
                self.numbers[row] = np.nan if "_" in text else float(text.replace("−", "-"))
        self.finite = np.isfinite(self.numbers)
        self.levels = np.unique(self.numbers if self.finite.all() else self.texts, return_inverse=True)[1]
        """Equal where the values are, so that 1 is 1.0."""

    def at(self, row: int) -> str:
        """The start of a message about one value."""
        return f"The {quote(self.name)} at {self.prompts[row].place} is {quote(self.texts[row])}"


def _cell(prompt: Prompt, name: str) -> str:
    """Empty in a gap."""
    answers = {"answer": prompt.answers, "wrong_answer": prompt.wrong_answers}.get(name)
    return str(answers[0]) if answers else prompt.labels.get(name, "")


def columns_of(prompts: Sequence[Prompt]) -> list[str]:
    labels = dict.fromkeys(name for prompt in prompts for name in prompt.labels)
    return [*labels, *compress(ANSWERS, (prompts[0].answers, prompts[0].wrong_answers))]


def read_labels(prompts: Sequence[Prompt], name: str) -> Labels:
    """A column with no value missing."""
    if name not in (known := columns_of(prompts)):
        theirs = f"Theirs are {quote(known, 200)}." if known else "Add one with a label for each prompt."
        raise LesionError(f"The prompts have no values in a column {quote(name)}. {theirs}")
    labels = Labels(prompts, name)
    for prompt, text in zip(prompts, labels.texts, strict=True):
        if name not in ANSWERS and (not text or _MISSING.fullmatch(text)):
            mark = f" (it is {quote(text)})" * bool(text)
            raise LesionError(
                f"The {quote(name)} at {prompt.place} is missing{mark}. Fill it in or remove the row."
            )
    return labels


def read_target(prompts: Sequence[Prompt], name: str, kind: str, warnings: list[str]) -> Variable:
    """`auto` refuses a column whose readings would give different results."""
    labels, column, guessed = read_labels(prompts, name), quote(name), kind == "auto"
    numbers, levels = labels.numbers, labels.levels
    if not levels.any():
        raise LesionError(f"The target {column} is constant: it is {quote(labels.texts[0])} in every row.")
    if kind != "categorical":
        _check_points(labels)
    if (_guess(column, numbers, levels) if guessed else kind) == "categorical":
        if guessed and name not in ANSWERS:
            _check_spelling(labels)
        _check_classes(labels)
        return Variable(name, levels)
    if not labels.finite.all():
        raise LesionError(
            f"{labels.at(int(labels.finite.argmin()))}, which is missing or no finite number. Write it as "
            "in 1234.5, or pass --kind categorical."
        )
    variable = Variable(
        name, levels, np.sign(numbers) * np.log1p(np.abs(numbers)) if kind == "log" else numbers
    )
    if np.sort(variable.codes[:, 0] ** 2)[-max(len(numbers) // 50, 1) :].sum() > 0.5 * len(numbers):
        extreme = f"A few extreme values hold most of the variance of {column}"
        if guessed:
            raise LesionError(f"{extreme}. Pass --kind log, or --kind numeric to probe for it as it is.")
        warnings.append(f"{extreme}, so R² is mostly about those rows.")
    return variable


def read_classes(prompts: Sequence[Prompt], name: str) -> Variable:
    """For a method that takes no quantities."""
    labels = read_labels(prompts, name)
    if not labels.levels.any():
        raise LesionError(
            f"The target {quote(name)} has one class only: it is {quote(labels.texts[0])} in every row."
        )
    if name not in ANSWERS:
        _check_spelling(labels, keep="")
    _check_classes(labels, "")
    return Variable(name, labels.levels)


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


def _check_points(labels: Labels) -> None:
    """Refuse 1.500 beside 250. Where all or none have a point, the two readings differ only in scale."""
    dotted = [text for text in labels.texts if "." in text]
    thousands = all(re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", text) for text in dotted)
    if thousands and 0 < len(dotted) < labels.finite.sum():
        raise LesionError(
            f"{labels.at(labels.texts.index(dotted[0]))}, whose point may mark decimals or thousands. Write "
            f"such values as {dotted[0]}0 or as {dotted[0].replace('.', '')}."
        )


def _check_spelling(
    labels: Labels, keep: str = ", or pass --kind categorical to keep every value as a class"
) -> None:
    """Refuse values that may not be meant as separate classes."""
    texts, finite, spelled = labels.texts, labels.finite, dict[str, str]()
    worded, stray = any(char.isalnum() for text in set(texts) for char in text), finite.mean() > 0.5
    for row, text in enumerate(texts):
        if (worded and text in _MARKS) or (stray and not finite[row]):
            raise LesionError(f"{labels.at(row)}, which may mark a missing value. Remove such rows{keep}.")
        if (other := spelled.setdefault(text.casefold(), text)) != text and not finite[row]:
            raise LesionError(f"{labels.at(row)}, and elsewhere {quote(other)}. Use the same capitals{keep}.")
    if len(spelled) > _FEW and not finite.all() and all(map(_FORMATTED.fullmatch, texts)):
        column = quote(labels.name)
        raise LesionError(f"The target {column} holds formatted numbers. Write them as in 1234.5{keep}.")


def _check_classes(labels: Labels, number: str = " If it is a quantity, pass --kind numeric.") -> None:
    sizes, count, column = np.bincount(labels.levels), len(labels.texts), quote(labels.name)
    number *= bool(labels.finite.all())
    if len(sizes) > MOST_CLASSES or len(sizes) > count / 2:
        raise LesionError(
            f"The target {column} has {len(sizes):,} classes in {count:,} rows. Merge them into "
            f"{min(MOST_CLASSES, max(count // 2, 2))} or fewer, or add prompts.{number}"
        )
    if len(alone := np.flatnonzero(sizes[labels.levels] == 1)):
        raise LesionError(
            f"The class {quote(labels.texts[alone[0]])} of {column} has only one example, at "
            f"{labels.prompts[alone[0]].place}. Add more, merge it with another, or remove the row.{number}"
        )

"""Needles and questions from a user's file or from Python."""

import ast
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lesion.data import columns, files, text
from lesion.data.needles.needle import Needle
from lesion.errors import LesionError, quote
from lesion.stats.overlap import words

TableLike = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class NeedleSet:
    """For questions about a given context, that context is each needle's `text`."""

    needles: list[Needle]
    path: str | None = None
    warnings: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        rows = [asdict(replace(needle, place="")) for needle in self.needles]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def read_needles(source: TableLike | NeedleSet, column: str = "needle") -> NeedleSet:
    """Rows of `column`, `question`, `answer` and optionally `prefix`, or the entries of a NoLiMa file."""
    if isinstance(source, NeedleSet):
        return source
    warnings, path, name = list[str](), None, f"the {column}s"
    if isinstance(source, str | os.PathLike):
        path, file = os.fspath(source), Path(source).expanduser()
        name, content = file.name, text.decode(text.read_bytes(file), file.name, warnings)
        records: Iterable[columns.Record] = files.parse(content, name, warnings, column)
    elif isinstance(source, pd.DataFrame):
        records = files.items(list(source.to_dict("records")), name, column)
    elif isinstance(source, Mapping):
        records = files.items(files.from_mapping(source, name, column), name, column)
    elif isinstance(source, Iterable):
        records = files.items(list(islice(source, columns.MAX_PROMPTS)), name, column)
    else:
        raise LesionError(f"The {column}s must be a path, a DataFrame or an iterable, not {quote(source)}.")

    needles: list[Needle] = []
    for place, fields in records:
        columns.check_distinct(fields, name, column)
        row = {columns.normalise(key): value for key, value in fields.items() if not columns.is_blank(value)}
        if "tests" in row and "questions" in row:
            if column != "needle":
                raise LesionError(f"The entry at {place} is a NoLiMa needle. Give its file as --needles.")
            needles += _nolima(row, place)
        elif row:
            needles.append(_needle(row, column, place))
    if not needles:
        raise LesionError(f"There are no {column}s in {name}.")
    return NeedleSet(needles, path, tuple(warnings))


def _needle(row: dict[str, object], column: str, place: str) -> Needle:
    if "answers" in row:
        row = {"answer": row["answers"]} | row
    for name in (column, "question", "answer"):
        if name not in row:
            raise LesionError(
                f"There is no {name!r} at {place}. Each row needs a {column}, a question and an answer."
            )
    own, question, prefix = (
        columns.as_text(row[name], name, place).strip() if name in row else ""
        for name in (column, "question", "prefix")
    )
    answers = _checked(_texts(_unpacked(row["answer"]), "answer", place), place)
    return Needle(own, question, answers, prefix, str(row.get("relation", "")), place=place)


def _unpacked(cell: object) -> object:
    """A list of text that was saved in a table's cell, as JSON or as Python prints it."""
    if isinstance(cell, str) and re.fullmatch(r"""\[['"].*['"]\]""", cell.strip()):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError):
                # numpy prints no commas, and Python would join its items.
                return parse(re.sub(r"""(?<=\S['"]) (?=['"])""", ", ", cell.strip()))
    return cell


def _texts(value: object, column: str, place: str) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    return tuple(columns.as_text(item, column, place).strip() for item in items)


def _checked(answers: tuple[str, ...], place: str) -> tuple[str, ...]:
    if bare := [answer for answer in answers if not words(answer)]:
        raise LesionError(f"The answer {quote(bare[0])} at {place} has no word to look for in a reply.")
    return answers


def _nolima(entry: dict[str, Any], place: str) -> list[Needle]:
    """A needle for each test and each of its questions. The answer is the character unless given."""

    def filled(value: object, column: str, test: dict[str, Any]) -> str:
        if not isinstance(test["input_args"], list | tuple | np.ndarray):
            raise TypeError
        arguments = _texts(test["input_args"], "input_args", place)
        text = columns.as_text(value, column, place)
        if "{0}" in text:
            raise LesionError(f"The {column!r} at {place} uses {{0}}, but arguments count from 1.")
        return re.sub(r"\{(\d+)\}", lambda found: arguments[int(found[1]) - 1], text)

    def answers(test: dict[str, Any]) -> tuple[str, ...]:
        given = _texts(test.get("gold_answers") or "{CHAR}", "gold_answers", place)
        return _checked(tuple(filled(answer, "gold_answers", test) for answer in given), place)

    try:
        made = [
            Needle(
                filled(entry["needle"], "needle", test),
                filled(question, "questions", test),
                answers(test),
                relation=str(kind),
                names=_checked(_texts(entry.get("character_set", []), "character_set", place), place),
                template=columns.as_text(entry["task_template"], "task_template", place),
                system="".join(_texts(entry.get("system_prompt", []), "system_prompt", place)),
                place=f"test {label} of {place}",
            )
            for label, test in entry["tests"].items()
            for kind, question in entry["questions"].items()
        ]
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        cause = (
            f"it lacks {error}"
            if isinstance(error, KeyError)
            else "a field has another shape or too few arguments"
        )
        raise LesionError(f"The entry at {place} is not in NoLiMa's format: {cause}.") from None
    for needle in made:
        if needle.template.count("{haystack}") != 1 or "{question}" not in needle.template:
            raise LesionError(f"The task_template at {place} needs one {{haystack}} and a {{question}}.")
        if not needle.names and "{CHAR}" in "".join((needle.text, *needle.answers)):
            raise LesionError(f"The entry at {place} uses {{CHAR}} but has no character_set.")
    return made

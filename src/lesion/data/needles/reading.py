"""Needles and questions from a user's file or from Python."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lesion.data import columns, files, text
from lesion.data.needles.needle import Needle
from lesion.errors import LesionError, quote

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
        columns.check_distinct(fields, name)
        row = {columns.normalise(key): value for key, value in fields.items() if not columns.is_blank(value)}
        if "tests" in row and "questions" in row:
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
    answers = row["answer"] if isinstance(row["answer"], list | tuple | np.ndarray) else [row["answer"]]
    given = tuple(columns.as_text(answer, "answer", place).strip() for answer in answers)
    return Needle(own, question, _checked(given, place), prefix, str(row.get("relation", "")), place=place)


def _checked(answers: tuple[str, ...], place: str) -> tuple[str, ...]:
    if bare := [answer for answer in answers if not re.search(r"\w", answer)]:
        raise LesionError(f"The answer {quote(bare[0])} at {place} has no word to look for in a reply.")
    return answers


def _nolima(entry: dict[str, Any], place: str) -> list[Needle]:
    """A needle for each test and each of its questions. The answer is the character unless given."""

    def filled(value: str, arguments: list[str]) -> str:
        return re.sub(r"\{(\d+)\}", lambda found: str(arguments[int(found[1]) - 1]), value)

    try:
        made = [
            Needle(
                filled(entry["needle"], test["input_args"]),
                filled(question, test["input_args"]),
                _checked(tuple(map(str, _listed(test.get("gold_answers") or "{CHAR}"))), place),
                relation=str(kind),
                names=tuple(map(str, _listed(entry.get("character_set", [])))),
                template=str(entry["task_template"]),
                system=str(entry.get("system_prompt", "")),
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


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value)

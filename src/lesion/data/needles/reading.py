"""Needles and questions from a user's file or from Python."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.files import columns
from lesion.data.files.reading import read_records
from lesion.data.needles.needle import TEMPLATE, Needle
from lesion.data.needles.trials import linked
from lesion.errors import LesionError, Limit, quote
from lesion.stats.overlap import words

TableLike = str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]

_LIMIT = Limit(columns.MAX_PROMPTS, "questions")
_QUESTION = ("question", "retrieval_question", "query")
_PREFIX = ("prefix", "answer_prefix", "reply_prefix", "prefill")
_SYSTEM, _TEMPLATE = ("system", "system_prompt"), ("template", "task_template")
# Whatever any of these holds is a right answer.
_ANSWER = ("answer", "answers", "gold_answer", "gold_answers", "real_needle", "answer_aliases", "aliases")
_ASKING = "choices|options|instructions?|distractors?"
_PLACING = r"haystack|context|filler|(needle_|context_)?(depth(_percent)?|length|position)|needle_?[0-9]+"
_CHANGING = {"needle": re.compile(f"{_ASKING}|{_PLACING}"), "context": re.compile(_ASKING)}
_NUMBERING = re.compile(r"(.*_)?(id|idx|index)|column_1|unnamed:_0")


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

    @property
    def can_be_split(self) -> bool:
        return len(linked(self.needles)) > 1


def read_needles(source: TableLike | NeedleSet, column: str = "needle") -> NeedleSet:
    """Rows of `column`, `question`, `answer` and optionally `prefix`, or the entries of a NoLiMa file."""
    if isinstance(source, NeedleSet):
        return source
    warnings = list[str]()
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    name = f"the {column}s" if path is None else Path(path).name
    records = _LIMIT.take(read_records(source, name, column, _LIMIT, warnings), name)

    needles, unread = list[Needle](), dict[str, None]()
    for place, fields in records:
        columns.check_distinct(fields, name)
        row = columns.filled(fields)
        if changing := next(filter(_CHANGING[column].fullmatch, row), None):
            raise LesionError(
                f"The {changing!r} at {place} would change the prompt, and lesion cannot follow it. Remove it"
                + ", and use --haystack, --length and --depths to place the needles." * (column == "needle")
                + ", or write it into the question." * (column != "needle")
            )
        if "tests" in row and "questions" in row:
            if column != "needle":
                raise LesionError(f"The entry at {place} is a NoLiMa needle. Give its file as --needles.")
            needles += _nolima(row, place, len(needles))
        elif row:
            needles.append(_needle(row, column, place))
            unread |= dict.fromkeys(row)
    if not needles:
        raise LesionError(f"There are no {column}s in {name}.")
    if unread := {key: None for key in unread if not _NUMBERING.fullmatch(key)}:
        warnings.append(f"These columns of {name} play no part: {quote(list(unread), 200)}.")
    distinct: dict[Needle, Needle] = {}
    for needle in needles:
        distinct.setdefault(_content(needle), needle)
    if repeats := len(needles) - len(distinct):
        warnings.append(
            f"{repeats:,} of the {len(needles):,} rows of {name} repeat another, and were left out."
        )
    needles = list(distinct.values())
    for needle in needles if column == "needle" else ():
        if not needle.names:  # Otherwise each trial is checked, once it has its name.
            needle.check_hidden()
    return NeedleSet(needles, path, tuple(warnings))


def _content(needle: Needle) -> Needle:
    """The same for rows that repeat each other."""
    text, question = (" ".join(part.split()) for part in (needle.text, needle.question))
    answers = tuple(sorted(needle.answers))
    return replace(needle, text=text, question=question, answers=answers, relation="", place="")


def _needle(row: dict[str, object], column: str, place: str) -> Needle:
    """Takes what it reads out of the row."""
    if "{" not in str(row.get("template", "{")):  # The name of a template, as in a file of prompts.
        del row["template"]
    text, question, prefix, system, template = (
        _take(row, names, place) for names in ((column,), _QUESTION, _PREFIX, _SYSTEM, _TEMPLATE)
    )
    given = [_texts(columns.as_list(row.pop(name)), name, place) for name in _ANSWER if name in row]
    answers = tuple(dict.fromkeys(chain(*given)))
    for name, value in ((column, text), ("question", question), ("answer", answers)):
        if not value:
            raise LesionError(
                f"There is no {name!r} at {place}. Each row needs a {column}, a question and an answer."
            )
    template = _template(template.replace("{context}", "{haystack}") or TEMPLATE, place)
    relation = str(row.pop("relation", ""))
    answers = _checked(answers, place)
    return Needle(text, question, answers, prefix, relation, template=template, system=system, place=place)


def _take(row: dict[str, object], names: tuple[str, ...], place: str) -> str:
    found = {name: columns.as_text(row.pop(name), name, place).strip() for name in names if name in row}
    if len(set(found.values())) > 1:
        raise LesionError(f"The row at {place} has both {' and '.join(map(repr, found))}. Remove one.")
    return next(iter(found.values()), "")


def _template(template: str, place: str) -> str:
    if template.count("{haystack}") != 1 or "{question}" not in template:
        raise LesionError(f"The template at {place} needs one {{haystack}} and a {{question}}.")
    return template


def _texts(value: object, column: str, place: str) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    return tuple(columns.as_text(item, column, place).strip() for item in items)


def _checked(answers: tuple[str, ...], place: str) -> tuple[str, ...]:
    if bare := [answer for answer in answers if not words(answer)]:
        raise LesionError(f"The answer {quote(bare[0])} at {place} has no word to look for in a reply.")
    return answers


def _nolima(entry: dict[str, Any], place: str, earlier: int) -> list[Needle]:
    """A needle for each test and each of its questions. The answer is the character unless given."""
    prefix = _take(entry, _PREFIX, place)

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
        _LIMIT.check(earlier + len(entry["tests"]) * len(entry["questions"]), f"the entries up to {place}")
        made = [
            Needle(
                filled(entry["needle"], "needle", test),
                filled(question, "questions", test),
                answers(test),
                prefix and filled(prefix, "prefix", test),
                relation=str(kind),
                names=_checked(_texts(entry.get("character_set", []), "character_set", place), place),
                template=_template(columns.as_text(entry["task_template"], "task_template", place), place),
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
        if not needle.names and "{CHAR}" in "".join((needle.text, *needle.answers)):
            raise LesionError(f"The entry at {place} uses {{CHAR}} but has no character_set.")
    return made

"""From records with named fields to prompts."""

import json
import re
from collections.abc import Iterable, Mapping
from numbers import Integral, Real

import numpy as np
import pandas as pd

from lesion.data import chat, spans
from lesion.data.prompts import Messages, Prompt
from lesion.errors import LesionError, quote

Record = tuple[str, Mapping[object, object]]
"""Where a row stands, and its fields."""

MAX_PROMPTS = 100_000
_CHAT_NAMES = ("messages", "conversation", "conversations")
# Each column's own name, then those that other tools use. The first one present wins.
_NAMES = {
    "prompt": ("prompt", "prompts", *_CHAT_NAMES, "clean", "clean_prompt", "text"),
    "answer": ("answer", "answers", "correct", "correct_answer", "correct_answers"),
    "wrong_answer": (
        "wrong_answer",
        "wrong_answers",
        "wrong",
        "incorrect",
        "incorrect_answer",
        "incorrect_answers",
    ),
    "counterfactual": ("counterfactual", "counterfactuals", "corrupted", "corrupted_prompt", "corrupt"),
}


def normalise(name: object) -> str:
    """`Wrong Answer` and `wrongAnswer` → `wrong_answer`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name).strip())
    return re.sub("^span_?:_?", "span:", re.sub(r"[\s_-]+", "_", words).lower())


def role_of(name: object) -> str | None:
    known = normalise(name)
    return next((role for role, names in _NAMES.items() if known in names), None)


def check_distinct(names: Iterable[object], source: str, column: str | None = None) -> None:
    """Refuse a header in which two columns would be read as the same one. `column` is the main one."""
    needles = (column, "question", "prefix") if column in ("needle", "context") else ()
    known = [normalise(name) for name in names]
    seen = set()
    for name in known:
        if name in seen and (role_of(name) or spans.span_name(name) or name in needles):
            raise LesionError(f"{source} has two columns named {name!r}. Remove or rename one.")
        seen.add(name)


def to_prompts(records: Iterable[Record], source: str) -> list[Prompt]:
    rows: list[tuple[str, dict[str, object]]] = []
    for place, fields in records:
        check_distinct(fields, source)
        row = {normalise(name): value for name, value in fields.items() if not is_blank(value)}
        if any(str(value).strip() for value in row.values()):
            rows.append((place, row))
        if len(rows) > MAX_PROMPTS:
            raise LesionError(f"{source} holds more than {MAX_PROMPTS:,} prompts. Use a sample of it.")
    if not rows:
        raise LesionError(f"{source} is empty: it holds no prompts.")

    present = dict.fromkeys(name for _, row in rows for name in row)
    if {str(row.get("correct")).lower() for _, row in rows} <= {"true", "false"}:
        present.pop("correct")  # A mark for each row, not its answer.
    columns = {role: name for role, names in _NAMES.items() for name in reversed(names) if name in present}
    if "prompt" not in columns:
        raise LesionError(
            f"{source} has no prompts under 'prompt'. Its columns are {quote(list(present), 200)}."
        )
    if "wrong_answer" in columns and "answer" not in columns:
        raise LesionError(f"{source} has wrong answers but no right ones. Add a column named 'answer'.")
    columns |= {name: name for name in present if spans.span_name(name)}
    return [_to_prompt(place, row, columns) for place, row in rows]


def _to_prompt(place: str, row: dict[str, object], columns: dict[str, str]) -> Prompt:
    for name in columns.values():
        if name not in row:
            raise LesionError(
                f"There is no {name!r} at {place}, though other rows have one. Fill it in or remove the row."
            )

    def one(role: str) -> tuple[str, Messages]:
        value, where = row[columns[role]], f"the {columns[role]!r} at {place}"
        messages = chat.read_messages(value, where)
        if not messages and columns[role] in _CHAT_NAMES and re.match(r"\s*\[\s*\{", str(value)):
            raise LesionError(f"Write {where} as a JSON list of messages, each with a role and content.")
        return as_text(chat.joined(messages) if messages else value, columns[role], place), messages

    def span(column: str) -> tuple[int, int]:
        value = row[column]
        value = ":".join(map(str, value)) if isinstance(value, list | tuple | np.ndarray) else value
        return spans.locate(text, as_text(value, column, place), f"The {column!r} at {place}")

    def several(role: str) -> tuple[str, ...]:
        if role not in columns:
            return ()
        value = row[columns[role]]
        values = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
        return tuple(as_text(item, columns[role], place) for item in values)

    text, messages = one("prompt")
    counterfactual, other_messages = one("counterfactual") if "counterfactual" in columns else (None, ())
    return Prompt(
        text=text,
        answers=several("answer"),
        wrong_answers=several("wrong_answer"),
        counterfactual=counterfactual,
        labels={name: _label(value) for name, value in row.items() if name not in columns.values()},
        place=place,
        spans={label: span(column) for column in columns if (label := spans.span_name(column))},
        messages=messages,
        counterfactual_messages=other_messages,
    )


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip(" \xa0")  # A line break can be an answer.
    if isinstance(value, list | tuple | np.ndarray):
        return len(value) == 0
    return value is None or value is pd.NA or (isinstance(value, Real) and value != value)


def as_text(value: object, column: str, place: str) -> str:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str) or is_blank(value):
        raise LesionError(f"The {column!r} at {place} is {quote(value)}. Write it as text, in quotes.")
    if re.search(r"[\ud800-\udfff]", value):
        raise LesionError(f"The {column!r} at {place} holds half of a Unicode character: {quote(value)}.")
    return str(value)


def _label(value: object) -> str:
    text = (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    )
    return text.encode(errors="replace").decode()

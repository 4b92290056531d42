"""From records with named fields to prompts."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from lesion.data.files import columns, spans
from lesion.data.files.columns import Record, Roles, as_text
from lesion.data.prompts import chat, shapes
from lesion.data.prompts.prompt import Answers, Messages, Prompt
from lesion.data.prompts.shapes import Row
from lesion.errors import LesionError, quote


def check_count(records: Iterable[Record], source: str) -> None:
    """Refuse too many rows without keeping any."""
    count = 0
    for _, fields in records:
        count += not all(map(columns.is_blank, fields.values()))
        if count > columns.MAX_PROMPTS:
            raise too_many(source)


def too_many(source: str) -> LesionError:
    return LesionError(f"{source} holds more than {columns.MAX_PROMPTS:,} prompts. Use a sample of it.")


def _filled(records: Iterable[Record], source: str, given: Roles) -> Iterator[tuple[str, Row]]:
    for place, fields in records:
        columns.check_distinct(fields, source)
        row = {columns.normalise(name): cell for name, cell in fields.items() if not columns.is_blank(cell)}
        if any(str(cell).strip() for cell in row.values()):
            yield place, shapes.flattened(row, given)


def to_prompts(records: Iterable[Record], source: str, given: Roles, join: str) -> tuple[list[Prompt], Roles]:
    """The prompts, and the column that was read in each role."""
    rows = list(_filled(records, source, given))
    if not rows:
        raise LesionError(f"{source} is empty: it holds no prompts.")
    roles = shapes.assign([row for _, row in rows], given, source)
    prompts = [_to_prompt(place, row, roles, given, join) for place, row in rows]
    if all(answer in ("TRUE", "FALSE") for prompt in prompts for answer in prompt.written_answers):
        # A spreadsheet saves True as TRUE.
        prompts = [prompt.respelled(partial(_truth, text=prompt.text)) for prompt in prompts]
    return prompts, roles


def _to_prompt(place: str, row: Row, roles: Roles, given: Roles, join: str) -> Prompt:
    for name in roles.values():
        if name not in row:
            raise LesionError(
                f"There is no {name!r} at {place}, though other rows have one. Fill it in or remove the row."
            )

    def one(role: str) -> tuple[str, Messages]:
        value, where = row[roles[role]], f"the {roles[role]!r} at {place}"
        messages = chat.read_messages(value, where)
        if not messages and roles[role] in columns.CHAT_NAMES and re.match(r"\s*\[\s*\{", str(value)):
            raise LesionError(f"Write {where} as a JSON list of messages, each with a role and content.")
        return as_text(chat.joined(messages) if messages else value, roles[role], place), messages

    def span(column: str) -> tuple[int, int]:
        value = row[column]
        value = ":".join(map(str, value)) if isinstance(value, list | tuple | np.ndarray) else value
        return spans.locate(text, as_text(value, column, place), f"The {column!r} at {place}")

    def several(role: str) -> Answers:
        if name := roles.get(f"{role}_id"):
            if (ids := columns.as_ids(row[name])) is None:
                raise LesionError(f"The {name!r} at {place} is {quote(row[name])}, which is no token id.")
            return ids
        return tuple(
            _truth(item, text) if isinstance(item, bool | np.bool_) else as_text(item, roles[role], place)
            for item in (columns.as_list(row[roles[role]]) if role in roles else ())
        )

    right: Answers
    wrong: Answers
    if whole := "sentence_good" in roles:
        text, good, bad = shapes.split_pair(*(one(f"sentence_{kind}")[0].strip() for kind in ("good", "bad")))
        messages: Messages = ()
        right, wrong, join = (good,), (bad,), "none"
    else:
        text, messages = one("prompt")
        right, wrong = several("answer"), several("wrong_answer")
    if name := roles.get(shapes.YEAR, roles.get(shapes.ID_PAIR, "")):
        pair = columns.as_ids(row[name]) or ()
        right, implied = shapes.later_years(pair[0]) if shapes.YEAR in roles else (pair[:1], pair[1:])
        if not right:
            raise LesionError(f"No year of its century comes after the one at {place}. Remove the row.")
        wrong, join = wrong if {"wrong_answer", "wrong_answer_id"} & set(given) else implied, "none"
    counterfactual, other_messages = one("counterfactual") if "counterfactual" in roles else (None, ())
    read = {
        name
        for role, name in roles.items()
        if role in (*columns.NAMES, shapes.ID_PAIR) or name.startswith("span:")
    }
    labels = {name: _label(cell) for name, cell in row.items() if name not in read}
    if given.get(columns.TEMPLATE) == "":
        labels.pop(columns.TEMPLATE, None)
    elif columns.TEMPLATE in roles:
        labels[columns.TEMPLATE] = _label(row[roles[columns.TEMPLATE]])
    return Prompt(
        text=text,
        answers=right,
        wrong_answers=wrong,
        counterfactual=counterfactual,
        labels=labels,
        place=place,
        spans={label: span(column) for role, column in roles.items() if (label := spans.span_name(role))},
        messages=messages,
        counterfactual_messages=other_messages,
        join=join,
        whole_sentences=whole,
    )


def _truth(value: object, text: str) -> str:
    """True or False, spelled as in the prompt's "true or false" if it has those words."""
    word, seen = str(value).capitalize(), re.findall(r"(?i)\b(true|false)\W+(?:or\W+)?(?:true|false)\b", text)
    return word if not seen or seen[-1].istitle() else word.upper() if seen[-1].isupper() else word.lower()


def _label(value: object) -> str:
    text = (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    )
    return text.encode(errors="replace").decode()

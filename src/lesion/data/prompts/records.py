"""From records with named fields to prompts."""

import json
import re
from collections.abc import Iterable
from functools import partial
from itertools import compress
from numbers import Real

import numpy as np

from lesion.data.files import columns, spans
from lesion.data.files.columns import Record, Roles, Row, as_text
from lesion.data.files.json_files import is_conversation
from lesion.data.prompts import chat, shapes
from lesion.data.prompts.prompt import Answers, Messages, Prompt
from lesion.errors import LesionError, quote

_READ_ROLES = (*columns.NAMES, shapes.ID_PAIR)


def to_prompts(records: Iterable[Record], source: str, given: Roles, join: str) -> tuple[list[Prompt], Roles]:
    """The prompts, and the column that was read in each role."""
    rows = []
    for place, fields in records:
        columns.check_distinct(fields, source)
        row = columns.filled(fields)
        if any(str(cell).strip() for cell in row.values()):
            rows.append((place, shapes.flattened(row, given)))
    if not rows:
        raise LesionError(f"{source} is empty: it holds no prompts.")
    roles = shapes.assign([row for _, row in rows], given, source)
    prompts = [_to_prompt(row, place, roles, given, join) for place, row in rows]
    shapes.check_whole(prompts[0], roles, given, source)
    if all(answer in ("TRUE", "FALSE") for prompt in prompts for answer in prompt.written_answers):
        # A spreadsheet saves True as TRUE.
        prompts = [prompt.respelled(partial(_truth, text=prompt.text)) for prompt in prompts]
    return prompts, roles


def _to_prompt(row: Row, place: str, roles: Roles, given: Roles, join: str) -> Prompt:
    if gaps := [name for name in roles.values() if name not in row]:
        raise LesionError(
            f"There is no {gaps[0]!r} at {place}, though other rows have one. Fill it in or remove the row."
        )
    right: Answers
    wrong: Answers
    if whole := "sentence_good" in roles:
        sentences = (_text(row, roles[role], place)[0].strip() for role in ("sentence_good", "sentence_bad"))
        text, good, bad = shapes.split_pair(*sentences)
        messages: Messages = ()
        right, wrong, join = (good,), (bad,), "none"
    else:
        text, messages = _text(row, roles["prompt"], place)
        right, wrong = (_answers(row, roles, role, place, text) for role in ("answer", "wrong_answer"))
    if name := roles.get(shapes.YEAR, roles.get(shapes.ID_PAIR, "")):
        pair = columns.as_ids(row[name]) or ()
        right, implied = shapes.later_years(pair[0]) if shapes.YEAR in roles else (pair[:1], pair[1:])
        if not right:
            raise LesionError(f"No year of its century comes after the one at {place}. Remove the row.")
        wrong, join = wrong if {"wrong_answer", "wrong_answer_id"} & set(given) else implied, "none"
    paired = roles.get("counterfactual")
    counterfactual, other_messages = (None, ()) if paired is None else _text(row, paired, place)
    span_columns = {span: column for role, column in roles.items() if (span := spans.span_name(role))}
    ids, other_ids = (_ids(row, roles.get(role), place) for role in ("prompt", "counterfactual"))
    if (paired and bool(ids) != bool(other_ids)) or (ids and span_columns):
        raise LesionError(
            f"The row at {place} mixes token ids with text or spans. Give its prompt and its counterfactual "
            "alike, and with ids name positions by number."
        )
    return Prompt(
        text=text,
        answers=right,
        wrong_answers=wrong,
        counterfactual=counterfactual,
        labels=_labels(row, roles, given),
        place=place,
        spans={span: _span(row[column], column, place, text) for span, column in span_columns.items()},
        messages=messages,
        counterfactual_messages=other_messages,
        join=join,
        whole_sentences=whole,
        token_ids=ids,
        counterfactual_ids=other_ids,
    )


def _ids(row: Row, column: str | None, place: str) -> tuple[int, ...]:
    """A cell's token ids, less any padding that the row's `attention_mask` marks. Empty if it holds text."""
    cell = row.get(column or "", "")
    if column not in columns.ID_NAMES and (isinstance(cell, str | Real) or is_conversation(cell)):
        return ()
    if (ids := columns.as_ids(cell)) is None and column in columns.ID_NAMES:
        raise LesionError(f"The {column!r} at {place} is {quote(cell)}, which is no list of token ids.")
    if ids is None and columns.are_ids(cell):
        raise LesionError(f"The {column!r} at {place} holds a number that is no token id: {quote(cell)}.")
    if not ids or column not in columns.ID_NAMES or "attention_mask" not in row:
        return ids or ()
    if len(mask := columns.as_ids(row["attention_mask"]) or ()) != len(ids) or not any(mask):
        raise LesionError(f"The 'attention_mask' at {place} does not have a 0 or a 1 for each token.")
    return tuple(compress(ids, mask))


def _text(row: Row, column: str, place: str) -> tuple[str, Messages]:
    """A cell's text, and its messages if it holds a conversation."""
    cell, where = row[column], f"the {column!r} at {place}"
    if ids := _ids(row, column, place):
        return json.dumps(ids), ()
    messages = chat.read_messages(cell, where)
    if not messages and column in columns.CHAT_NAMES and re.match(r"\s*\[\s*\{", str(cell)):
        raise LesionError(f"Write {where} as a JSON list of messages, each with a role and content.")
    return as_text(chat.joined(messages) if messages else cell, column, place), messages


def _span(cell: object, column: str, place: str, text: str) -> tuple[int, int]:
    cell = ":".join(map(str, cell)) if isinstance(cell, list | tuple | np.ndarray) else cell
    return spans.locate(text, as_text(cell, column, place), f"The {column!r} at {place}")


def _answers(row: Row, roles: Roles, role: str, place: str, text: str) -> Answers:
    if name := roles.get(f"{role}_id"):
        if (ids := columns.as_ids(row[name])) is None:
            raise LesionError(f"The {name!r} at {place} is {quote(row[name])}, which is no token id.")
        return ids
    return tuple(
        _truth(answer, text) if isinstance(answer, bool | np.bool_) else as_text(answer, roles[role], place)
        for answer in (columns.as_list(row[roles[role]]) if role in roles else ())
    )


def _labels(row: Row, roles: Roles, given: Roles) -> dict[str, str]:
    """The cells that hold no prompt, answer or `span:NAME`, as text."""
    read = {name for role, name in roles.items() if role in _READ_ROLES or name.startswith("span:")}
    labels = {name: _label(cell) for name, cell in row.items() if name not in read}
    if given.get(columns.TEMPLATE) == "":
        labels.pop(columns.TEMPLATE, None)
    elif columns.TEMPLATE in roles:
        labels[columns.TEMPLATE] = _label(row[roles[columns.TEMPLATE]])
    return labels


def _truth(value: object, text: str) -> str:
    """True or False, spelled as in the prompt's "true or false" if it has those words."""
    word, seen = str(value).capitalize(), re.findall(r"(?i)\b(true|false)\W+(?:or\W+)?(?:true|false)\b", text)
    return word if not seen or seen[-1].istitle() else word.upper() if seen[-1].isupper() else word.lower()


def _label(cell: object) -> str:
    text = json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else str(cell)
    return text.encode(errors="replace").decode()

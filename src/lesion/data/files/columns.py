"""The names of columns, the role that each plays, and the values of their cells."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from lesion.data.files import spans
from lesion.errors import LesionError, quote

Record = tuple[str, Mapping[object, object]]
"""Where a row stands, and its fields."""

Row = dict[str, object]
"""The filled cells of a row, by their normalised names."""

Roles = dict[str, str]
"""A role, such as `answer` or `span:subject` → its column's normalised name. Empty means no column."""

MAX_PROMPTS = 100_000
CHAT_NAMES = ("messages", "conversation", "conversations")
ID_NAMES = ("input_ids", "token_ids")
TEMPLATE = "template"


def _either(stems: str, nouns: str) -> list[str]:
    """Each stem with each noun, in both orders."""
    pairs = [(stem, noun) for stem in stems.split() for noun in nouns.split()]
    return [name for stem, noun in pairs for name in (f"{stem}_{noun}", f"{noun}_{stem}")]


_TEXTS, _CHANGED = "prompt prompts text input sentence", "counterfactual corrupted corrupt cf"
_ANSWERS = "answer answers label target completion"
# Each role's name in lesion, then those that other tools use. The first one present wins.
NAMES = {
    "prompt": [
        "prompt",
        "prompts",
        *CHAT_NAMES,
        "clean",
        *_either("clean", _TEXTS),
        "text",
        "question",
        *ID_NAMES,
    ],
    "answer": [
        *("answer", "answers", "correct", *_either("correct right clean", _ANSWERS)),
        *("answer_matching_behavior", "answer_matching_behaviour", "target_true"),
    ],
    "wrong_answer": [
        *("wrong_answer", "wrong_answers", "wrong", "incorrect"),
        *_either(f"wrong incorrect {_CHANGED}", _ANSWERS),
        *("answer_not_matching_behavior", "answer_not_matching_behaviour", "target_false"),
    ],
    "counterfactual": [*_CHANGED.split()[:3], "counterfactuals", *_either(_CHANGED, _TEXTS)],
    "answer_id": _either("answer answers correct clean_answer correct_answer", "id ids idx token_id"),
    "wrong_answer_id": _either(
        "wrong_answer wrong_answers wrong incorrect corrupted_answer corrupted_answers", "id ids idx token_id"
    ),
    "sentence_good": _either("good grammatical", "sentence"),
    "sentence_bad": _either("bad ungrammatical", "sentence"),
}
CONTRASTS = (("positive", "negative"), ("pos", "neg"), ("harmful", "harmless"))
"""Names of a prompt and its counterfactual that count only when both are there."""

_ROLE_OF = {name: role for role, names in NAMES.items() for name in names}


def normalise(name: object) -> str:
    """`Wrong Answer` and `wrongAnswer` → `wrong_answer`."""
    return _normalised(str(name))


@lru_cache(4096)
def _normalised(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())
    return re.sub("^span_?:_?", "span:", re.sub(r"[\s_-]+", "_", words).lower())


def role_of(name: object) -> str | None:
    return _ROLE_OF.get(normalise(name))


def contrast(names: Iterable[object]) -> tuple[str, str] | None:
    """The columns of a prompt and its counterfactual, such as `positive_prompts` and `negative_prompts`."""
    stems = {re.sub("_(prompt|text|example|sentence)s?$", "", name): name for name in map(normalise, names)}
    return next(((stems[a], stems[b]) for a, b in CONTRASTS if a in stems and b in stems), None)


def read_roles(given: object) -> Roles:
    """Read `prompt=question,answer=target`, or a mapping of the same."""
    if isinstance(given, str) and all("=" in item for item in given.split(",")):
        pairs: list[tuple[object, object]] = [item.partition("=")[::2] for item in given.split(",")]
    elif isinstance(given, Mapping):
        pairs = [(role, "" if column is None else column) for role, column in given.items()]
    else:
        raise LesionError(f"The columns are {quote(given)}. Write ROLE=COLUMN, as in prompt=q,answer=a.")
    roles: Roles = {}
    for role, column in ((normalise(role), normalise(column)) for role, column in pairs):
        if role not in (*NAMES, TEMPLATE) and not spans.span_name(role):
            raise LesionError(
                f"There is no role {quote(role)}. Write ROLE=COLUMN, with these roles: "
                f"{', '.join(NAMES)}, {TEMPLATE}, span:NAME."
            )
        if roles.setdefault(role, column) != column:
            raise LesionError(f"The role {quote(role)} was given two columns. Choose one.")
    return roles


def check_distinct(names: Iterable[object], source: str) -> None:
    """Refuse a header in which two columns would be read as the same one."""
    seen = set()
    for name in map(normalise, names):
        if name and name in seen:
            raise LesionError(f"{source} has two columns named {quote(name)}. Remove or rename one.")
        seen.add(name)


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip(" \xa0")  # A line break can be an answer.
    if isinstance(value, list | tuple | np.ndarray):
        return len(value) == 0
    return value is None or value is pd.NA or (isinstance(value, Real) and value != value)


def filled(fields: Mapping[object, object]) -> Row:
    return {normalise(name): cell for name, cell in fields.items() if not is_blank(cell)}


def as_text(value: object, column: str, place: str) -> str:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str) or is_blank(value):
        raise LesionError(f"The {column!r} at {place} is {quote(value)}. Write it as text, in quotes.")
    check_unicode(value, column, place)
    return str(value)


def check_unicode(text: str, column: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LesionError(f"The {column!r} at {place} holds half of a Unicode character.") from None


def unpacked(value: object) -> object:
    """The list or record of text that a table's cell holds, as JSON or as Python prints it."""
    if isinstance(value, str) and re.match(r"""\s*[\[({][\s{]*['"]""", value):
        # numpy prints no commas, and Python would join its items.
        with_commas = re.sub(r"""(?<=[^\s,:\[]['"])\s+(?=['"])""", ", ", value.strip())
        # Python's parser takes hundreds of times a text's size in memory.
        literals: Any = [(ast.literal_eval, with_commas)] if len(value) < 2**17 else []
        for parse, cell in [(json.loads, value), *literals]:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                if isinstance(found := parse(cell), list | tuple | dict):
                    return found
    return value


def as_list(value: object) -> list[object]:
    items = unpacked(value.tolist() if hasattr(value, "detach") and hasattr(value, "tolist") else value)
    return list(items) if isinstance(items, list | tuple | np.ndarray) else [value]


def are_ids(value: object) -> bool:
    """Whether it is a list, an array or a tensor of whole numbers."""
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple) or not items:
        return False
    return all(isinstance(item, Integral) and not isinstance(item, bool) for item in items)


def as_ids(value: object) -> tuple[int, ...] | None:
    """The whole numbers in a cell such as `5335`, `5,335`, `5335.0` or `[11, 12]`. None for anything else."""
    items = [str(item).strip() for item in as_list(value)]
    if len(items) == 1 and (listed := re.fullmatch(r"[\[(]([^\[(]*)[\])]", items[0])):
        items = listed[1].replace(",", " ").split()
    whole = [
        re.fullmatch(r"([0-9]{1,9}|[0-9]{1,3}(?:[,.'\s][0-9]{3}){1,2})(?:[.,]00?)?", item) for item in items
    ]
    ids = tuple(int(re.sub(r"\D", "", found[1])) for found in whole if found)
    return ids if ids and all(whole) else None

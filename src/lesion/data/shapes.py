"""Which column plays which role, also in the files of other tools."""

import os
import re
from collections.abc import Mapping, Sequence

from lesion.data import columns, spans
from lesion.data.columns import Roles
from lesion.errors import LesionError, quote

Row = dict[str, object]
"""The filled cells of a row, by their normalised names."""

YEAR = "year"
"""The role of the year that a greater-than prompt's span starts in."""


def flattened(row: Row) -> Row:
    """CounterFact nests its fields, and leaves a gap in the prompt for the subject."""
    edit = row.get("requested_rewrite")
    if isinstance(edit, list) and len(edit) == 1:
        (edit,) = edit
    if isinstance(edit, Mapping):
        row = {name: value for name, value in row.items() if not isinstance(value, list | Mapping)} | {**edit}
    if "subject" in row:
        row = {n: v["str"] if isinstance(v, Mapping) and "str" in v else v for n, v in row.items()}
        if isinstance(prompt := row.get("prompt"), str) and prompt.count("{}") == 1:
            row = {columns.TEMPLATE: prompt} | row | {"prompt": prompt.replace("{}", str(row["subject"]))}
    return row


def assign(rows: Sequence[Row], given: Roles, source: str) -> Roles:
    """Each role's column: the one that the user gave, or else the first with a known name."""
    present = list(dict.fromkeys(name for row in rows for name in row))
    for role, name in given.items():
        if name and name not in present:
            raise LesionError(
                f"{source} has no column {quote(name)} to read as {role}. Its columns are "
                f"{quote(present, 200)}."
            )
    taken = {name for role, name in given.items() if role in columns.NAMES}
    free = [name for name in present if name not in taken]
    known = {role: name for role, names in columns.NAMES.items() for name in reversed(names) if name in free}
    roles = _by_content(rows, known, free) | {name: name for name in free if spans.span_name(name)}
    for text, ids in (("answer", "answer_id"), ("wrong_answer", "wrong_answer_id")):
        if text in given or ids in given:
            roles = {role: name for role, name in roles.items() if role not in (text, ids, YEAR)}
        elif text in roles:
            roles.pop(ids, None)
    if given.get("answer") == "":
        roles = {role: name for role, name in roles.items() if "answer" not in role}
    roles = {role: name for role, name in (roles | given).items() if name}

    if {"sentence_good", "sentence_bad"} <= set(roles) and (
        "prompt" not in roles or "sentence_good" in given
    ):
        return {role: name for role, name in roles.items() if role not in columns.NAMES or "sentence" in role}
    roles = {role: name for role, name in roles.items() if not role.startswith("sentence")}
    if "prompt" not in roles:
        raise LesionError(
            f"{source} has no column named 'prompt'. Its columns are {quote(present, 200)}. "
            "Say which holds the prompts with --columns prompt=NAME."
        )
    if {"wrong_answer", "wrong_answer_id"} & set(roles) and not {"answer", "answer_id"} & set(roles):
        raise LesionError(
            f"{source} has wrong answers but no right ones. Name them with --columns answer=NAME."
        )
    if "subject" in free and {"attribute", "target_true", "target_new"} & set(present):
        texts = ((str(row.get(roles["prompt"])), str(row.get("subject")).strip()) for row in rows)
        if all(len(spans.occurrences(text, subject)) == 1 for text, subject in texts):
            roles = {"span:subject": "subject"} | roles
    return roles


def _by_content(rows: Sequence[Row], roles: Roles, names: list[str]) -> Roles:
    """Mend the roles that the names suggest, where a name's meaning depends on the other columns."""

    def cells(name: str) -> list[object]:
        return [row[name] for row in rows if name in row]

    def has(role: str) -> bool:
        return role in roles or f"{role}_id" in roles

    if "prompt" not in roles and (pair := columns.contrast(names)):
        roles["prompt"], roles["counterfactual"] = pair
    if roles.get("answer") == "correct" and not has("wrong_answer") and all(map(is_truth, cells("correct"))):
        del roles["answer"]  # It may be a mark for each row.
    if "subject" in names:
        for name in ("attribute", "ground_truth"):
            roles |= {} if has("answer") or name not in names else {"answer": name}
        roles |= (
            {"wrong_answer": "target_new"} if "target_new" in names and "wrong_answer" not in roles else {}
        )
    for name in names:  # EAP-IG: country_idx and corrupted_country_idx.
        if name.endswith("_idx") and f"corrupted_{name}" in names and not has("answer"):
            roles |= {"answer_id": name, "wrong_answer_id": f"corrupted_{name}"}
    if "counterfactual" in roles and "prompt" in roles and "answer" not in roles and not has("wrong_answer"):
        name = roles.get("answer_id", "label")
        if name in names and all(_starts_span(row.get(roles["prompt"]), row.get(name)) for row in rows):
            return {role: own for role, own in roles.items() if role != "answer_id"} | {YEAR: name}
        if name == "label" and name in names and roles["prompt"] == "clean":
            ids = list(map(columns.as_ids, cells(name)))
            if not any(ids):
                roles["answer"] = name
            elif all(own and len(own) == 2 for own in ids):
                roles |= {"answer_id": name, "wrong_answer_id": name}
    for role in ("answer_id", "wrong_answer_id"):
        if role in roles and not all(map(columns.as_ids, cells(roles[role]))):
            del roles[role]
    return roles


def is_truth(cell: object) -> bool:
    return str(cell).strip().lower() in ("true", "false")


def _starts_span(text: object, cell: object) -> bool:
    """Whether the text is like `from 1732 to 17`, and the cell holds its 32."""
    year = columns.as_ids(cell)
    century = re.search(r"(?<![0-9])([0-9]{2}) *\Z", text) if isinstance(text, str) else None
    return bool(year and century and year[0] < 99 and f"{century[1]}{year[0]:02}" in century.string)


def later_years(cell: object) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Greater-than's right and wrong answers (Hanna et al. 2023)."""
    years, start = tuple(f"{year:02}" for year in range(100)), (columns.as_ids(cell) or (0,))[0]
    return years[start + 1 :], years[: start + 1]


def split_pair(good: str, bad: str) -> tuple[str, str, str]:
    """The words that two sentences start with, and the rest of each. Their log-odds are the sentences'."""
    shared = os.path.commonprefix([good[:-1], bad[:-1]])  # noqa: RUF071
    if " " in good or " " in bad:
        shared = re.sub(r"\s*\S*\Z", "", shared)
    return shared, good[len(shared) :], bad[len(shared) :]

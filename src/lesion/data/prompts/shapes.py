"""Which column plays which role, also in the files of other tools. Where that is unclear, the user says."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import SequenceMatcher, get_close_matches

from lesion.data.files import columns, spans
from lesion.data.files.columns import Roles, Row
from lesion.data.prompts.prompt import Prompt
from lesion.errors import LesionError, quote

YEAR = "year"
"""The role of the year that a greater-than prompt's span starts in."""
ID_PAIR = "id_pair"
"""The role of a column that holds the ids of the right and the wrong answer."""
_RIGHT_ANSWERS = ("answer", "answer_id", YEAR, ID_PAIR)
_MOST_CHOICES = 5
N_INSPECTED = 16
"""How many prompts are looked at to judge a column."""
# A label with one of these words in its name may have been meant for the role.
_WORDS = {
    "wrong_answer": "wrong|incorrect|distractors?|foils?|rejected|negative$|"
    "(false|bad|alt|other|new)_(answer|target)s?|(answer|target)s?_(false|bad|alt|other|new)",
    "counterfactual": "counterfactuals?|corrupt(ed|ion)?|cf",
    "answer": "answers?|correct|targets?|labels?|outputs?|completions?|continuations?|expected|responses?|"
    "gold|truth|solutions?|attribute|chosen|next",
}
# Columns that a prompt of this name makes no sense without.
_PARTS = {"question": ("context", "passage", "choices", "options"), "text": ("question",)}


def flattened(row: Row, given: Roles) -> Row:
    """Unpack a row of CounterFact, which nests its fields and leaves a `{}` for the subject."""
    edit = columns.unpacked(row.get("requested_rewrite"))
    if isinstance(edit, list) and len(edit) == 1:
        (edit,) = edit
    if isinstance(edit, Mapping):
        outer = {n: v for n, v in row.items() if not isinstance(v, list | Mapping) and not columns.role_of(n)}
        row = {n: v for n, v in outer.items() if not re.search("answer|rewrite", n)} | {**edit}
    for name in ("target_true", "target_false", "target_new"):
        if isinstance(target := columns.unpacked(row.get(name)), Mapping) and "str" in target:
            row[name] = target["str"]
    name = given.get("prompt", "prompt")
    if "subject" in row and isinstance(frame := row.get(name), str) and frame.count("{}") == 1:
        row = {columns.TEMPLATE: frame} | row | {name: frame.replace("{}", str(row["subject"]))}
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
    texts = {role: given[role] for role in ("prompt", "counterfactual") if given.get(role)}
    roles = _by_content(rows, known | texts, free) | {name: name for name in free if spans.span_name(name)}
    for text, ids in (("answer", "answer_id"), ("wrong_answer", "wrong_answer_id")):
        if text in given or ids in given:
            replaced = _RIGHT_ANSWERS if text == "answer" else (text, ids)
            roles = {role: name for role, name in roles.items() if role not in replaced}
        elif text in roles:
            roles.pop(ids, None)
    if given.get("answer") == "":
        roles = {role: name for role, name in roles.items() if "answer" not in role}
    roles = {role: name for role, name in (roles | given).items() if name}

    has_pairs = "sentence_good" in roles and "sentence_bad" in roles
    if has_pairs and ("prompt" not in roles or "sentence_good" in given):
        return {role: name for role, name in roles.items() if role not in columns.NAMES or "sentence" in role}
    roles = {role: name for role, name in roles.items() if not role.startswith("sentence")}
    if "prompt" not in roles:
        raise LesionError(
            f"{source} has no column named 'prompt'. Its columns are {quote(present, 200)}. "
            "Say which holds the prompts with --columns prompt=NAME."
        )
    if {"wrong_answer", "wrong_answer_id"} & set(roles) and not set(_RIGHT_ANSWERS) & set(roles):
        raise LesionError(
            f"{source} has wrong answers but no right ones. Name them with --columns answer=NAME."
        )
    if "subject" in free and {"attribute", "target_true", "target_new"} & set(present):
        facts = ((str(row.get(roles["prompt"])), str(row.get("subject")).strip()) for row in rows)
        if all(len(spans.occurrences(text, subject)) == 1 for text, subject in facts):
            roles = {"span:subject": "subject"} | roles
    return roles


def _by_content(rows: Sequence[Row], roles: Roles, names: list[str]) -> Roles:
    """Correct the roles that the names suggest, where a name's meaning depends on the other columns."""

    def cells(name: str) -> list[object]:
        return [row[name] for row in rows if name in row]

    def has(role: str) -> bool:
        return role in roles or f"{role}_id" in roles

    if "prompt" not in roles and (pair := columns.contrast(names)):
        roles["prompt"], roles["counterfactual"] = pair
    marks = {str(cell).strip().lower() for cell in cells("correct")}
    if roles.get("answer") == "correct" and not has("wrong_answer") and marks <= {"true", "false", "0", "1"}:
        del roles["answer"]  # It may be a mark for each row.
    for name in ("attribute", "ground_truth"):
        if name in names and "subject" in names and not has("answer"):
            roles["answer"] = name
    if "target_new" in names and has("answer"):
        roles.setdefault("wrong_answer", "target_new")
    for name in names:  # EAP-IG: country_idx and corrupted_country_idx.
        if name.endswith("_idx") and f"corrupted_{name}" in names and not has("answer"):
            roles |= {"answer_id": name, "wrong_answer_id": f"corrupted_{name}"}
    name = roles.get("answer_id", "label" if "counterfactual" in roles else "")
    if name in names and "answer" not in roles and not has("wrong_answer"):
        if all(_starts_span(row.get(roles.get("prompt", "")), row.get(name)) for row in rows):
            return {role: column for role, column in roles.items() if role != "answer_id"} | {YEAR: name}
        if name == "label" and roles.get("prompt") == "clean":
            ids = list(map(columns.as_ids, cells(name)))
            if not any(ids):
                roles["answer"] = name
            elif all(pair and len(pair) == 2 for pair in ids):
                roles[ID_PAIR] = name
    for role in ("answer_id", "wrong_answer_id"):
        ids = list(map(columns.as_ids, cells(roles.get(role, ""))))
        # Numbers this small are more likely to count the choices of a question.
        if role in roles and (not all(ids) or max(max(row_ids or ()) for row_ids in ids) < _MOST_CHOICES):
            del roles[role]
    return roles


def _starts_span(text: object, cell: object) -> bool:
    """Whether the text is like `from 1732 to 17`, and the cell holds its 32."""
    year = columns.as_ids(cell)
    century = re.search(r"(?<![0-9])([0-9]{2}) *\Z", text) if isinstance(text, str) else None
    return bool(year and century and year[0] < 100 and f"{century[1]}{year[0]:02}" in century.string)


def later_years(start: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Greater-than's right and wrong answers (Hanna et al. 2023)."""
    years = tuple(f"{year:02}" for year in range(100))
    return years[start + 1 :], years[: start + 1]


def split_pair(good: str, bad: str) -> tuple[str, str, str]:
    """The words that two sentences start with, and the rest of each. Their log-odds are the sentences'."""
    shared = os.path.commonprefix([good[:-1], bad[:-1]])  # noqa: RUF071
    if " " in good or " " in bad:
        shared = re.sub(r"\s*\S*\Z", "", shared)
    return shared, good[len(shared) :], bad[len(shared) :]


def candidates(prompts: Sequence[Prompt], roles: Roles, used: Collection[str]) -> list[str]:
    """The labels that play no role, and that the caller has no other use for."""
    return [name for name in prompts[0].labels if name not in (*roles.values(), *used, columns.TEMPLATE)]


def suspects(prompts: Sequence[Prompt], roles: Roles, used: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each role that no column fills, with a label that looks like it by its name or its text."""
    first = prompts[0]
    filled = {
        "answer": first.answers,
        "wrong_answer": first.wrong_answers,
        "counterfactual": first.counterfactual or first.whole_sentences,
    }
    for name in candidates(prompts, roles, used):
        named = [role for role, words in _WORDS.items() if re.search(f"(^|_)({words})(_|$)", name)]
        named += get_close_matches(name, list(_WORDS), cutoff=0.8)
        if all(_is_variant(prompt.labels.get(name, ""), prompt.text) for prompt in prompts[:N_INSPECTED]):
            named = ["counterfactual"]
        if named and not filled[named[0]]:
            yield named[0], name


def _is_variant(other: str, text: str) -> bool:
    """Whether it is the text with a few words changed. A template, or the text with its answer, is not."""
    a, b = text.split()[:200], other.split()[:200]
    if len(a) < 3 or text.strip() in other or other.strip() in text or re.search(r"[{\[<]\w*[}\]>]", other):
        return False
    return SequenceMatcher(None, a, b, autojunk=False).ratio() >= 0.5


def refusal(role: str, name: str) -> LesionError:
    ids = f", or {role}_id={name} for token ids" * ("answer" in role)
    return LesionError(
        f"The column {quote(name)} may hold the {role.replace('_', ' ')}s. If it does, pass --columns "
        f"{role}={name}{ids}. If it is only a label, pass --columns {role}= with no name. From Python, pass "
        "columns to lesion.read_prompts."
    )


def check_whole(first: Prompt, roles: Roles, given: Roles, source: str) -> None:
    """Refuse a prompt that needs another column to make sense."""
    parts = [name for name in _PARTS.get(roles.get("prompt", ""), ()) if name in first.labels]
    if parts and "prompt" not in given:
        raise LesionError(
            f"{source} has {roles['prompt']!r} and {parts[0]!r} apart. Join them in a column named "
            f"'prompt', or pass --columns prompt={roles['prompt']} to use that alone."
        )

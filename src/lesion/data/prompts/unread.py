"""Columns that were kept as labels, but may have been meant for a role. Nothing is guessed: the user says."""

import re
from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher, get_close_matches

from lesion.data.files.columns import TEMPLATE, Roles
from lesion.data.prompts.prompt import Prompt
from lesion.errors import LesionError, quote

SAMPLE = 16
_WORDS = {
    "wrong_answer": "wrong|incorrect|distractors?|foils?|rejected|negative$|"
    "(false|bad|alt|other|new)_(answer|target)s?|(answer|target)s?_(false|bad|alt|other|new)",
    "counterfactual": "counterfactuals?|corrupt(ed|ion)?|cf",
    "answer": "answers?|correct|targets?|labels?|outputs?|completions?|continuations?|expected|responses?|"
    "gold|truth|solutions?|attribute|chosen|next",
}
_PARTS = {"question": ("context", "passage", "choices", "options"), "text": ("question",)}


def candidates(prompts: Sequence[Prompt], roles: Roles, used: Collection[str]) -> list[str]:
    """The labels that play no role, and that the caller has no other use for."""
    return [name for name in prompts[0].labels if name not in (*roles.values(), *used, TEMPLATE)]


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
        if all(_is_variant(own.labels.get(name, ""), own.text) for own in prompts[:SAMPLE]):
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

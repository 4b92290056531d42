"""How well a reply matches an answer, by words. Common ROUGE packages drop every letter outside ASCII."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

# Scripts that use no spaces count by character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(f"[{_UNSPACED}]|(?:[^\\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0980-\u0dff])+")


def words(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def holds(text: str, phrase: str) -> bool:
    """Whether the phrase's words stand in the text, in a row."""
    return f" {' '.join(words(phrase))} " in f" {' '.join(words(text))} "


def is_right(reply: str, answers: Sequence[str]) -> bool:
    """Whether the reply has over half of some answer's words: a ROUGE-1 recall above 0.5."""
    given = Counter(words(reply))
    return any(2 * (own & given).total() > own.total() for own in (Counter(words(a)) for a in answers))


def rouge_l(reply: str, answers: Sequence[str]) -> float:
    """The F-measure of the longest common subsequence of words (Lin 2004), with the closest answer."""
    given = words(reply)
    return max(2 * _common(given, own) / max(len(given) + len(own), 1) for own in map(words, answers))


def _common(first: list[str], second: list[str]) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for place, other in enumerate(second):
            row.append(above[place] + 1 if word == other else max(above[place + 1], row[place]))
    return row[-1]

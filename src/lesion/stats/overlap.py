"""How well a reply matches an answer, by words. Common ROUGE packages drop every letter outside ASCII."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

# Scripts that use no spaces count by character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_LETTER = f"[^\\W_{_UNSPACED}]"
_NUMBER = re.compile(rf"(?:(?<![\w-])[-−])?(?:\d{{1,3}}(?:,\d{{3}})+|\d+)(?:\.\d+)?(?!{_LETTER})")
WORD = re.compile(f"{_NUMBER.pattern}|[{_UNSPACED}]|(?:{_LETTER}|[\u0300-\u036f\u0900-\u0963\u0980-\u0dff])+")


def words(text: str) -> list[str]:
    """A number is one word, with its sign and without its thousands separators."""
    found = WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return [word.replace(",", "").replace("−", "-") for word in found]


def holds(text: str, phrase: str) -> bool:
    """Whether the phrase's words stand in the text, in a row."""
    return f" {' '.join(words(phrase))} " in f" {' '.join(words(text))} "


def gives_away(text: str, answer: str) -> bool:
    """Whether the text holds a stretch of the answer that would count as a right reply."""
    wanted, seen = words(answer), f" {' '.join(words(text))} "
    n = len(wanted)
    runs = (" ".join(wanted[a:b]) for a in range(n) for b in range(a + n // 2 + 1, n + 1))
    return any(f" {run} " in seen and is_right(run, [answer]) for run in runs)


def is_right(reply: str, answers: Sequence[str]) -> bool:
    """Whether the reply has over half of some answer's words (ROUGE-1 recall), and all of its numbers."""
    given = Counter(words(reply))
    return any(
        2 * (wanted & given).total() > wanted.total() and not any(map(_NUMBER.fullmatch, wanted - given))
        for wanted in (Counter(words(answer)) for answer in answers)
    )


def rouge_l(reply: str, answers: Sequence[str]) -> float:
    """The F-measure of the longest common subsequence of words (Lin 2004), with the closest answer."""
    given = words(reply)
    return max(
        2 * _common(given, wanted) / max(len(given) + len(wanted), 1) for wanted in map(words, answers)
    )


def _common(first: list[str], second: list[str]) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for place, other in enumerate(second):
            row.append(above[place] + 1 if word == other else max(above[place + 1], row[place]))
    return row[-1]

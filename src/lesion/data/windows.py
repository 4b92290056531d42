"""Cut text into windows of tokens, and keep some of it apart."""

import json
import re
from collections.abc import Iterator, Sequence

import pandas as pd

from lesion.data.corpus import Corpus
from lesion.data.examples import Example, Tokens
from lesion.data.tokens import Encoder
from lesion.errors import LesionError
from lesion.stats.seeds import stream

# With fewer documents than this, a split is by passage.
_MANY = 8
_CHARACTERS_PER_TOKEN = 4
# Tokens in a row that count as a repeat.
_RUN = 16
_BREAK = re.compile(r"(?<=\S)\s")


def windows(corpus: Corpus, encoder: Encoder, length: int, count: int) -> list[Tokens]:
    """Up to `count` windows that do not overlap, evenly spaced through the text."""
    passages = [passage for document in corpus.documents for passage in _passages(document.text, length)]
    return _cut(passages, encoder, length, count, corpus.name)


def split_windows(
    corpus: Corpus, encoder: Encoder, length: int, counts: Sequence[int], seed: int, floor: float = 0
) -> list[list[Tokens]]:
    """Windows to use, then each held-out set: from different groups, else documents, else passages.

    The text is shared out as the counts are. A held-out set that falls short gets up to `floor` of it.
    """
    groups: dict[object, list[str]] = {}
    for number, document in enumerate(corpus.documents):
        for part, passage in enumerate(_passages(document.text, length)):
            own = number if len(corpus.documents) >= _MANY else (number, part)
            groups.setdefault(own if document.group is None else document.group, []).append(passage)
    if len(groups) < len(counts):
        few = "only one group" if len(groups) == 1 else f"only {len(groups)} groups"
        cause = "is too short" if corpus.documents[0].group is None else f"has {few}"
        parts_wanted = "no part of it can" if len(counts) == 2 else f"{len(counts) - 1} parts of it cannot"
        raise LesionError(f"{corpus.name} {cause}, so {parts_wanted} be held out. Give more text.")
    parts = list(groups.values())
    sizes, sides = [sum(map(len, passages)) for passages in parts], [0] * len(parts)
    shuffled = stream(seed, "text split").permutation(len(parts)).tolist()
    for side in range(len(counts) - 1, 0, -1):
        least = min(floor * sum(sizes), counts[side] * length * _CHARACTERS_PER_TOKEN)
        wanted, size = max(sum(sizes) * counts[side] / sum(counts), least), 0
        # Groups too large for the share come last. One is left for each side that is still to be filled.
        order = sorted((sizes[i] > wanted, place, i) for place, i in enumerate(shuffled) if not sides[i])
        for *_, index in order[:-side]:
            if size < wanted:
                sides[index] = side
                size += sizes[index]
    found = []
    for side, count in enumerate(counts):
        passages = [
            passage for own, taken in zip(parts, sides, strict=True) if taken == side for passage in own
        ]
        name = (
            f"The held-out part of {corpus.name}"
            if side
            else f"The part of {corpus.name} that is not held out"
        )
        found.append(_cut(passages, encoder, length, count, name))
    return found


def check_enough(corpus: Corpus, held_out: Sequence[Sequence[Tokens]], length: int) -> None:
    """One window gives no interval."""
    if min(map(len, held_out)) < 2:
        raise LesionError(
            f"{corpus.name} is too short: the part to measure on fills only one window of {length:,} tokens. "
            "Give more text."
        )


def repeats(used: Sequence[Tokens], held_out: Sequence[Tokens], use: str, flattered: str) -> list[str]:
    """A warning, if held-out windows largely repeat the others."""

    def runs(window: Tokens) -> set[Tokens]:
        return {window[start : start + _RUN] for start in range(len(window) - _RUN + 1)}

    held = list(map(runs, held_out))
    wanted = set[Tokens]().union(*held)
    seen = {run for window in used for run in runs(window) & wanted}
    if not (repeated := sum(len(own & seen) > len(own) / 4 for own in held)):
        return []
    return [
        f"{repeated} of the {len(held)} held-out windows largely repeat {use} text, which flatters "
        f"{flattered}."
    ]


def shown(held_out: Sequence[Tokens], encoder: Encoder) -> pd.DataFrame:
    """The first windows as the model saw them, for a report."""
    return pd.DataFrame(
        {"tokens": [json.dumps(encoder.pieces(own), ensure_ascii=False) for own in held_out[:3]]}
    )


def to_predict(tokens: Sequence[Tokens]) -> list[Example]:
    """Examples whose metric is the log-probability of all of a window but its first token."""
    return [Example(row, window[:1], (window[1:],)) for row, window in enumerate(tokens)]


def _passages(text: str, length: int) -> Iterator[str]:
    """A document and a blank line after it, in pieces of several windows that end where a word does."""
    size, start = 8 * length * _CHARACTERS_PER_TOKEN, 0
    while len(text) - start > size + size // 2:
        found = _BREAK.search(text, start + size, start + size + size // 4)
        end = found.start() if found else start + size
        yield text[start:end]
        start = end
    yield text[start:].rstrip() + "\n\n"


def _cut(passages: list[str], encoder: Encoder, length: int, count: int, name: str) -> list[Tokens]:
    room = length - len(encoder.prefix)
    # Tokenising all of a large corpus would take minutes.
    stride = max(1, sum(map(len, passages)) // max(2**21, 8 * count * length * _CHARACTERS_PER_TOKEN))
    tokens = [token for passage in passages[::stride] for token in encoder.raw(passage)]
    available = len(tokens) // room
    if not available:
        raise LesionError(
            f"{name} has {len(tokens):,} tokens, which is less than one window of {length:,}. Give more text."
        )
    if max(tokens) >= encoder.vocabulary:
        raise LesionError(f"{name} holds tokens that the model lacks. Use the model's own tokenizer.")
    count = min(count, available)
    starts = (room * (place * available // count) for place in range(count))
    return [encoder.prefix + tuple(tokens[start : start + room]) for start in starts]

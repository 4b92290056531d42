"""Cut text into windows of tokens, and keep some of it apart."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import pandas as pd

from lesion.data.corpus.copies import Runs
from lesion.data.corpus.corpus import Corpus
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Example, Tokens
from lesion.errors import LesionError
from lesion.stats.bootstrap import Bootstrap, Grouped
from lesion.stats.seeds import stream

# With fewer documents than this, a split is by passage.
_MANY = 8
# Fewer documents than this cannot show how documents vary.
_ENOUGH = 5
_CHARACTERS_PER_TOKEN = 4
_BREAK = re.compile(r"(?<=\S)\s")


class Windows(list[Tokens]):
    """Windows that know where in a text they are from."""

    sources: list[int]
    """For each, a number for its group or document. It is 0 for all in a text of few documents."""


@dataclass(frozen=True, slots=True)
class _Passage:
    text: str
    part: int
    """Passages of one part stay on one side of a split."""
    source: int


def windows(
    corpus: Corpus, encoder: Encoder, length: int, count: int, apart_from: Sequence[Tokens] = ()
) -> Windows:
    """Up to `count` windows, evenly spaced in the text. None copies another, or one of `apart_from`."""
    return _cut(list(_passages(corpus, length)), encoder, length, count, corpus.name, Runs(apart_from))


def split_windows(
    corpus: Corpus, encoder: Encoder, length: int, counts: Sequence[int], seed: int, floor: float = 0
) -> list[Windows]:
    """Windows to use, then each held-out set: from different groups, else documents, else passages.

    The text is shared out as the counts are. A held-out set that falls short gets up to `floor` of it.
    No held-out window is a copy of any other window.
    """
    passages, sizes = list(_passages(corpus, length)), Counter[int]()
    for passage in passages:
        sizes[passage.part] += len(passage.text)
    if len(sizes) < len(counts):
        few = "only one group" if len(sizes) == 1 else f"only {len(sizes)} groups"
        cause = "is too short" if corpus.documents[0].group is None else f"has {few}"
        parts_wanted = "no part of it can" if len(counts) == 2 else f"{len(counts) - 1} parts of it cannot"
        raise LesionError(f"{corpus.name} {cause}, so {parts_wanted} be held out. Give more text.")
    splits = _share_out(list(sizes.values()), length, counts, seed, floor)
    passages.sort(key=lambda passage: passage.part)
    used, *others = ([p for p in passages if splits[p.part] == split] for split in range(len(counts)))
    found = _cut(used, encoder, length, counts[0], f"The part of {corpus.name} that is not held out", None)
    seen, name = Runs(found), f"The held-out part of {corpus.name}"
    held_out = zip(others, counts[1:], strict=True)
    return [found, *(_cut(held, encoder, length, count, name, seen) for held, count in held_out)]


def _share_out(sizes: list[int], length: int, counts: Sequence[int], seed: int, floor: float) -> list[int]:
    """For each part of a text, given its characters, the index in `counts` of the split that gets it."""
    splits, shuffled = [0] * len(sizes), stream(seed, "text split").permutation(len(sizes)).tolist()
    for split in range(len(counts) - 1, 0, -1):
        least = min(floor * sum(sizes), counts[split] * length * _CHARACTERS_PER_TOKEN)
        wanted, size = max(sum(sizes) * counts[split] / sum(counts), least), 0
        # Groups too large for the share come last. One is left for each split that is still to be filled.
        order = sorted((sizes[i] > wanted, place, i) for place, i in enumerate(shuffled) if not splits[i])
        for *_, index in order[:-split]:
            if size < wanted:
                splits[index] = split
                size += sizes[index]
    return splits


def check_enough(corpus: Corpus, held_out: Sequence[Sequence[Tokens]], length: int) -> None:
    """Refuse a held-out set of one window, which gives no interval."""
    if min(map(len, held_out)) < 2:
        raise LesionError(
            f"{corpus.name} is too short: the part to measure on fills only one window of {length:,} tokens. "
            "Give more text."
        )


def resampling(held_out: Sequence[Tokens], seed: int, first_row: int = 0) -> tuple[Bootstrap, int]:
    """A bootstrap in which one document's windows count once, and how many pieces of evidence that leaves.

    Sets of windows that are compared must have different rows, or their draws would be tied.
    """
    labels = held_out.sources if isinstance(held_out, Windows) else []
    sources, groups = np.unique(labels, return_inverse=True)
    if _ENOUGH <= len(sources) < len(held_out):
        return Grouped(groups, seed + first_row), len(sources)
    return Bootstrap(range(first_row, first_row + len(held_out)), seed), len(held_out)


def shown(held_out: Sequence[Tokens], encoder: Encoder) -> pd.DataFrame:
    """The first windows as the model saw them, for a report."""
    tokens = [json.dumps(encoder.pieces(window), ensure_ascii=False) for window in held_out[:3]]
    return pd.DataFrame({"tokens": tokens})


def to_predict(tokens: Sequence[Tokens]) -> list[Example]:
    """Examples whose metric is the log-probability of all of a window but its first token."""
    return [Example(row, window[:1], (window[1:],)) for row, window in enumerate(tokens)]


def _passages(corpus: Corpus, length: int) -> Iterator[_Passage]:
    numbers: dict[object, int] = {}
    for place, document in enumerate(corpus.documents):
        whole = document.group is not None or len(corpus.documents) >= _MANY
        owner = place if document.group is None else document.group
        for part, piece in enumerate(_pieces(document.text, length)):
            number = numbers.setdefault(owner if whole else (place, part), len(numbers))
            yield _Passage(piece, number, number if whole else 0)


def _pieces(text: str, length: int) -> Iterator[str]:
    """A document and a blank line after it, in pieces of several windows that end where a word does."""
    size, start = 8 * length * _CHARACTERS_PER_TOKEN, 0
    while len(text) - start > size + size // 2:
        found = _BREAK.search(text, start + size, start + size + size // 4)
        end = found.start() if found else start + size
        yield text[start:end]
        start = end
    yield text[start:].rstrip() + "\n\n"


def _cut(
    passages: list[_Passage], encoder: Encoder, length: int, count: int, name: str, seen: Runs | None
) -> Windows:
    """Up to `count` evenly spaced windows. One that `seen` takes for a copy is replaced by another."""
    room = length - len(encoder.prefix)
    # Tokenising all of a large corpus would take minutes.
    size = sum(len(passage.text) for passage in passages)
    passages = passages[:: max(1, size // max(2**21, 8 * count * length * _CHARACTERS_PER_TOKEN))]
    pieces = [encoder.raw(passage.text) for passage in passages]
    tokens = list(chain.from_iterable(pieces))
    available = len(tokens) // room
    if not available:
        raise LesionError(
            f"{name} has {len(tokens):,} tokens, which is less than one window of {length:,}. Give more text."
        )
    if max(tokens) >= encoder.vocabulary:
        raise LesionError(f"{name} holds tokens that the model lacks. Use the model's tokenizer.")
    count = min(count, available)
    spaced = [place * available // count for place in range(count)]
    spare = stream(0, "spare windows").permutation(np.setdiff1d(range(available), spaced)).tolist()
    chosen: dict[int, Tokens] = {}
    for start in (room * place for place in spaced + spare):
        window = encoder.prefix + tuple(tokens[start : start + room])
        if seen is None or seen.admit(window):
            chosen[start] = window
        if len(chosen) == count:
            break
    if len(chosen) < min(2, count):
        raise LesionError(
            f"{name} repeats itself or the rest of the text: {available - len(chosen):,} of its "
            f"{available:,} windows are largely copies. Give more varied text, or cut what its rows share."
        )
    starts = sorted(chosen)
    found, ends = Windows(chosen[start] for start in starts), list(accumulate(map(len, pieces)))
    middles = np.searchsorted(ends, np.add(starts, room // 2), "right")
    found.sources = [passages[index].source for index in middles]
    return found

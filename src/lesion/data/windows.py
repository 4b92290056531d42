"""Cut text into windows of tokens, and keep some of it apart."""

import re
from collections.abc import Iterator, Sequence

from lesion.data.corpus import Corpus
from lesion.data.examples import Example, Tokens
from lesion.data.tokens import Encoder
from lesion.errors import LesionError
from lesion.stats.seeds import stream

# With fewer documents than this, a split is by passage.
_MANY = 8
_CHARACTERS_PER_TOKEN = 4
_BREAK = re.compile(r"(?<=\S)\s")


def windows(corpus: Corpus, encoder: Encoder, length: int, count: int) -> list[Tokens]:
    """Up to `count` windows that do not overlap, evenly spaced through the text."""
    passages = [passage for document in corpus.documents for passage in _passages(document.text, length)]
    return _cut(passages, encoder, length, count, corpus.name)


def split_windows(
    corpus: Corpus, encoder: Encoder, length: int, counts: tuple[int, int], seed: int
) -> tuple[list[Tokens], list[Tokens]]:
    """Windows to use and windows held out, from different groups, else documents, else passages."""
    groups: dict[object, list[str]] = {}
    for number, document in enumerate(corpus.documents):
        for part, passage in enumerate(_passages(document.text, length)):
            own = number if len(corpus.documents) >= _MANY else (number, part)
            groups.setdefault(own if document.group is None else document.group, []).append(passage)
    if len(groups) < 2:
        cause = "is too short" if corpus.documents[0].group is None else "has only one group"
        raise LesionError(f"{corpus.name} {cause}, so no part of it can be held out. Give more text.")
    parts, held, size = list(groups.values()), set[int](), 0
    sizes = [sum(map(len, passages)) for passages in parts]
    wanted = sum(sizes) * counts[1] / sum(counts)
    # Groups too large for the held-out share come last. The very last is never taken.
    order = sorted(
        stream(seed, "text split").permutation(len(parts)).tolist(), key=lambda i: sizes[i] > wanted
    )
    for index in order[:-1]:
        if size < wanted:
            held.add(index)
            size += sizes[index]
    used, kept = ([p for i, own in enumerate(parts) if (i in held) == side for p in own] for side in (0, 1))
    return (
        _cut(used, encoder, length, counts[0], f"The part of {corpus.name} that is not held out"),
        _cut(kept, encoder, length, counts[1], f"The held-out part of {corpus.name}"),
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

"""Find text that was given before, so that it counts once and never stands on both sides of a split."""

import io
import unicodedata
from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lesion.data.tokens.examples import Tokens
from lesion.stats.seeds import stream

# Source code repeats its short lines, and a book its headings. Copies of lines are left out only if long ones
# make up this share of a document, or all of them that share.
_LONG, _LONG_SHARE, _ANY_SHARE = 20, 1 / 4, 1 / 2
_CHUNK = 2**20
# A window is a copy if this share of its runs of tokens stand elsewhere.
_RUN, _RUN_SHARE = 16, 1 / 4
_MIXER = stream(0, "runs of tokens").integers(2**63, size=_RUN, dtype=np.uint64)


class Lines:
    """The documents and lines that were seen, whatever their spacing, Unicode form or ASCII case."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def new(self, text: str) -> str:
        """The text without the lines that were seen before. It is empty if all of it was."""
        pieces = (text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK))
        encoded = (unicodedata.normalize("NFKC", piece).encode() for piece in pieces)
        bare = b"".join([piece.translate(None, b" \t\r") for piece in encoded]).lower()
        if (whole := hash(joined := bare.replace(b"\n", b""))) in self._seen:
            return ""
        copied, long = bytearray(), bytearray()
        sizes = {"any": 0, "long": 0}
        for line in io.BytesIO(bare + b"\n") if b"\n" in bare else ():
            size, key = len(line) - 1, hash(line[:-1])
            again = size > 0 and key in self._seen
            self._seen.add(key)
            copied.append(again)
            long.append(again and size >= _LONG)
            if again:
                sizes["any"] += size
                sizes["long"] += size * (size >= _LONG)
        self._seen.add(whole)
        if sizes["any"] >= _ANY_SHARE * len(joined):
            return _without(text, copied)
        return _without(text, long) if sizes["long"] >= _LONG_SHARE * len(joined) else text


def _without(text: str, marks: bytearray) -> str:
    return "\n".join(compress(text.split("\n"), (not marked for marked in marks)))


class Runs:
    """Runs of tokens. They show the copies that lines do not, such as rows that differ only in a number."""

    def __init__(self, windows: Sequence[Tokens]) -> None:
        """These windows, which have one length, are remembered without being checked."""
        # There may be millions of the first, and the second grows a window at a time.
        given = _hashes(np.array(windows, np.uint64)) if windows else np.zeros(1, np.uint64)
        self._given, self._admitted = np.sort(given, axis=None), set[int]()

    def admit(self, window: Tokens) -> bool:
        """Whether the window is mostly new. If so, it is remembered too."""
        hashes = _hashes(np.array(window, np.uint64))
        given = self._given.take(self._given.searchsorted(hashes), mode="clip") == hashes
        fresh = set(hashes[~given].tolist()) - self._admitted
        if len(fresh) < (1 - _RUN_SHARE) * len(np.unique(hashes)):
            return False
        self._admitted |= fresh
        return True


def _hashes(tokens: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """[..., length] → [..., runs]. A short window has shorter runs, or a shifted copy would share none."""
    length = tokens.shape[-1]
    run = min(_RUN, length, max(_RUN, length) // 2)
    return sliding_window_view(tokens + np.uint64(1), run, axis=-1) @ _MIXER[:run]

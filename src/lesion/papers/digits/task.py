"""The digit task: the digit at place D of N written in base B, as in `N255B16D0O` → `15E`."""

from functools import cache
from itertools import permutations

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lesion.stats.seeds import stream

Ints = NDArray[np.int64]
CHARACTERS = "0123456789NBDOE"
PROMPT = 10
"""Tokens in a prompt. The answer's two digits are predicted at positions 9 and 10."""
_FIELDS = ([0, 1, 2, 3], [4, 5, 6], [7, 8])
ORDERS = np.array([[*a, *b, *c, 9, 10, 11, 12] for a, b, c in permutations(_FIELDS)])
"""[6, 13] a sequence's positions in each order of its fields."""


def tokenizer() -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({char: i for i, char in enumerate(CHARACTERS)}, unk_token="E"))
    # lesion puts a space between a prompt and its answer.
    core.normalizer = normalizers.Replace(" ", "")
    core.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="E")


@cache
def splits() -> dict[str, Ints]:
    """[examples, 3] N, B and D, for `train`, `validation` and `test`.

    Each of the last two has 100 numbers and 5 bases, and holds the examples that have one of both.
    """
    rows = np.array(
        [
            (n, b, d)
            for n in range(1000)
            for b in range(2, 31)
            for d in range(min(len(np.base_repr(n, b)), 9) + 1)
        ]
    )
    numbers, bases = stream(0, "numbers").permutation(1000), stream(0, "bases").permutation(29) + 2
    validation, test = (
        np.isin(rows[:, 0], numbers[100 * i :][:100]) & np.isin(rows[:, 1], bases[5 * i :][:5])
        for i in (0, 1)
    )
    return {"train": rows[~validation & ~test], "validation": rows[validation], "test": rows[test]}


def text(n: int, b: int, d: int) -> tuple[str, str]:
    """The prompt and its answer."""
    return f"N{n:03}B{b:02}D{d}O", f"{n // b**d % b:02}"


def sequences(rows: Ints) -> Ints:
    """[examples, 13] the tokens of the prompt, the answer and the end mark."""
    return np.array([[CHARACTERS.index(char) for char in "".join(text(*row)) + "E"] for row in rows.tolist()])

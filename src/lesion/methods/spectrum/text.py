"""Split windows of text: some to build the observables on, and the rest into blocks to fit."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lesion.data.corpus.corpus import Corpus, Document
from lesion.data.corpus.windows import Windows
from lesion.data.tokens.examples import Tokens
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common.text import cut_text
from lesion.methods.spectrum.options import SpectrumOptions
from lesion.stats.koopman.halves import BLOCKS, TOKENS_A_REGRESSOR
from lesion.stats.seeds import stream

# Sampling a window costs several times as much as fitting it.
_WINDOWS = {"given": 512, "sampled": 256}
_CALIBRATION_TOKENS = 4000
# Neighbouring windows are alike, so they stay in one block. So do a document's, if there are enough of those.
_RUN = 4


@dataclass(frozen=True)
class BlockedText:
    calibration: list[Tokens]
    blocks: list[list[Tokens]]
    asked: int
    """How many windows the blocks were to hold."""

    @property
    def length(self) -> int:
        return len(self.calibration[0])

    @property
    def n_windows(self) -> int:
        return sum(map(len, self.blocks))

    @property
    def n_tokens(self) -> int:
        """Those that are fitted."""
        return self.n_windows * (self.length - 1)

    @property
    def windows(self) -> list[Tokens]:
        return [*self.calibration, *(window for block in self.blocks for window in block)]

    def decoded(self, model: Model) -> Corpus:
        """For a model with another tokenizer."""
        texts = model.tokenizer.batch_decode(self.windows, skip_special_tokens=True)
        return Corpus([Document(text) for text in texts], "The sampled text")


def tokens_needed(model: Model, size: int) -> int:
    """To measure convergence with that many observables."""
    return 4 * TOKENS_A_REGRESSOR * (1 + model.anatomy.width + size)


def split_text(model: Model, corpus: Corpus | None, length: int, options: SpectrumOptions) -> BlockedText:
    """Without a corpus, the model writes the text."""
    width, each = model.anatomy.width, length - 1
    # The writes' covariance must have full rank, or some of the control would be lost.
    least_apart = math.ceil(2 * max(width, options.size) / each)
    least = max(BLOCKS, math.ceil(TOKENS_A_REGRESSOR * (1 + width + options.size) / each))
    count = options.windows or max(_WINDOWS["sampled" if corpus is None else "given"], 4 * least)
    if count < least:
        raise LesionError(
            f"{count:,} windows of {length:,} tokens are too few to fit {options.size} observables and a "
            f"control of width {width:,}. Give --windows {least:,} or more."
        )

    def apart(total: int) -> int:
        return max(least_apart, min(math.ceil(_CALIBRATION_TOKENS / each), total // 8))

    (windows,) = cut_text(model, corpus, length, [count + apart(count)], options)
    if corpus and len(windows) < least + least_apart:
        raise LesionError(
            f"{corpus.name} fills only {len(windows):,} different windows of {length:,} tokens, and this "
            f"fit needs at least {least + least_apart:,}. Give more text."
        )
    rng = stream(options.seed, "spectrum blocks")
    n_apart = min(apart(min(count, len(windows))), len(windows) - least)
    shuffled = rng.permutation(len(windows))
    blocks = _blocks(windows, np.sort(shuffled[n_apart:]), rng)
    return BlockedText([windows[i] for i in shuffled[:n_apart]], blocks, count)


def _blocks(windows: list[Tokens], used: NDArray[np.int64], rng: np.random.Generator) -> list[list[Tokens]]:
    """Share out the windows whose indices are `used`, in shuffled runs."""
    starts, run = np.arange(len(used)), min(_RUN, len(used) // BLOCKS)
    if isinstance(windows, Windows) and len(set(windows.sources)) >= BLOCKS:
        _, firsts, documents = np.unique(
            np.take(windows.sources, used), return_index=True, return_inverse=True
        )
        starts = firsts[documents]
    order = np.argsort(rng.permutation(len(used))[starts // run], kind="stable")
    return [[windows[i] for i in block] for block in np.array_split(used[order], BLOCKS)]

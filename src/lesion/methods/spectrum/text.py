"""Deal windows of text: some to build the observables on, and the rest into blocks to fit."""

import math
from dataclasses import dataclass

import numpy as np

from lesion.data.corpus import windows as cutting
from lesion.data.corpus.corpus import Corpus, Document
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Tokens
from lesion.engine.forward.runner import running
from lesion.engine.measure.sampling import own_text
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.spectrum.request import Request
from lesion.progress import Progress
from lesion.stats.koopman.halves import BLOCKS, TOKENS_A_REGRESSOR
from lesion.stats.seeds import stream

# Sampling a window costs several times as much as fitting it.
_WINDOWS = {"given": 512, "sampled": 256}
_CALIBRATION_TOKENS = 4000
# Neighbouring windows are alike, so they stay in one block. So do a document's, if there are enough of those.
_RUN = 4


@dataclass(frozen=True)
class Text:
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

    def decoded(self, model: Model) -> Corpus:
        """For a model with another tokenizer."""
        windows = [*self.calibration, *(window for block in self.blocks for window in block)]
        texts = model.tokenizer.batch_decode(windows, skip_special_tokens=True)
        return Corpus([Document(text) for text in texts], "The sampled text")


def encoder_of(model: Model) -> Encoder:
    return Encoder(model.tokenizer, False, model.max_tokens, model.anatomy.vocabulary)


def deal(model: Model, corpus: Corpus | None, request: Request, length: int, progress: Progress) -> Text:
    """Without a corpus, the model writes the text."""
    width, each = model.anatomy.width, length - 1
    # The writes' covariance must have full rank, or some of the control would be lost.
    least_apart = math.ceil(2 * max(width, request.size) / each)
    least = max(BLOCKS, math.ceil(TOKENS_A_REGRESSOR * (1 + width + request.size) / each))
    count = request.windows or max(_WINDOWS["sampled" if corpus is None else "given"], 4 * least)
    if count < least:
        raise LesionError(
            f"{count:,} windows of {length:,} tokens are too few to fit {request.size} observables and a "
            f"control of width {width:,}. Give --windows {least:,} or more."
        )

    def apart(total: int) -> int:
        return max(least_apart, min(math.ceil(_CALIBRATION_TOKENS / each), total // 8))

    wanted, sources = count + apart(count), list[int]()
    if corpus is None:
        with running(model) as runner:
            windows = own_text(
                runner, length, wanted, request.seed, progress.at("Sampling text from the model")
            )
    else:
        windows = cut = cutting.windows(corpus, encoder_of(model), length, wanted)
        sources = cut.sources
        if len(windows) < least + least_apart:
            raise LesionError(
                f"{corpus.name} fills only {len(windows):,} different windows of {length:,} tokens, and this "
                f"fit needs at least {least + least_apart:,}. Give more text."
            )
    rng = stream(request.seed, "spectrum blocks")
    n_apart = min(apart(min(count, len(windows))), len(windows) - least)
    shuffled = rng.permutation(len(windows))
    rest, run = np.sort(shuffled[n_apart:]), min(_RUN, (len(windows) - n_apart) // BLOCKS)
    starts = np.arange(len(rest))
    if len(set(sources)) >= BLOCKS:
        _, firsts, documents = np.unique(np.take(sources, rest), return_index=True, return_inverse=True)
        starts = firsts[documents]
    runs = rng.permutation(len(rest))[starts // run]
    blocks = np.array_split(rest[np.argsort(runs, kind="stable")], BLOCKS)
    return Text(
        [windows[i] for i in shuffled[:n_apart]], [[windows[i] for i in own] for own in blocks], count
    )

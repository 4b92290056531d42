"""What a knock-out costs on ordinary text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from lesion.data.corpus.corpus import Corpus
from lesion.data.corpus.windows import resampling, windows
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward.edits import INTACT, Replacement, Zero, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.likelihood import losses
from lesion.engine.measure.means import mean_outputs
from lesion.engine.measure.sampling import own_text
from lesion.methods.common.dataset import check_finite
from lesion.progress import Progress
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.units import Target

_LENGTH, _WINDOWS = 64, 8
RANDOM_SETS = 6


def ordinary_windows(corpus: Corpus | None, encoder: Encoder) -> Sequence[Tokens] | None:
    length = min(_LENGTH, encoder.max_tokens or _LENGTH)
    return None if corpus is None else windows(corpus, replace(encoder, chat=False), length, 2 * _WINDOWS)


class Collateral:
    def __init__(self, runner: Runner, given: Sequence[Tokens] | None, seed: int, progress: Progress) -> None:
        """Without windows, the model writes some when they are first needed."""
        self._runner, self._given, self._seed, self._progress = runner, given, seed, progress
        self.source = "sampled" if given is None else "given"

    @cached_property
    def _windows(self) -> Sequence[Tokens]:
        length = min(_LENGTH, self._runner.model.max_tokens or _LENGTH)
        progress = self._progress.at("Sampling ordinary text from the model")
        return self._given or own_text(self._runner, length, _WINDOWS, self._seed, progress)

    @property
    def bootstrap(self) -> Bootstrap:
        return resampling(self._windows, self._seed)[0]

    def rises(self, sets: Sequence[Sequence[Target]], replacement: Replacement) -> tuple[float, Floats]:
        """The intact model's loss, and [sets, windows] its rise without each set, in nats a token."""
        if replacement != Zero():
            # The prompts' means and counterfactuals say nothing about other text.
            examples = [Example(row, window) for row, window in enumerate(self._windows)]
            points = {unit.point for units in sets for unit in units}
            replacement = mean_outputs(self._runner, examples, points, n_slots=2)
        edit_sets = [INTACT, *(ablate(units, replacement) for units in sets)]
        values = losses(
            self._runner, self._windows, edit_sets, self._progress.at("Checking on ordinary text")
        )
        check_finite(values)
        return float(values[0].mean()), values[1:] - values[0]

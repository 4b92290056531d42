"""What a knock-out costs on ordinary text."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from lesion.data.corpus.windows import resampling, windows
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward.edits import INTACT, Edits, Replacement, Zero, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.likelihood import losses
from lesion.engine.measure.means import mean_outputs
from lesion.engine.measure.sampling import own_text
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.options import TextOptions
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.units import HookPoint, Target

_LENGTH, _WINDOWS = 64, 8
RANDOM_SETS = 6


class Collateral:
    def __init__(self, runner: Runner, encoder: Encoder, options: TextOptions) -> None:
        """Without `--text`, the model writes some when it is first needed."""
        self._runner, self._seed = runner, options.seed
        self.progress = options.progress.at("Checking on ordinary text")
        self._length, corpus = min(_LENGTH, encoder.max_tokens or _LENGTH), options.corpora.get("text")
        self._given = corpus and windows(corpus, replace(encoder, chat=False), self._length, 2 * _WINDOWS)
        self.source = "sampled" if corpus is None else "given"

    @cached_property
    def windows(self) -> Sequence[Tokens]:
        progress = self.progress.at("Sampling ordinary text from the model")
        return self._given or own_text(self._runner, self._length, _WINDOWS, self._seed, progress)

    @property
    def bootstrap(self) -> Bootstrap:
        return resampling(self.windows, self._seed)[0]

    def on_text(self, replacement: Replacement, points: Collection[HookPoint]) -> Replacement:
        """Zero, or else the text's mean: the prompts' means and counterfactuals say nothing about it."""
        if replacement == Zero():
            return replacement
        examples = [Example(row, window) for row, window in enumerate(self.windows)]
        return mean_outputs(self._runner, examples, points, n_slots=2)

    def losses(self, edit_sets: Sequence[Edits]) -> Floats:
        """[edit sets, windows] in nats a token."""
        values = losses(self._runner, self.windows, edit_sets, self.progress)
        check_finite(values)
        return values

    def rises(self, sets: Sequence[Sequence[Target]], replacement: Replacement) -> tuple[float, Floats]:
        """The intact model's loss, and [sets, windows] its rise without each set, in nats a token."""
        replacement = self.on_text(replacement, {unit.point for units in sets for unit in units})
        values = self.losses([INTACT, *(ablate(units, replacement) for units in sets)])
        return float(values[0].mean()), values[1:] - values[0]

"""Measure every candidate's energy with and without the primaries: exactly, or by screen and verification."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lesion.data.examples import Example, Metric
from lesion.engine import gradients, sweep
from lesion.engine.edits import INTACT, Replacement, ablate
from lesion.engine.runner import Runner
from lesion.engine.work import Measurements, Trial
from lesion.methods.backups.scoring import ROUNDING, Gains, score_gains
from lesion.methods.study import check_finite
from lesion.progress import Progress
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.seeds import stream
from lesion.units import Head

# The top of the final ranking is exact to this depth. The first round takes a few more, to save a round.
_LEADERS = 16
_SPARE = 2
_BY_GROWTH = 4
_SPOT_CHECKS = 4
# Prompts × draws of the screen. Few prompts get more draws each, up to 8, to keep the noise down.
_SAMPLES = 128


class Search:
    """Arrays are [2, candidates, prompts]: first in the intact model, then without the primaries."""

    def __init__(
        self,
        runner: Runner,
        examples: Sequence[Example],
        primary: Sequence[Head],
        replacement: Replacement,
        *,
        min_gain: float,
        seed: int,
        progress: Progress,
    ) -> None:
        self._runner, self._examples, self._replacement = runner, examples, replacement
        self._min_gain, self._seed, self._progress = min_gain, seed, progress
        self._base = ablate(primary, replacement)
        self._estimates: Floats | None = None
        self._spot_checks: list[int] = []
        self.bootstrap = Bootstrap([example.row for example in examples], seed)
        self.candidates = [head for head in runner.model.heads if head not in primary]
        self.energies = np.zeros((2, len(self.candidates), len(examples)))
        self.effects = np.full_like(self.energies, np.nan)
        """The metric after ablating the candidate, minus before. NaN where it was not measured."""
        self.states = Measurements(*np.zeros((3, 2, len(examples))))
        """[2, prompts] with no candidate ablated."""
        self.exact = np.zeros(len(self.candidates), dtype=bool)

    @property
    def primary_energy(self) -> float:
        """Of removing the primaries. 0 until something is measured."""
        return float(self.states.energy[1].mean())

    def gains(self) -> Gains:
        single, conditional = self.energies
        return score_gains(single, conditional, self.primary_energy, self._min_gain, self.bootstrap)

    def measure_all(self) -> None:
        self._measure(self._rounds(), list(range(len(self.candidates))))

    def screen_and_verify(self) -> None:
        """Afterwards the leaders, and every head that clears the threshold, are exact."""
        estimates = gradients.estimate_energies(
            self._runner,
            self._examples,
            self._base,
            self._replacement,
            draws=min(max(math.ceil(_SAMPLES / len(self._examples)), 2), 8),
            seed=self._seed,
            progress=self._progress.at(f"Screening {len(self.candidates)} heads with gradients"),
        )
        self._estimates = np.stack([estimates[:, head.layer, head.index] for head in self.candidates], axis=1)
        check_finite(self._estimates)
        self.energies[:] = self._estimates

        by_growth = np.argsort((self.energies[0] - self.energies[1]).mean(1), kind="stable")
        leaders = {*self._unverified(_LEADERS + _SPARE), *by_growth[:_BY_GROWTH].tolist()}
        shuffled = stream(self._seed, "spot checks").permutation(len(self.candidates)).tolist()
        self._spot_checks = [index for index in shuffled if index not in leaders][:_SPOT_CHECKS]
        wanted, rounds = sorted(leaders) + self._spot_checks, self._rounds()
        while wanted:
            self._measure(rounds, wanted)
            wanted = self._unverified(_LEADERS)

    def _unverified(self, depth: int) -> list[int]:
        gains = self.gains()
        wanted = gains.clears.copy()
        wanted[gains.order[:depth]] = True
        indices: list[int] = np.flatnonzero(wanted & ~self.exact).tolist()
        return indices

    def _rounds(self) -> sweep.Rounds:
        return sweep.Rounds(
            self._runner, self._examples, [ablate(self._runner.model.heads, self._replacement)]
        )

    def _measure(self, rounds: sweep.Rounds, indices: list[int]) -> None:
        edits = [ablate([self.candidates[index]], self._replacement) for index in indices]
        trials = [Trial(edit, base) for base in (INTACT, self._base) for edit in edits]
        stage = self._progress.at(f"Measuring {len(indices)} head{'s' * (len(indices) > 1)} exactly")
        values = rounds.measure([*trials, Trial(INTACT), Trial(self._base)], stage)
        check_finite(values.energy)
        shape = (2, len(indices), -1)
        self.energies[:, indices] = values.energy[:-2].reshape(shape)
        self.effects[:, indices] = values.metric[:-2].reshape(shape) - values.metric[-2:, None]
        self.exact[indices] = True
        self.states = Measurements(values.energy[-2:], values.metric[-2:], values.correct[-2:])

    def opposing(self) -> set[Head]:
        """Measured heads whose removal, once the primaries are gone, clearly helps the answer."""
        if self._examples[0].metric is Metric.KL:
            return set()
        measured = np.flatnonzero(self.exact)
        _, low, _ = self.bootstrap.summarise(self.effects[1, measured])
        return {self.candidates[index] for index in measured[low > 0]}

    def agreement(self) -> pd.DataFrame | None:
        """The screen's estimate beside the exact value, for each verified head. None without a screen."""
        if self._estimates is None:
            return None
        verified = np.flatnonzero(self.exact)
        estimated, exact = self._estimates[:, verified].mean(-1), self.energies[:, verified].mean(-1)
        return pd.DataFrame(
            {
                "unit": [str(self.candidates[index]) for index in verified],
                "spot_check": np.isin(verified, self._spot_checks),
                "single_estimate": estimated[0],
                "single": exact[0],
                "conditional_estimate": estimated[1],
                "conditional": exact[1],
            }
        )


def summarise_agreement(table: pd.DataFrame) -> dict[str, float | int]:
    """By what factor the screen was off, for the median verified head: in energy, and in the ratio."""
    exact = table[["single", "conditional"]].to_numpy()
    errors = np.log(
        (table[["single_estimate", "conditional_estimate"]].to_numpy() + ROUNDING) / (exact + ROUNDING)
    )
    return {
        "n_verified": len(table),
        "n_spot_checks": int(table["spot_check"].sum()),
        "energy_error": float(np.exp(np.median(np.abs(errors)))),
        "ratio_error": float(np.exp(np.median(np.abs(errors[:, 1] - errors[:, 0])))),
    }

"""Measure every candidate's energy with and without the primaries: exactly, or by screen and verification."""

import math
from dataclasses import astuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lesion.data.tokens.examples import Metric
from lesion.engine.forward.edits import INTACT, Intervention
from lesion.engine.measure import gradients, sweep
from lesion.methods.backups.scoring import FLOOR_SHARE, ROUNDING, score_gains
from lesion.methods.backups.setup import Setup
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.methods.common.screening import Screen
from lesion.stats.bootstrap import Floats
from lesion.units import SCALARS, WHOLE

# The top of the final ranking is exact to this depth. The first round takes a few more, to save a round.
_LEADERS = 16
_SPARE = 2
_BY_GROWTH = 4
_SPOT_CHECKS = 4
# Past this factor in the ratio, the estimates' error puts their order in doubt.
_TRUSTED_ERROR = 1.5
# A mean energy that grows by this factor may come from a takeover on some of the prompts.
_TRIPLED = 3
# Hundreds of neurons or features can pass the test together. No more than this many are named.
MOST_NEURONS = 32
# Prompts × draws of the screen. Few prompts get more draws each, up to 8, to keep the noise down.
_SAMPLES = 128


class Search(Screen):
    """Arrays are [2, candidates, prompts]: first in the intact model, then without the primaries."""

    def __init__(self, setup: Setup, min_gain: float, *, exact: bool) -> None:
        """Runs the search. Afterwards the leaders, and every unit that is named, are exact."""
        super().__init__(len(setup.candidates))
        self.setup, self._min_gain = setup, min_gain
        self.candidates, self.bootstrap = setup.candidates, setup.searched.bootstrap
        self._estimates: Floats | None = None
        self.energies = np.zeros((2, len(self.candidates), len(setup.searched.examples)))
        self.effects = np.full_like(self.energies, np.nan)
        """The metric after ablating the candidate, minus before. NaN where it was not measured."""
        self.states = sweep.Swept(*np.zeros((4, 2, len(setup.searched.examples))))
        """[2, prompts] with no candidate ablated."""
        if exact or setup.kind in WHOLE:
            self.verify(range(len(self.candidates)))
        else:
            self._screen()
        setup.searched.release()

    def again(self, setup: Setup) -> "Search":
        """The same kind of search, for other primaries."""
        return Search(setup, self._min_gain, exact=self._estimates is None)

    def _score(self) -> None:
        self.primary_energy = float(self.states.energy[1].mean())
        """Of removing the primaries. 0 until something is measured."""
        # A neuron writes one direction where a head writes many, so its floor is that much lower.
        scalar, (single, conditional) = self.setup.kind in SCALARS, self.energies
        share = FLOOR_SHARE / (self.setup.runner.model.anatomy.head_width if scalar else 1)
        gains = score_gains(single, conditional, self.primary_energy, self._min_gain, self.bootstrap, share)
        passing: list[int] = gains.order[gains.clears[gains.order]].tolist()
        self.gains, self._passing = gains, passing[:MOST_NEURONS] if scalar else passing

    @property
    def named(self) -> list[int]:
        """The candidates that are backups, best first."""
        return [index for index in self._passing if self.exact[index]]

    def uncertain(self) -> list[int]:
        """Measured candidates that grew as a backup does, yet did not pass the test. Largest growth first."""
        gains, (single, conditional) = self.gains, self.energies.mean(-1)
        growth, gain = conditional - single, np.exp(gains.logs.mean(1))
        large = (gain > max(gains.threshold, gains.ordinary)) & (growth > 0)
        large |= (conditional > _TRIPLED * single) & (growth > gains.floor)
        order = np.argsort(-growth, kind="stable")
        return [int(index) for index in order[(large & self.exact & ~gains.clears)[order]]]

    def _screen(self) -> None:
        setup, searched = self.setup, self.setup.searched
        searched.release()
        estimates = gradients.estimate_energies(
            setup.runner,
            searched.examples,
            [INTACT, setup.base],
            searched.ablations(setup.kind),
            draws=min(max(math.ceil(_SAMPLES / len(searched.examples)), 2), 8),
            seed=setup.seed,
            progress=setup.progress.at(f"Screening {len(self.candidates):,} {setup.noun}s with gradients"),
        )
        self._estimates = estimates[:, setup.is_candidate]
        check_finite(self._estimates)
        self.energies[:] = self._estimates
        self._score()
        by_growth = np.argsort((self.energies[0] - self.energies[1]).mean(1), kind="stable")
        first = sorted({*self.leaders(_LEADERS + _SPARE), *by_growth[:_BY_GROWTH].tolist()})
        # In doubt, measure every head. Neurons are too many, so go on until a round finds no backup.
        widening = _LEADERS if setup.kind in SCALARS else len(self.candidates)
        self.verify_leaders(_LEADERS, setup.seed, first=first, spot_checks=_SPOT_CHECKS, widening=widening)

    def order(self) -> NDArray[np.intp]:
        return self.gains.order

    def leaders(self, depth: int) -> list[int]:
        return sorted({*self._passing, *super().leaders(depth)})

    def in_doubt(self, measured: list[int]) -> bool:
        found = set(measured) & set(self.named)
        poor = self.of_screen().summary["screen"]["ratio_error"] > _TRUSTED_ERROR
        return bool(found & set(self.spot_checks) or (poor and (found or self.setup.kind not in SCALARS)))

    def _measure(self, units: list[int]) -> None:
        setup, bases = self.setup, (INTACT, self.setup.base)
        edit_sets = [setup.without([self.candidates[index]]) for index in units]
        interventions = [Intervention(edits, base) for base in bases for edits in edit_sets]
        progress = setup.progress.at(f"Measuring {len(units):,} {setup.noun}{'s' * (len(units) > 1)} exactly")
        values = setup.searched.run([*interventions, *map(Intervention, bases)], progress)
        check_finite(values.energy)
        shape = (2, len(units), -1)
        self.energies[:, units] = values.energy[:-2].reshape(shape)
        self.effects[:, units] = values.metric[:-2].reshape(shape) - values.metric[-2:, None]
        self.states = sweep.Swept(*(array[-2:] for array in astuple(values)))
        self._score()

    def opposing(self) -> list[int]:
        """The backups whose removal clearly helps once the primaries are gone."""
        if self.setup.metric is Metric.KL:
            return []
        _, low, _ = self.bootstrap.summarise(self.effects[1, self.named])
        return [index for index, least in zip(self.named, low, strict=True) if least > 0]

    def of_screen(self) -> PartialResult:
        """Each verified unit's estimate beside its exact value, and by what factor the median one was off."""
        if self._estimates is None:
            return PartialResult({"screen": None})
        verified = np.flatnonzero(self.exact)
        estimated, exact = self._estimates[:, verified].mean(-1), self.energies[:, verified].mean(-1)
        table = pd.DataFrame(
            {
                "unit": [str(self.candidates[index]) for index in verified],
                "spot_check": np.isin(verified, self.spot_checks),
                "single_estimate": estimated[0],
                "single": exact[0],
                "conditional_estimate": estimated[1],
                "conditional": exact[1],
            }
        )
        errors = np.log((estimated + ROUNDING) / (exact + ROUNDING))
        summary = {
            "n_verified": len(table),
            "n_spot_checks": len(self.spot_checks),
            "energy_error": float(np.exp(np.median(np.abs(errors)))),
            "ratio_error": float(np.exp(np.median(np.abs(errors[1] - errors[0])))),
        }
        return PartialResult({"screen": summary}, {"screen": table})

"""Measure every candidate's energy with and without the primaries: exactly, or by screen and verification."""

import math
from collections.abc import Iterable
from dataclasses import astuple

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Metric
from lesion.engine.forward.edits import INTACT, Intervention
from lesion.engine.measure import gradients, sweep
from lesion.methods.backups.case import Case
from lesion.methods.backups.scoring import FLOOR_SHARE, ROUNDING, Gains, score_gains
from lesion.methods.common.dataset import check_finite
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.seeds import stream
from lesion.units import SCALARS, Kind, Target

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


class Search:
    """Arrays are [2, candidates, prompts]: first in the intact model, then without the primaries."""

    def __init__(self, case: Case, min_gain: float) -> None:
        self.case, self._min_gain = case, min_gain
        self._estimates: Floats | None = None
        self._spot_checks: list[int] = []
        self.bootstrap = Bootstrap([example.original for example in case.searched], case.seed)
        self.candidates = case.candidates
        self.energies = np.zeros((2, len(self.candidates), len(case.searched)))
        self.effects = np.full_like(self.energies, np.nan)
        """The metric after ablating the candidate, minus before. NaN where it was not measured."""
        self.states = sweep.Swept(*np.zeros((4, 2, len(case.searched))))
        """[2, prompts] with no candidate ablated."""
        self.exact = np.zeros(len(self.candidates), dtype=bool)

    @property
    def primary_energy(self) -> float:
        """Of removing the primaries. 0 until something is measured."""
        return float(self.states.energy[1].mean())

    def gains(self) -> Gains:
        single, conditional = self.energies
        # A neuron writes one direction where a head writes many, so its floor is that much lower.
        width = self.case.runner.model.anatomy.head_width if self.case.kind in SCALARS else 1
        share = FLOOR_SHARE / width
        return score_gains(single, conditional, self.primary_energy, self._min_gain, self.bootstrap, share)

    def named(self, gains: Gains) -> list[int]:
        """The candidates that are backups, best first."""
        return [index for index in self._passing(gains) if self.exact[index]]

    def uncertain(self, gains: Gains) -> list[int]:
        """Measured candidates that grew as a backup does, yet did not pass the test. Largest growth first."""
        single, conditional = self.energies.mean(-1)
        growth, gain = conditional - single, np.exp(gains.logs.mean(1))
        large = (gain > max(gains.threshold, gains.ordinary)) & (growth > 0)
        large |= (conditional > _TRIPLED * single) & (growth > gains.floor)
        order = np.argsort(-growth, kind="stable")
        return [int(index) for index in order[(large & self.exact & ~gains.clears)[order]]]

    def run(self, *, exact: bool) -> "Search":
        """Afterwards the leaders, and every unit that is named, are exact."""
        # MLPs are few, and too large for a first-order estimate.
        if exact or self.case.kind is Kind.MLP_OUT:
            self.verify(range(len(self.candidates)))
        else:
            self._screen_and_verify()
        return self

    def verify(self, indices: Iterable[int]) -> None:
        if wanted := sorted({index for index in indices if not self.exact[index]}):
            self._measure(self._rounds(), wanted)

    def _screen_and_verify(self) -> None:
        case = self.case
        estimates = gradients.estimate_energies(
            case.runner,
            case.searched,
            [INTACT, case.without(case.primary)],
            case.ablations,
            draws=min(max(math.ceil(_SAMPLES / len(case.searched)), 2), 8),
            seed=case.seed,
            progress=case.progress.at(f"Screening {len(self.candidates):,} {case.noun}s with gradients"),
        )
        self._estimates = estimates[:, case.is_candidate]
        check_finite(self._estimates)
        self.energies[:] = self._estimates

        by_growth = np.argsort((self.energies[0] - self.energies[1]).mean(1), kind="stable")
        leaders = {*self._unverified(_LEADERS + _SPARE), *by_growth[:_BY_GROWTH].tolist()}
        shuffled = stream(case.seed, "spot checks").permutation(len(self.candidates)).tolist()
        self._spot_checks = [index for index in shuffled if index not in leaders][:_SPOT_CHECKS]
        wanted, rounds = sorted(leaders) + self._spot_checks, self._rounds()
        scale = 1
        while wanted:
            self._measure(rounds, wanted)
            if not self._in_doubt(wanted):
                wanted = self._unverified(_LEADERS)
            elif case.kind in SCALARS:  # Too many to measure all, so go on until a round finds no backup.
                scale *= 2
                best = [i for i in self.gains().order.tolist() if not self.exact[i]][: scale * _LEADERS]
                random = [i for i in shuffled if not self.exact[i] and i not in best][: scale * _SPOT_CHECKS]
                self._spot_checks += random
                wanted = best + random
            else:
                wanted = np.flatnonzero(~self.exact).tolist()

    def _in_doubt(self, measured: list[int]) -> bool:
        """Whether these units show that the screen may have missed a backup."""
        found, agreement = set(measured) & set(self.named(self.gains())), self.agreement()
        assert agreement is not None
        poor = summarise_agreement(agreement)["ratio_error"] > _TRUSTED_ERROR
        return bool(found & set(self._spot_checks)) or (
            poor and (bool(found) or self.case.kind not in SCALARS)
        )

    def _passing(self, gains: Gains) -> list[int]:
        indices: list[int] = gains.order[gains.clears[gains.order]].tolist()
        return indices[:MOST_NEURONS] if self.case.kind in SCALARS else indices

    def _unverified(self, depth: int) -> list[int]:
        gains = self.gains()
        return sorted(i for i in {*self._passing(gains), *gains.order[:depth].tolist()} if not self.exact[i])

    def _rounds(self) -> sweep.Rounds:
        case = self.case
        layers = [Target(*point) for point in case.ablations]
        return sweep.Rounds(case.runner, case.searched, [case.without([*layers, *case.primary])])

    def _measure(self, rounds: sweep.Rounds, indices: list[int]) -> None:
        case = self.case
        edits, base = (
            [case.without([self.candidates[index]]) for index in indices],
            case.without(case.primary),
        )
        trials = [Intervention(edit, own) for own in (INTACT, base) for edit in edits]
        stage = case.progress.at(f"Measuring {len(indices):,} {case.noun}{'s' * (len(indices) > 1)} exactly")
        values = rounds.measure([*trials, Intervention(INTACT), Intervention(base)], stage)
        check_finite(values.energy)
        shape = (2, len(indices), -1)
        self.energies[:, indices] = values.energy[:-2].reshape(shape)
        self.effects[:, indices] = values.metric[:-2].reshape(shape) - values.metric[-2:, None]
        self.exact[indices] = True
        self.states = sweep.Swept(*(own[-2:] for own in astuple(values)))

    def opposing(self, indices: list[int]) -> list[int]:
        """Of these measured candidates, those whose removal clearly helps once the primaries are gone."""
        if self.case.metric is Metric.KL:
            return []
        _, low, _ = self.bootstrap.summarise(self.effects[1, indices])
        return [index for index, least in zip(indices, low, strict=True) if least > 0]

    def agreement(self) -> pd.DataFrame | None:
        """The screen's estimate beside the exact value, for each verified unit. None without a screen."""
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
    """By what factor the screen was off, for the median verified unit: in energy, and in the ratio."""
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

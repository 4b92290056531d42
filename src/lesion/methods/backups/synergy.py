"""Pair synergy: how far two ablations together differ from the sum of each alone."""

from itertools import combinations

import numpy as np
import pandas as pd

from lesion.methods.backups.case import Case
from lesion.methods.backups.interactions import interaction_energies
from lesion.methods.backups.scoring import ROUNDING
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.part import PartialResult
from lesion.stats.bootstrap import Floats
from lesion.units import Target

# A unit is dormant if its ablation moves the intact logits at most half as far as it does later.
_DORMANT = 1 / 4


def measure_synergy(case: Case, units: list[Target]) -> PartialResult:
    """Of each pair of the units, and of each with the primaries as a set. Uses the held-out prompts."""
    pairs, others = list(combinations(units, 2)), [unit for unit in units if unit not in case.primary]
    edits = [(case.without([a]), case.without([b])) for a, b in pairs]
    edits += [(case.without(case.primary), case.without([unit])) for unit in others]
    energies = interaction_energies(case.runner, case.held_out, edits, case.progress.at("Measuring synergy"))
    check_finite(energies)

    def normalised(own: Floats) -> Floats:
        ratio: Floats = own[3] / np.sqrt((own[0] + ROUNDING) * (own[1] + ROUNDING))
        return ratio

    among = energies[:, : len(pairs)]
    low, high = case.bootstrap.interval(normalised(case.bootstrap.means(among)))
    table = pd.DataFrame([(str(a), str(b)) for a, b in pairs], columns=["unit", "other"], dtype=str).assign(
        synergy=normalised(among.mean(-1)), synergy_low=low, synergy_high=high
    )
    _, single, conditional, interaction = energies[:, len(pairs) :].mean(-1)
    dormancy = pd.DataFrame({"unit": pd.Series(map(str, others), dtype=str)}).assign(
        single=single,
        growth=conditional - single,
        interaction=interaction,
        dormant=(single <= _DORMANT * conditional) & (interaction > ROUNDING),
    )
    shares = dormancy["growth"] / (dormancy["interaction"] + ROUNDING)
    summary = {"units": [str(unit) for unit in units], "n_dormant": int(dormancy["dormant"].sum())} | {
        f"growth_over_interaction_{name}": float(shares[chosen].median()) if chosen.any() else None
        for name, chosen in (("dormant", dormancy["dormant"]), ("active", ~dormancy["dormant"]))
    }
    return PartialResult(
        {"synergy": summary},
        {"synergy": table.sort_values("synergy", ascending=False, ignore_index=True), "dormancy": dormancy},
    )

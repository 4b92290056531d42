"""Propose a circuit on the searched prompts: prune the model down, then add what takes over."""

import math

import numpy as np
import pandas as pd

from lesion.errors import LesionError
from lesion.methods.audit import takeover
from lesion.methods.audit.ablator import Ablator
from lesion.units import Target

CORE, BACKUP = "core", "backup"
# Gradients prune down to this many units. They miss what saturates, so exact passes do the rest.
_EXACT = 64
_ROUNDS = 2
# The share of the allowed size that the core leaves free for backups.
_ROOM = 0.25


def propose(ablator: Ablator, most: int) -> tuple[dict[Target, str], pd.DataFrame]:
    """Each member with how it was found, and the share of the behaviour that was left at each size."""
    prompts, sufficient = ablator.searched, ablator.options.bands["sufficient"]
    if not prompts.has_scale:
        raise LesionError(
            "The intact model does no better on these prompts than with everything ablated, so there is no "
            "behaviour to find a circuit for. Check the answers, or add counterfactuals."
        )
    # Aim well inside the range, since fresh prompts will do worse.
    aim = min(max(1.0, sufficient[0]), sufficient[1])
    least, highest = ((end + 2 * aim) / 3 for end in sufficient)
    kept, rows = list(ablator.live), []

    def left(units: list[Target]) -> float:
        return prompts.share_left(ablator.alone(units))

    core, exact = math.ceil(most * (1 - _ROOM)), max(_EXACT, most)
    with ablator.progress.at("Pruning to a circuit").meter(_passes_left(len(kept), exact)) as advance:
        while len(kept) > 1:
            ranked = _ranked(ablator, kept, exact)
            size = _next_size(len(kept), exact)
            advance(_passes(len(kept), exact))
            while len(kept) <= core and size < len(kept) and not least <= left(ranked[:size]) <= highest:
                size = (size + len(kept) + 1) // 2
            if size == len(kept):
                break
            kept = ranked[:size]
            rows.append({"step": "pruned", "n_units": size, "kept": left(kept)})

    found = dict.fromkeys(kept, CORE)
    for _ in range(_ROUNDS):
        others = takeover.search(ablator, dict.fromkeys(found, "")) if len(found) < most else None
        if not (others and others.named):
            break
        found |= dict.fromkeys(list(others.named)[: most - len(found)], BACKUP)
        rows.append({"step": "completed", "n_units": len(found), "kept": left(list(found))})
    table = pd.DataFrame(rows, columns=["step", "n_units", "kept"])
    return dict(sorted(found.items(), key=lambda item: (item[0].point, item[0].index or 0))), table


def _next_size(size: int, exact: int) -> int:
    if size > exact:
        return max(exact, size // 4 if size > 16 * exact else size * 2 // 3)
    return min(size * 3 // 4, size - 1)


def _passes(size: int, exact: int) -> int:
    """About what ranking this many units costs."""
    return size if size <= exact else 4


def _passes_left(size: int, exact: int) -> int:
    return _passes(size, exact) + _passes_left(_next_size(size, exact), exact) if size > 1 else 0


def _ranked(ablator: Ablator, kept: list[Target], exact: int) -> list[Target]:
    """By the size of each one's effect when these units run alone, largest first."""
    whole = ablator.alone(kept)
    if len(kept) > exact:
        places = {unit: place for place, unit in enumerate(ablator.units)}
        sizes = np.abs(ablator.effects(whole, set(kept))[[places[unit] for unit in kept]]).mean(1)
    else:
        pairs = [(whole, ablator.alone([other for other in kept if other != unit])) for unit in kept]
        sizes = np.abs(ablator.searched.harms(pairs).mean(1))
    return [kept[index] for index in np.argsort(-sizes, kind="stable")]

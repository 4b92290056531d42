"""The paper's two propositions, on mixtures of two domains, and its Theorem 1."""

import numpy as np

from lesion.dictionaries.codes import Values, centred, squares
from lesion.methods.adaptation import geometry
from lesion.methods.common.fidelity import HeldOut
from lesion.papers.claims import Log
from lesion.stats.bootstrap import Floats

SHARES = (0, 0.25, 0.5, 0.75, 1)


def measure_mixtures(log: Log, directions: Values, home: Values, away: Values, rank: int) -> None:
    """The excess loss is what projecting on the decoder's subspace loses beyond the best of its rank."""
    first, second = (geometry.second_moment(domain) / len(domain) for domain in (home, away))
    decoder, values, rows = geometry.decoder_axes(directions), np.linalg.eigvalsh(first)[::-1], []
    for share in SHARES:
        moment = first + share * (second - first)
        active = geometry.principal_axes(moment)
        best, kept = (np.trace(axes[:, :rank].T @ moment @ axes[:, :rank]) for axes in (active, decoder))
        shift, gap = float(np.linalg.norm(moment - first)), geometry.gap(decoder, active, rank)
        rows.append([shift, gap, float(best - kept)])
        for name, value in zip(("shift", "gap", "excess loss"), rows[-1], strict=True):
            log.add(f"mixture {share:.0%} {name}", value)
    shifts, gaps, excess = np.array(rows).T
    # Davis and Kahan's bound on how far the active subspace turns, added to the gap that there was at home.
    bounds = gaps[0] + 2 * np.sqrt(2) * shifts / (values[rank - 1] - values[rank])
    log.add("gap over bound", (gaps[1:] / bounds[1:]).max())
    log.add("gap with shift", np.corrcoef(shifts, gaps)[0, 1])
    log.add("excess with gap", np.corrcoef(gaps**2, excess)[0, 1])


def measure_theorem(log: Log, directions: Values, fitted: Values, test: HeldOut, rank: int) -> None:
    """The active subspace of the `fitted` tokens should lose less than the decoder's, on other tokens.

    The bound is half of the eigengap at that rank times the squared gap, which holds for the true subspace.
    Losses are shares of the variance.
    """
    values = centred(test.pair[1].numpy())
    decoder, adapted = geometry.decoder_axes(directions), geometry.active_axes(fitted)
    spread = test.by_window(squares(values))

    def lost(axes: Floats) -> Floats:
        return spread - test.by_window(squares(values @ axes[:, :rank].astype(np.float32)))

    variances = np.linalg.eigvalsh(geometry.second_moment(values) / len(values))[::-1]
    gap = geometry.gap(decoder, geometry.active_axes(values), rank)
    bound = (variances[rank - 1] - variances[rank]) / 2 * gap**2 / variances.sum()
    gain, floor = test.ratio(np.array([lost(decoder) - lost(adapted), lost(adapted)]), spread)
    log.add("theorem 1 gain", gain.value, gain.low, gain.high)
    log.add("theorem 1 ratio", *np.divide([gain.value, gain.low, gain.high], bound))
    log.add("variance outside the adapted subspace", floor.value, floor.low, floor.high)

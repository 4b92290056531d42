"""The paper's two propositions, on mixtures of two domains."""

import numpy as np

from lesion.dictionaries.codes import Values
from lesion.methods.adaptation import geometry
from lesion.papers.claims import Log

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

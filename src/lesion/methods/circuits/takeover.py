"""Which edges are backups, and of what?

Each unit that does much is ablated, and all edges are scored again. Gradients mislead where a change is
large, so the edges that gain are then cut exactly, on other prompts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from lesion.data.circuits.edges import Bools, Cell, EdgeGraph
from lesion.data.tokens.examples import Example
from lesion.engine.edges import measure
from lesion.engine.edges.wiring import Wiring
from lesion.methods.common.dataset import check_finite
from lesion.progress import Progress
from lesion.stats.bootstrap import LEVEL, Floats
from lesion.stats.moments import Moments

# As shares of the behaviour: what a primary must carry, and what an edge must carry or gain.
_CARRIED, _EDGE = 0.05, 0.005
_MAGNIFIED = 1.2
"""A loss shrinks the stream, so the norms after it magnify every edge a little."""
_PRIMARIES, _TEAM, _CANDIDATES = 10, 3, 12
_COLUMNS = dict.fromkeys(("primary", "backup", "edge"), "str") | {"in_circuit": "bool"}
_COLUMNS |= dict.fromkeys(("harm_intact", "harm_after", "gain", "gain_low", "gain_high"), "float64")
Team = tuple[int, ...]
"""One or more writers that are ablated together."""


def primaries(shares: Floats) -> list[Team]:
    """The writers with the most in edges that help, alone and in teams. `shares` is [writers, readers].

    A net score would miss the very units that are wanted: the edge to a backup cancels what they do.
    One that mostly opposes the answer is left out, since its loss magnifies all that helps.
    """
    helping, teams = shares.sum(1, where=shares >= _EDGE), defaultdict[int, list[int]](list)
    eligible = (helping >= _CARRIED) & (shares.sum(1) > -helping / 2)
    leaders = [int(writer) for writer in np.argsort(-helping, kind="stable") if writer and eligible[writer]]
    # Units that mainly feed one reader cover for each other, so a backup may wake only when all are gone.
    for writer in leaders:
        if shares[writer].max() > helping[writer] / 2:
            teams[int(shares[writer].argmax())].append(writer)
    joint = [tuple(team[:_TEAM]) for team in teams.values() if len(team) > 1]
    return [*joint, *((writer,) for writer in leaders)][:_PRIMARIES]


def name(graph: EdgeGraph, team: Team) -> str:
    return "+".join(str(graph.unit(writer)) for writer in team)


def _beyond(before: Floats, after: Floats) -> Floats:
    """How much more an edge helps. To oppose the answer less is not to back it up."""
    gain: Floats = after - _MAGNIFIED * before.clip(0)
    return gain


def candidates(
    wiring: Wiring, examples: Sequence[Example], teams: Sequence[Team], whole: float, progress: Progress
) -> Iterator[tuple[Team, Cell]]:
    """For each team, the writers that can notice its loss, each with its edge that seems to gain most."""
    graph = wiring.graph
    scores = measure.under_losses(wiring, examples, [(), *teams], progress) / whole
    check_finite(scores)
    for team, gains in zip(teams, _beyond(scores[0], scores[1:]), strict=True):
        later = np.setdiff1d(graph.nodes[graph.real[min(team)]], [*team, len(graph.writers)])
        for writer in later[np.argsort(-gains[later].max(1), kind="stable")][:_CANDIDATES].tolist():
            if gains[writer].max() >= _EDGE:
                yield team, (writer, int(gains[writer].argmax()))


def verified(
    wiring: Wiring,
    examples: Sequence[Example],
    tried: Sequence[tuple[Team, Cell]],
    circuit: Bools,
    whole: float,
    progress: Progress,
) -> pd.DataFrame:
    """Those whose loss clearly does harm without the team, and clearly more than with it.

    The false discovery rate is 5% (Benjamini and Hochberg). Harms are positive, as shares of `whole`.
    """
    graph, rows = wiring.graph, list[tuple[object, ...]]()
    if tried:
        cuts = [*(((), edge) for _, edge in tried), *tried]
        harms = examples[0].metric.better * measure.cut(wiring, examples, cuts, progress) / whole
        check_finite(harms)
        (before, after), distinct = np.split(harms, 2), len({example.original for example in examples})
        harm, gain = (
            Moments.of_sums(each.sum(1), np.square(each).sum(1), len(examples), distinct)
            for each in (after, after - before)
        )
        clear = false_discovery_control(np.maximum(gain.p_positive(), harm.p_positive())) <= 1 - LEVEL
        values = np.stack(
            [before.mean(1), harm.mean, *(gain.mean + x * gain.margin() for x in (0, -1, 1))], 1
        )
        for row in np.flatnonzero(clear & (_beyond(before.mean(1), harm.mean) >= _EDGE)).tolist():
            team, edge = tried[row]
            rows.append(
                (name(graph, team), name(graph, edge[:1]), graph.name(*edge), circuit[edge], *values[row])
            )
    table = pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)
    return table.sort_values("gain", ascending=False, kind="stable", ignore_index=True)

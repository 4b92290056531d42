"""Which edges are backups, and of what?

Each unit that does much is ablated, and all edges are scored again. Gradients mislead where a change is
large, so the units whose edges gain are then ablated exactly, on other prompts.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lesion.data.circuits.edges import Bools, EdgeGraph
from lesion.data.tokens.examples import Example
from lesion.engine.edges import measure
from lesion.engine.edges.wiring import Wiring
from lesion.engine.forward.edits import Resample
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.evaluator import Evaluator
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.moments import Moments

# As shares of the behaviour: what a primary must carry, what a backup must gain, and what its edges must.
_CARRIED, _GAINED, _EDGE = 0.05, 0.01, 0.005
_PRIMARIES, _TEAM, _CANDIDATES = 10, 3, 12
_NAMES = dict.fromkeys(("primary", "backup"), "str")
_UNITS = _NAMES | dict.fromkeys(("harm_intact", "harm_after", "gain", "gain_low", "gain_high"), "float64")
_EDGES = _NAMES | {"edge": "str", "in_circuit": "bool"}
_EDGES |= dict.fromkeys(("intact", "gain", "gain_low", "gain_high"), "float64")
Writers = tuple[int, ...]
Pair = tuple[int, int]
"""A primary's place in the list of them, and its backup as a writer."""


def primaries(shares: Floats) -> list[Writers]:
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


def name(graph: EdgeGraph, writers: Writers) -> str:
    return "+".join(str(graph.unit(writer)) for writer in writers)


def backups(
    wiring: Wiring,
    screened: Sequence[Example],
    tested: Sequence[Example],
    writers: Sequence[Writers],
    circuit: Bools,
    whole: float,
    progress: Progress,
) -> dict[str, pd.DataFrame]:
    """A table of units and one of their edges, in shares of `whole`. Gains are positive."""
    graph, units, edges = wiring.graph, dict[Pair, tuple[object, ...]](), list[tuple[object, ...]]()
    if writers:
        gone = [[*map(graph.unit, team)] for team in writers]
        intact, growths = measure.growths(wiring, screened, gone, progress.at("Looking for backups"))
        check_finite(growths.mean)
        intact, growth, margin = intact / whole, growths.mean / whole, growths.margin() / whole
        gains = _beyond(intact, intact + growth)
        pairs = _candidates(gains[..., -1], writers)
        units = _verified(wiring, tested, writers, pairs, whole, progress.at("Ablating them exactly"))
        for place, writer, reader in np.argwhere(((gains >= _EDGE) & (growth > margin))[..., :-1]):
            if owners := [node for node in (writer, graph.nodes[reader]) if (place, node) in units]:
                value, reach = growth[place, writer, reader], margin[place, writer, reader]
                about = *units[place, owners[0]][:2], graph.name(writer, reader), circuit[writer, reader]
                edges.append((*about, intact[writer, reader], value, value - reach, value + reach))
    return {"backups": _table([*units.values()], _UNITS), "backup_edges": _table(edges, _EDGES)}


def _table(rows: Sequence[tuple[object, ...]], columns: dict[str, str]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=list(columns)).astype(columns)
    return table.sort_values("gain", ascending=False, kind="stable", ignore_index=True)


def _beyond(before: Floats, after: Floats) -> Floats:
    """How much more something helps. To oppose the answer less is not to back it up."""
    gain: Floats = after - before.clip(0)
    return gain


def _candidates(gains: Floats, writers: Sequence[Writers]) -> list[Pair]:
    """`gains` is [primaries, writers]."""
    return [
        (place, int(node))
        for place, (primary, own) in enumerate(zip(writers, gains, strict=True))
        for node in np.argsort(-own, kind="stable")[:_CANDIDATES]
        if own[node] >= _GAINED / 2 and node not in (0, *primary)
    ]


def _verified(
    wiring: Wiring,
    examples: Sequence[Example],
    writers: Sequence[Writers],
    pairs: Sequence[Pair],
    whole: float,
    progress: Progress,
) -> dict[Pair, tuple[object, ...]]:
    """Those whose loss clearly does harm once the primary is gone, and clearly more than before."""
    if not pairs:
        return {}
    graph, evaluator = wiring.graph, Evaluator(wiring.runner, examples, Resample(), seed=0)
    losses = (((), (node,), writers[place], (*writers[place], node)) for place, node in pairs)
    sets = [evaluator.without([*map(graph.unit, gone)]) for four in losses for gone in four]
    named = [(name(graph, writers[place]), name(graph, (node,))) for place, node in pairs]
    values = examples[0].metric.better * evaluator.measure(sets, progress).metric / whole
    before, after = values[0::4] - values[1::4], values[2::4] - values[3::4]
    distinct = len({example.original for example in examples})
    harm, gain = (
        Moments.of_sums(x.sum(1), (x**2).sum(1), x.shape[1], distinct) for x in (after, after - before)
    )
    clear = (gain.mean > gain.margin(len(pairs))) & (harm.mean > harm.margin())
    columns = before.mean(1), harm.mean, gain.mean, gain.mean - gain.margin(), gain.mean + gain.margin()
    kept = np.flatnonzero(clear & (_beyond(before.mean(1), harm.mean) >= _GAINED)).tolist()
    return {pairs[row]: (*named[row], *(column[row] for column in columns)) for row in kept}

"""Search from the answer backwards for a sparse set of attention routes that keeps the behaviour."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import INTACT, Edits, Intervention, Zero, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import sweep
from lesion.methods.common.part import PartialResult
from lesion.methods.probes.places import ANSWER, Position
from lesion.methods.probes.routes import rated
from lesion.methods.probes.split import Side
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.seeds import stream
from lesion.units import Kind, Target

Edge = tuple[int, int, int]
"""A layer, a source and a destination. These index the positions, and one past them is the answer."""
_FACTORS, _PROMPTS, _CONTROLS = (0.5, 1, 2.5), 512, 5


@dataclass(frozen=True)
class Route:
    source: int
    destination: int
    layers: range
    drop: float


def needed(drops: Floats, threshold: float) -> range:
    """The layers in which a route is kept. `drops[k]` is the accuracy lost by cutting it in 0 to k.

    They start at 0: such a cut cannot show that an early layer is idle, since later ones cover for it.
    """
    if not len(costly := np.flatnonzero(drops >= threshold)):
        return range(0)
    first = last = int(costly[0])
    for layer in range(first + 1, len(drops)):
        if layer > last + 2:
            break
        if drops[layer] - drops[last] > drops[first] / 5:
            last = layer
    return range(last + 1)


class Search:
    def __init__(self, runner: Runner, examples: Sequence[Example], positions: Sequence[Position]) -> None:
        self._runner, self._examples, self._positions = runner, examples, positions
        self._accuracy: dict[Edits, float] = {}

    def cutting(self, edges: Iterable[Edge]) -> Edits:
        keys = defaultdict(list)
        for layer, source, destination in sorted(edges):
            keys[layer, destination].append(self._positions[source].own)
        queries = [*((position.own,) for position in self._positions), ANSWER]
        routes = [
            Target(layer, Kind.ROUTE, None, queries[to], tuple(own)) for (layer, to), own in keys.items()
        ]
        return ablate(routes, Zero())

    def find(self, threshold: float) -> tuple[list[Route], list[Edge]]:
        """The routes kept, and every edge that was up for cutting."""
        routes, edges, depths = [], list[Edge](), {len(self._positions): self._runner.model.n_layers}
        for destination in range(len(self._positions), 0, -1):
            depth = depths.get(destination, 0)
            edges += [(layer, source, destination) for layer in range(depth) for source in range(destination)]
            for source, drops in enumerate(self._drops(destination, depth)):
                if layers := needed(drops, threshold):
                    routes.append(Route(source, destination, layers, float(drops[layers[-1]])))
                    # A key in layer k holds what the layers before k have written.
                    depths[source] = max(depths.get(source, 0), layers[-1])
        return routes, edges

    def _drops(self, destination: int, depth: int) -> Floats:
        """[sources, depth]. Every threshold draws on the same measurements."""
        cases = [
            [self.cutting((layer, source, destination) for layer in range(k + 1)) for k in range(depth)]
            for source in range(destination)
        ]
        if new := [edits for own in [[INTACT], *cases] for edits in own if edits not in self._accuracy]:
            found = sweep.measure(self._runner, self._examples, list(map(Intervention, new)))
            self._accuracy |= zip(new, found.correct.mean(1).tolist(), strict=True)
        intact = self._accuracy[INTACT]
        return np.array([[intact - self._accuracy[edits] for edits in own] for own in cases])


def search(
    runner: Runner,
    examples: Sequence[Example],
    sides: tuple[Side, Side],
    positions: Sequence[Position],
    threshold: float,
    progress: Progress,
) -> PartialResult:
    """Routes are found on the fitting prompts, and scored on the held-out ones with all others cut."""
    fitted, held = sides
    sample = stream(fitted.seed, "route search").permutation(fitted.rows)[:_PROMPTS]
    finder, testing = (
        Search(runner, [examples[row] for row in sample], positions),
        [examples[r] for r in held.rows],
    )
    names = [*(position.name for position in positions), "the answer"]
    total = runner.model.n_layers * len(names) * len(positions) // 2
    rows, listed = [], []
    for level in progress.track((threshold * factor for factor in _FACTORS), len(_FACTORS)):
        routes, edges = finder.find(level)
        kept = {(layer, route.source, route.destination) for route in routes for layer in route.layers}
        sets = [kept, *(_matched(kept, edges, held.seed, draw) for draw in range(_CONTROLS))]
        trials = [Intervention(INTACT), *(Intervention(finder.cutting(set(edges) - own)) for own in sets)]
        intact, right, *random = sweep.measure(runner, testing, trials).correct
        rows.append(
            {"threshold": level, "n_edges": len(kept), "share_of_edges": len(kept) / total}
            | rated("accuracy", right, held.groups)
            | rated("random", np.mean(random, axis=0), held.groups)
            | {"intact": float(intact.mean())}
        )
        listed += [
            (level, names[r.source], names[r.destination], r.layers[0], r.layers[-1], r.drop) for r in routes
        ]
    types = {"threshold": float, "source": str, "destination": str, "first_layer": int, "last_layer": int}
    table = pd.DataFrame(listed, columns=[*types, "drop"]).astype(types | {"drop": float})
    summary = {"routes": rows[_FACTORS.index(1)] | {"positions": names}}
    return PartialResult(summary, {"routes": table, "sensitivity": pd.DataFrame(rows)})


def _matched(kept: set[Edge], edges: list[Edge], seed: int, draw: int) -> set[Edge]:
    """As many random edges in each layer."""
    rng, chosen = stream(seed, "random routes", draw), set[Edge]()
    for layer in sorted({edge[0] for edge in kept}):
        pool = [edge for edge in edges if edge[0] == layer]
        chosen.update(pool[i] for i in rng.permutation(len(pool))[: sum(edge[0] == layer for edge in kept)])
    return chosen

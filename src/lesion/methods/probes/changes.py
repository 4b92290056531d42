"""The changes that test a target's use, and their controls, as offsets for each held-out prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import Edits, PerRow, UnitEdit
from lesion.engine.forward.runner import Runner
from lesion.methods.probes.decoding import Probe
from lesion.methods.probes.places import Position
from lesion.methods.probes.split import Side
from lesion.methods.probes.stream import Stream, Values
from lesion.methods.probes.ties import Separation, Ties
from lesion.methods.probes.variables import Variable
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.erasure import Eraser
from lesion.stats.ridge import Indices
from lesion.stats.seeds import stream
from lesion.units import Kind, Place, Target

Cell = tuple[int, Position]
"""A layer and a position."""


@dataclass(frozen=True)
class Plan:
    """What is done at one site, or at many at once."""

    whole: Edits
    tests: dict[str, list[Edits]]
    """For `swap` and `erase`: the change, a random one, and the chance one. Where the target can be told from
    its ties, the same three follow for its direction with those held fixed."""
    before: float
    after: float
    """The best score of a new probe on the held-out prompts, without and with the erasure."""


@dataclass(frozen=True)
class Planner:
    target: Variable
    ties: Ties
    fitted: Side
    held: Side
    donors: Indices
    inputs: Indices
    """[prompts] their rows in the input, by which the engine knows them."""

    @property
    def separation(self) -> Separation | None:
        """None if there is nothing to tell the target from, or no way to."""
        found = self.ties.separation
        return found if found and found.possible else None

    def at_site(self, cell: Cell, values: Values) -> Plan:
        """`values` is [prompts, width]."""
        eraser = self._eraser(values, Probe(values, self.target, self.fitted))
        read = eraser.read(values.astype(np.float64))
        own = read[self.held.rows]
        tests = {
            name: [frozenset([edit]) for edit in self._arms(cell, eraser, values, amounts, name)]
            for name, amounts in (("swap", own[self.donors] - own), ("erase", -own))
        }
        erased = (values + eraser.change(-read)).astype(np.float32)
        return Plan(self.whole(cell[0], cell[1].token, values), tests, self._left(values), self._left(erased))

    def across_layers(
        self,
        runner: Runner,
        examples: Sequence[Example],
        sites: Mapping[Cell, Values],
        threshold: float,
        progress: Progress,
    ) -> Plan:
        """Erase at each of these sites in turn, where the erasures before it have left anything to find.

        Each eraser is fitted under those before it. One fitted to the intact model would miss what
        attention brings in anew.
        """
        positions = list(dict.fromkeys(position for _, position in sites))
        flow = Stream(runner, examples, [position.token for position in positions])
        edits, left, depth = [], [], 1 + max(layer for layer, _ in sites)
        for layer in progress.track(range(depth), depth):
            flow.advance()
            for place, position in enumerate(positions):
                if (layer, position) not in sites:
                    continue
                probe = Probe(values := flow.read(place), self.target, self.fitted)
                if probe.score > threshold:
                    eraser = self._eraser(values, probe)
                    read = eraser.read(values.astype(np.float64))
                    flow.add(place, eraser.change(-read).astype(np.float32))
                    cell = layer, position
                    edits.append(self._arms(cell, eraser, sites[cell], -read[self.held.rows], "across"))
                left.append(self._left(flow.read(place)))
        whole = (self.whole(layer, position.token, values) for (layer, position), values in sites.items())
        arms = [frozenset(own[arm] for own in edits) for arm in range(6 if self.separation else 3)]
        return Plan(
            frozenset().union(*whole), {"erase": arms}, max(map(self._left, sites.values())), max(left)
        )

    def whole(self, layer: int, place: Place, values: Values) -> Edits:
        """Swap all of a site for the donor's."""
        return frozenset([self._edit(layer, place, 0, values[self.held.rows][self.donors])])

    def _eraser(self, values: Values, probe: Probe) -> Eraser:
        rows = self.fitted.rows
        return Eraser(
            values[rows].astype(np.float64), self.target.codes[rows], probe.weights, self.ties.codes[rows]
        )

    def _left(self, values: Values) -> float:
        return Probe(values, self.target, self.held).score

    def _arms(self, cell: Cell, eraser: Eraser, intact: Values, amounts: Floats, name: str) -> list[UnitEdit]:
        """The separate direction is fitted on `intact` values, since an erasure mixes the ties' into it."""
        layer, position = cell
        rng = stream(self.held.seed, f"{name} at {position.name}", layer)
        pairs = [(eraser.change(amounts), eraser.chance(amounts, self.fitted.groups, rng))]
        if self.separation:
            # One draw for every site, since the same few prompts bend the direction at all of them.
            signs, values = stream(self.held.seed, f"{name} apart"), intact[self.fitted.rows]
            pairs.append(self.separation.changes(values.astype(np.float64), amounts, signs))
        arms = []
        for change, chance in pairs:
            # Each prompt gets a random subspace of its own, so that no lucky one decides.
            random = rng.normal(size=change.shape)
            random *= (np.linalg.norm(change, axis=1) / np.linalg.norm(random, axis=1))[:, None]
            arms += [change, random, chance]
        return [self._edit(layer, position.token, 1, offsets) for offsets in arms]

    def _edit(self, layer: int, place: Place, factor: float, offsets: Floats | Values) -> UnitEdit:
        slots = {row: slot for slot, row in enumerate(self.inputs[self.held.rows].tolist())}
        return UnitEdit(
            Target(layer, Kind.RESID_POST, at=place), PerRow(factor, offsets.astype(np.float32), slots)
        )

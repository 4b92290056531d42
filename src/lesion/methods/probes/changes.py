"""The changes that test a target's use, and their controls, as offsets for each held-out prompt."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lesion.engine.forward.edits import INTACT, Edits, PerRow, ablate
from lesion.engine.forward.runner import Runner
from lesion.methods.probes.decoding import Probe
from lesion.methods.probes.inputs import LAST, ProbeData, ProbeSite
from lesion.methods.probes.stream import Stream, Values, residuals
from lesion.methods.probes.ties import Ties
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats
from lesion.stats.erasure import Eraser
from lesion.stats.seeds import stream
from lesion.units import Kind, Place, Target


@dataclass(frozen=True)
class Plan:
    """One test at one site, or at many at once."""

    test: str
    arms: list[Edits]
    """A swap of the whole site for the donor's, the change, a random one, and the chance one. Where the
    target can be told from its ties, the last three follow again for its direction with those held fixed."""
    before: float
    after: float
    """The best score of a new probe on the held-out prompts, without and with the erasure."""


@dataclass(frozen=True)
class Planner:
    """Directions are fitted on `data.fitted`, and edits made on `data.held`. A site is [prompts, width]."""

    data: ProbeData
    ties: Ties

    def at_site(self, site: ProbeSite, values: Values) -> list[Plan]:
        eraser = self._eraser(values, Probe(values, self.data.target, self.data.fitted))
        read = eraser.read(values.astype(np.float64))
        held = read[self.data.held.rows]
        whole, erased = self._swap(site[0], site[1].token, values), values + eraser.change(-read)
        scores = self._score(values), self._score(erased.astype(np.float32))
        return [
            Plan(name, [whole, *self._arms(site, eraser, values, amounts, name)], *scores)
            for name, amounts in (("swap", held[self.data.donors] - held), ("erase", -held))
        ]

    def across_layers(
        self, runner: Runner, sites: Mapping[ProbeSite, Values], threshold: float, progress: Progress
    ) -> Plan:
        """Erase at each of these sites in turn, where the erasures before it have left anything to find.

        Each eraser is fitted under those before it. One fitted to the intact model would miss what
        attention brings in anew.
        """
        data, positions = self.data, list(dict.fromkeys(position for _, position in sites))
        flow = Stream(runner, data.examples, [position.token for position in positions])
        edits, left, depth = [], [], 1 + max(layer for layer, _ in sites)
        for layer in progress.track(range(depth), depth):
            flow.advance()
            for place, position in enumerate(positions):
                if (site := (layer, position)) not in sites:
                    continue
                probe = Probe(values := flow.read(place), data.target, data.fitted)
                if probe.score > threshold:
                    eraser = self._eraser(values, probe)
                    read = eraser.read(values.astype(np.float64))
                    flow.add(place, eraser.change(-read).astype(np.float32))
                    edits.append(self._arms(site, eraser, sites[site], -read[data.held.rows], "across"))
                left.append(self._score(flow.read(place)))
        whole = [self._swap(layer, position.token, values) for (layer, position), values in sites.items()]
        by_arm = [[arms[arm] for arms in edits] for arm in range(6 if self.ties.separation else 3)]
        before = max(map(self._score, sites.values()))
        return Plan("erase", [INTACT.union(*parts) for parts in (whole, *by_arm)], before, max(left))

    def swap_output(self, runner: Runner, values: Values) -> Edits:
        """Swap the model's whole output for the donor's. `values` is [sites, prompts, width]."""
        top, (layer, position) = runner.model.n_layers - 1, self.data.sites[-1]
        if layer == top and position.is_last:
            return self._swap(top, LAST, values[-1])
        return self._swap(top, LAST, residuals(runner, self.data.examples, [top], [LAST])[0, 0])

    def _swap(self, layer: int, place: Place, values: Values) -> Edits:
        return self._edit(layer, place, 0, values[self.data.held.rows][self.data.donors])

    def _eraser(self, values: Values, probe: Probe) -> Eraser:
        rows, codes = self.data.fitted.rows, self.data.target.codes
        return Eraser(values[rows].astype(np.float64), codes[rows], probe.weights, self.ties.codes[rows])

    def _score(self, values: Values) -> float:
        return Probe(values, self.data.target, self.data.held).score

    def _arms(
        self, site: ProbeSite, eraser: Eraser, intact: Values, amounts: Floats, name: str
    ) -> list[Edits]:
        """The separate direction is fitted on `intact` values, since an erasure mixes the ties' into it."""
        (layer, position), fitted = site, self.data.fitted
        rng = stream(fitted.seed, f"{name} at {position.name}", layer)
        pairs = [(eraser.change(amounts), eraser.chance(amounts, fitted.groups, rng))]
        if separation := self.ties.separation:
            # One draw for every site, since the same few prompts bend the direction at all of them.
            signs = stream(fitted.seed, f"{name} apart")
            pairs.append(separation.changes(intact[fitted.rows].astype(np.float64), amounts, signs))
        arms = []
        for change, chance in pairs:
            # Each prompt gets a different random subspace, so that no lucky one decides.
            random = rng.normal(size=change.shape)
            random *= (np.linalg.norm(change, axis=1) / np.linalg.norm(random, axis=1))[:, None]
            arms += [change, random, chance]
        return [self._edit(layer, position.token, 1, offsets) for offsets in arms]

    def _edit(self, layer: int, place: Place, factor: float, offsets: Floats | Values) -> Edits:
        """The site becomes `factor` times itself, plus the [held out, width] offsets."""
        replacement = PerRow.of(factor, offsets, (self.data.examples[row].row for row in self.data.held.rows))
        return ablate([Target(layer, Kind.RESID_POST, at=place)], replacement)

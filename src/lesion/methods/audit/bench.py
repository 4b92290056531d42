"""The passes that all checks share, and the scale on which their effects are read."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress

import numpy as np

from lesion.data.tokens.examples import Example
from lesion.engine.forward import mask
from lesion.engine.forward.edits import INTACT, Edits, Intervention, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import activity, gradients, sweep
from lesion.errors import LesionError
from lesion.methods.common.controls import Controls
from lesion.methods.common.dataset import Dataset, check_finite
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.estimate import Estimate
from lesion.units import HookPoint, Kind, Place, Target

Units = Sequence[Target]


class _Side:
    """Some prompts. No set of edits is run on them twice."""

    def __init__(self, runner: Runner, examples: Sequence[Example], everything: Edits) -> None:
        self.examples, self._begin = examples, partial(sweep.Rounds, runner, examples, [everything])
        self._known: dict[Edits, Floats] = {}
        self.release()

    def release(self) -> None:
        self._rounds = self._begin()

    def values(self, edit_sets: Sequence[Edits], progress: Progress) -> Floats:
        """[3, edit sets, prompts] the metric, whether the answer wins, and whether it is the top choice."""
        if new := [edits for edits in dict.fromkeys(edit_sets) if edits not in self._known]:
            found = self._rounds.measure([Intervention(edits) for edits in new], progress)
            check_finite(found.metric)
            rows = np.stack([found.metric, found.correct, found.top_choice], axis=1)
            self._known |= dict(zip(new, rows, strict=True))
        return np.stack([self._known[edits] for edits in edit_sets], axis=1)


class Sample:
    """Prompts on which effects are read as shares of the behaviour: intact is 1, and `floor` is 0."""

    def __init__(self, sides: Sequence[_Side], floor: Edits, seed: int, rows: Collection[int] | None = None):
        self._sides, self._floor, self._seed = sides, floor, seed
        examples = [example for side in sides for example in side.examples]
        self._chosen = [rows is None or example.row in rows for example in examples]
        self.examples = list(compress(examples, self._chosen))
        self.bootstrap = Bootstrap([example.original for example in self.examples], seed)

    def only(self, rows: Collection[int]) -> "Sample":
        return Sample(self._sides, self._floor, self._seed, rows)

    def values(self, edit_sets: Sequence[Edits], progress: Progress = SILENT) -> Floats:
        """[3, edit sets, prompts] the metric, whether the answer wins, and whether it is the top choice."""
        halves = [f" ({n} of 2)" for n in (1, 2)] if len(self._sides) > 1 else [""]
        stages = (progress.at(progress.label + half) for half in halves)
        found = [side.values(edit_sets, stage) for side, stage in zip(self._sides, stages, strict=True)]
        return np.concatenate(found, axis=-1)[..., self._chosen]

    def above_floor(self, metric: Floats) -> Floats:
        """[..., prompts] in the metric's units, signed so that more is more of the behaviour."""
        above: Floats = self.examples[0].metric.better * (metric - self.values([self._floor])[0, 0])
        return above

    def left(self, edit_sets: Sequence[Edits], progress: Progress = SILENT) -> Floats:
        """[edit sets, prompts] how far above the floor each leaves the metric."""
        return self.above_floor(self.values(edit_sets, progress)[0])

    def harms(self, pairs: Sequence[tuple[Edits, Edits]], progress: Progress = SILENT) -> Floats:
        """[pairs, prompts] what is lost on going from a pair's first edits to its second."""
        left = self.left([edits for pair in pairs for edits in pair], progress)
        return left[::2] - left[1::2]

    @cached_property
    def whole(self) -> Estimate:
        """The intact model's height above the floor."""
        own = self.left([INTACT])[0]
        return Estimate.of(own.mean(), self.bootstrap.means(own), self.bootstrap)

    @property
    def has_scale(self) -> bool:
        return self.whole.low > 1e-4

    def shares(self, values: Floats) -> list[Estimate]:
        """[effects, prompts] in the metric's units → each as a share of the behaviour."""
        means, draws = values.mean(-1) / self.whole.value, self.bootstrap.means(values) / self.whole.draws
        return [Estimate.of(*own, self.bootstrap) for own in zip(means, draws, strict=True)]

    def compared(self, values: Floats, controls: Controls) -> tuple[Estimate, Estimate]:
        """[1 + random sets, prompts] → the first's share, and the random sets' pooled."""
        own, *random = self.shares(values)
        if not random or not controls.sets[0]:
            return own, Estimate()
        draws = controls.pooled(np.stack([estimate.draws for estimate in random]))
        return own, Estimate.of(
            float(np.mean([estimate.value for estimate in random])), draws, self.bootstrap
        )


class Bench:
    """One kind of ablation, for circuits of these kinds of unit.

    Whatever is picked from the data is picked on `searched` and measured on `fresh`. The checks of the
    circuit itself use `tested`: every prompt for a given circuit, and the fresh ones for a proposed one.
    """

    def __init__(
        self,
        runner: Runner,
        dataset: Dataset,
        kinds: Sequence[Kind],
        given: Units | None,
        *,
        exact: bool,
        seed: int,
        progress: Progress,
    ) -> None:
        model = runner.model
        self.runner, self.ablation, self.kinds = runner, dataset.ablation, kinds
        self.seed, self.progress, self.exact, self.proposed = seed, progress, exact, given is None
        output = HookPoint(model.n_layers - 1, Kind.RESID_POST)
        points = [output, *(point for kind in kinds for point in model.points(kind))]
        self.replacement = dataset.replacement(runner, points)
        self.floor = self.without([Target(*output)])
        """Nothing of the prompt reaches the logits."""
        everything = self.without([*(Target(*point) for point in points), *(given or ())])
        splits = [dataset.search, dataset.held_out] if is_split(dataset) else [dataset.examples]
        self._sides = sides = [_Side(runner, examples, everything) for examples in splits]
        self.searched, self.fresh = (Sample([side], self.floor, seed) for side in (sides[0], sides[-1]))
        self.tested = self.fresh if given is None else Sample(sides, self.floor, seed)
        self._slopes: dict[tuple[Kind, Edits, bool], Floats] = {}

    def release(self) -> None:
        """Free the intact passes, before other work that needs a whole batch's memory."""
        for side in self._sides:
            side.release()

    def without(self, units: Units) -> Edits:
        return ablate(units, self.replacement)

    def alone(self, units: Units) -> Edits:
        """Ablate every other unit of the kinds, and these at every other position."""
        model, spared = self.runner.model, defaultdict[HookPoint, set[tuple[int | None, Place]]](set)
        points = {point for kind in self.kinds for point in model.points(kind)}
        # Where a circuit has both, an MLP is ablated through its neurons, so that some can be spared.
        by_neurons = {Kind.NEURONS, Kind.MLP_OUT} <= set(self.kinds)
        for unit in units:
            through = by_neurons and unit.kind is Kind.MLP_OUT
            spared[HookPoint(unit.layer, Kind.NEURONS) if through else unit.point].add((unit.index, unit.at))
        points = {point for point in points if not (by_neurons and point.kind is Kind.MLP_OUT)}
        return self.without([Target(*point, spared=frozenset(spared[point])) for point in points])

    @cached_property
    def units(self) -> list[Target]:
        """Every unit of the kinds, in the order of `effects`."""
        return [unit for kind in self.kinds for unit in self.runner.model.units(kind)]

    @cached_property
    def live(self) -> list[Target]:
        """The same, less the features that never fire. Those would make the controls too easy."""
        if Kind.FEATURES not in self.kinds:
            return self.units
        fires = activity.live_features(self.runner, self.searched.examples, [INTACT])
        return [unit for unit in self.units if unit.kind is not Kind.FEATURES or fires[unit.index or 0]]

    def outside(self, circuit: Units, among: Units | None = None) -> list[Target]:
        """Units that are in the circuit at no position, and neither hold a member nor lie inside one."""
        taken, twins = {replace(unit, at=None) for unit in circuit}, {Kind.MLP_OUT: Kind.NEURONS}
        twins |= {Kind.NEURONS: Kind.MLP_OUT}
        barred = {HookPoint(unit.layer, twins[unit.kind]) for unit in circuit if unit.kind in twins}
        pool = self.units if among is None else among
        return [unit for unit in pool if unit not in taken and unit.point not in barred]

    def controls(self, units: Units, circuit: Units, count: int) -> Controls:
        """Random sets like `units`, from outside the circuit."""
        pool = self.outside(circuit, self.live)
        pools = {kind: [unit for unit in pool if unit.kind is kind] for kind in self.kinds}
        return Controls(units, pools, count, self.seed)

    def is_exact(self, kind: Kind) -> bool:
        """MLPs are few, and too large for a first-order estimate."""
        return self.exact or kind is Kind.MLP_OUT

    @cached_property
    def has_gradients(self) -> bool:
        """Only an exact audit may have a metric without any."""
        try:
            if self.exact:
                self.effects(INTACT, (), direct=True)
        except LesionError:
            return False
        return True

    def effects(self, base: Edits, wanted: Collection[Target], *, direct: bool = False) -> Floats:
        """[units, searched prompts] the harm of ablating each on top of `base`, in the metric's units.

        Gradients estimate it, except where `is_exact`: there, only the `wanted` are measured, and the rest
        are zero. A `direct` effect leaves out all later layers, and is always an estimate.
        """
        model, sample, found = self.runner.model, self.searched, []
        for kind in self.kinds:
            if self.is_exact(kind) and not direct:
                units = model.units(kind)
                harms, places = np.zeros((len(units), len(sample.examples))), [u in wanted for u in units]
                if any(places):
                    harms[places] = sample.harms(
                        [(base, base | self.without([u])) for u in compress(units, places)]
                    )
                found.append(harms)
                continue
            if (key := (kind, base, direct)) not in self._slopes:
                self.release()
                ablations = mask.every(model, kind, self.replacement)
                slopes = gradients.estimate_slopes(
                    self.runner, sample.examples, ablations, base=base, direct=direct
                )
                check_finite(slopes)
                self._slopes[key] = -slopes
            found.append(self._slopes[key])
        return np.concatenate(found)


def is_split(dataset: Dataset) -> bool:
    """Whether both sides have enough prompts for an interval."""
    return min(len(dataset.search), len(dataset.held_out)) >= 4

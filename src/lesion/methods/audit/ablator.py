"""The passes that all checks share, and the scale on which their effects are read."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import compress

import numpy as np

from lesion.engine.forward.edits import INTACT, Edits, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import activity
from lesion.errors import LesionError
from lesion.methods.audit.options import AuditOptions
from lesion.methods.common.controls import Controls, beside_controls
from lesion.methods.common.dataset import Dataset
from lesion.methods.common.evaluator import Evaluator
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.stats.estimate import Estimate
from lesion.units import HOLDERS, WHOLE, HookPoint, Kind, Place, Target, apart_from

Units = Sequence[Target]


class ScaledPrompts:
    """Prompts on which effects are read as shares of the behaviour: intact is 1, and `floor` is 0."""

    def __init__(self, evaluators: Sequence[Evaluator], floor: Edits, rows: Collection[int] | None = None):
        """There is one evaluator for each side of the split. `rows` picks among their prompts."""
        self._evaluators, self._floor = evaluators, floor
        examples = [example for evaluator in evaluators for example in evaluator.examples]
        self._chosen = [rows is None or example.row in rows for example in examples]
        self.examples = list(compress(examples, self._chosen))
        self.bootstrap = Bootstrap([example.original for example in self.examples], evaluators[0].seed)

    def only(self, rows: Collection[int]) -> "ScaledPrompts":
        return ScaledPrompts(self._evaluators, self._floor, rows)

    def values(self, edit_sets: Sequence[Edits], progress: Progress = SILENT) -> Floats:
        """[3, edit sets, prompts] the metric, whether the answer wins, and whether it is the top choice."""
        halves = [" (1 of 2)", " (2 of 2)"] if len(self._evaluators) > 1 else [""]
        sides = zip(self._evaluators, halves, strict=True)
        found = (side.measure(edit_sets, progress.at(progress.label + half)) for side, half in sides)
        joined = np.concatenate([(x.metric, x.correct, x.top_choice) for x in found], axis=-1)
        return joined[..., self._chosen]

    def above_floor(self, metric: Floats) -> Floats:
        """[..., prompts] in the metric's units, signed so that more is more of the behaviour."""
        above: Floats = self.examples[0].metric.better * (metric - self.values([self._floor])[0, 0])
        return above

    def left(self, edit_sets: Sequence[Edits], progress: Progress = SILENT) -> Floats:
        """[edit sets, prompts] how far above the floor each leaves the metric."""
        return self.above_floor(self.values(edit_sets, progress)[0])

    def share_left(self, edits: Edits) -> float:
        return float(self.left([edits]).mean()) / self.whole.value

    def harms(self, pairs: Sequence[tuple[Edits, Edits]], progress: Progress = SILENT) -> Floats:
        """[pairs, prompts] what is lost on going from a pair's first edits to its second."""
        left = self.left([edits for pair in pairs for edits in pair], progress)
        return left[::2] - left[1::2]

    @cached_property
    def whole(self) -> Estimate:
        """The intact model's height above the floor."""
        return beside_controls(self.left([INTACT]), self.bootstrap, None)[0]

    @property
    def has_scale(self) -> bool:
        return self.whole.low > 1e-4

    def shares(self, values: Floats) -> list[Estimate]:
        """[effects, prompts] in the metric's units → each as a share of the behaviour."""
        means = beside_controls(values, self.bootstrap, None, len(values))
        return [mean.over(self.whole, self.bootstrap) for mean in means]

    def compared(self, values: Floats, controls: Controls) -> tuple[Estimate, Estimate]:
        """[1 + random sets, prompts] → the first's share, and the random sets' pooled."""
        first, *random = beside_controls(values, self.bootstrap, controls if controls.sets[0] else None)
        control = random[0].over(self.whole, self.bootstrap) if random else Estimate()
        return first.over(self.whole, self.bootstrap), control


class Ablator:
    """One kind of ablation, for circuits of these kinds of unit.

    Whatever is picked from the data is picked on `searched` and measured on `fresh`. The checks of the
    circuit itself use `tested`: every prompt for a given circuit, and the fresh ones for a proposed one.
    """

    def __init__(self, runner: Runner, dataset: Dataset, options: AuditOptions) -> None:
        model, claim = runner.model, options.circuit
        self.runner, self.options, self.kinds, self.progress = (
            runner,
            options,
            options.kinds,
            options.progress,
        )
        self.claimed = {model.placed(unit): role for unit, role in claim.roles.items()} if claim else {}
        """Each member's role. It is empty if a circuit is to be proposed."""
        output = HookPoint(model.n_layers - 1, Kind.RESID_POST)
        points = [output, *(point for kind in self.kinds for point in model.points(kind))]
        reach = [*self.claimed, *(Target(*point) for point in points)]
        for unit in reach:
            model.check_target(unit)
            dataset.check_target(unit)
        self.replacement = dataset.replacement(runner, points)
        self.floor = self.without([Target(*output)])
        """Nothing of the prompt reaches the logits."""
        splits = [dataset.search, dataset.held_out] if is_split(dataset) else [dataset.examples]
        self._sides = [Evaluator(runner, side, self.replacement, options.seed, reach) for side in splits]
        self.searched = ScaledPrompts(self._sides[:1], self.floor)
        self.fresh = ScaledPrompts(self._sides[-1:], self.floor)
        self.tested = ScaledPrompts(self._sides, self.floor) if claim else self.fresh
        self._slopes: dict[tuple[Kind, Edits, bool], Floats] = {}

    def release(self) -> None:
        for side in self._sides:
            side.release()

    def without(self, units: Units) -> Edits:
        return ablate(units, self.replacement)

    def alone(self, units: Units) -> Edits:
        """Ablate every other unit of the kinds, and these at every other position."""
        model, spared = self.runner.model, defaultdict[HookPoint, set[tuple[int | None, Place]]](set)
        # Where a circuit has both, an MLP is ablated through its neurons, so that some can be spared.
        through = {outer: inner for inner, outer in HOLDERS.items() if {inner, outer} <= set(self.kinds)}
        for unit in units:
            spared[HookPoint(unit.layer, through.get(unit.kind, unit.kind))].add((unit.index, unit.at))
        points = (point for kind in self.kinds if kind not in through for point in model.points(kind))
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

    def outside(self, circuit: Units) -> set[Target]:
        return set(apart_from(circuit, self.units))

    def controls(self, units: Units, circuit: Units, count: int) -> Controls:
        """Random sets like `units`, from outside the circuit."""
        pool = apart_from(circuit, self.live)
        pools = {kind: [unit for unit in pool if unit.kind is kind] for kind in self.kinds}
        return Controls(units, pools, count, self.options.seed)

    @cached_property
    def has_gradients(self) -> bool:
        """Only an exact audit may have a metric without any."""
        try:
            if self.options.exact:
                self.effects(INTACT, (), direct=True)
        except LesionError:
            return False
        return True

    def effects(self, base: Edits, wanted: Collection[Target], *, direct: bool = False) -> Floats:
        """[units, searched prompts] the harm of ablating each on top of `base`, in the metric's units.

        Gradients estimate it, except in an exact audit and for whole MLPs: there, only the `wanted` are
        measured, and the rest are zero. A `direct` effect leaves out later layers, and is always an estimate.
        """
        found = []
        for kind in self.kinds:
            if direct or not (self.options.exact or kind in WHOLE):
                if (key := (kind, base, direct)) not in self._slopes:
                    self.release()
                    self._slopes[key] = self._sides[0].slopes(kind, base, direct=direct)
                found.append(-self._slopes[key])
                continue
            units = self.runner.model.units(kind)
            harms, chosen = np.zeros((len(units), len(self.searched.examples))), [u in wanted for u in units]
            if any(chosen):
                pairs = [(base, base | self.without([unit])) for unit in compress(units, chosen)]
                harms[chosen] = self.searched.harms(pairs)
            found.append(harms)
        return np.concatenate(found)


def is_split(dataset: Dataset) -> bool:
    """Whether both sides have enough prompts for an interval."""
    return min(len(dataset.search), len(dataset.held_out)) >= 4

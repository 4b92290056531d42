"""The passes that all checks share."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress

import numpy as np

from lesion.data.tokens.examples import Example
from lesion.engine.forward import mask
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import INTACT, Edits, Intervention, Replacement, ablate
from lesion.engine.forward.passes import Needs
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import activity, gradients
from lesion.engine.measure.sweep import sharing_order
from lesion.errors import LesionError
from lesion.methods.audit.options import AuditOptions
from lesion.methods.audit.scale import FEW, ScaledPrompts, in_blocks
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.controls import Controls
from lesion.methods.common.dataset import Dataset, check_finite
from lesion.methods.common.evaluator import Evaluator
from lesion.progress import SILENT
from lesion.stats.bootstrap import Floats
from lesion.stats.seeds import stream
from lesion.units import HOLDERS, WHOLE, HookPoint, Kind, Place, Target, apart_from

Units = Sequence[Target]
# The most prompts that a search uses, and the most random sets that a check may ask for.
_SEARCHED, RANDOM_SETS = 48, 24


class Ablator:
    """One kind of ablation, for circuits of these kinds of unit.

    Whatever is picked from the data is picked on `searched` and measured on `fresh`. The checks of the
    circuit itself use `tested`: every prompt for a given circuit, and the fresh ones for a proposed one.
    """

    noun = "unit"

    def __init__(
        self, runner: Runner, dataset: Dataset, options: AuditOptions, groups: Sequence[str]
    ) -> None:
        """`groups` has one for each row of the input, or is empty."""
        model, claim = runner.model, options.claim
        self.runner, self.options = runner, options
        self.kinds, self.progress = options.kinds, options.progress
        self.claimed = {model.placed(unit): role for unit, role in claim.roles.items()} if claim else {}
        """Each member's role. It is empty if a circuit is to be proposed."""
        layers = [Target(*point) for kind in self.kinds for point in model.points(kind)]
        self._reach = [*self.claimed, self.everything, *layers]
        for unit in self._reach:
            self._check(unit)
        for unit in {unit.at: unit for unit in self.claimed}.values():
            dataset.check_target(unit)
        self.replacement = dataset.replacement(runner, self.sources(self._reach))
        self.floor = self.without([self.everything])
        splits = [dataset.search, dataset.held_out] if is_split(dataset) else [dataset.examples]
        blocks = [list(self._evaluators(_mixed(side, groups, options.seed))) for side in splits]
        self._blocks = [block for side in blocks for block in side]
        # A search only picks, so its intervals need not be trusted.
        self._search_side = ScaledPrompts(blocks[0], self.floor, fewest=2)
        self.fresh = ScaledPrompts(blocks[-1], self.floor)
        self.tested = ScaledPrompts(self._blocks, self.floor) if claim else self.fresh
        self._slopes: dict[tuple[Kind, Edits, bool, tuple[int, ...]], Floats] = {}

    @property
    def searched(self) -> ScaledPrompts:
        return self._search_side.first(_SEARCHED)

    def under(self, dataset: Dataset, groups: Sequence[str]) -> "Ablator":
        """The same with another dataset's ablation."""
        return Ablator(self.runner, dataset, self.options, groups)

    @property
    def everything(self) -> Target:
        """Without it, nothing of the prompt reaches the logits."""
        return Target(self.runner.model.n_layers - 1, Kind.RESID_POST)

    def sources(self, units: Units) -> set[HookPoint]:
        """The points whose values are replaced when these are ablated."""
        return {unit.point for unit in units}

    def _check(self, unit: Target) -> None:
        self.runner.model.check_target(unit)

    def _evaluators(self, examples: Sequence[Example]) -> Iterator[Evaluator]:
        """One for each block. They keep their intact passes for as long as those fit one batch together."""
        seen = list[Example]()
        for block in in_blocks(examples):
            seen += block
            yield self.evaluator(block, keep=self._fits(seen))

    def _fits(self, examples: Sequence[Example]) -> bool:
        points = Needs([self.without(self._reach)]).points(self.runner.model.n_layers)
        return len(Batches(self.runner, examples, kept=points).cut()) == 1

    def evaluator(self, examples: Sequence[Example], *, keep: bool = False) -> Evaluator:
        return Evaluator(self.runner, examples, self.replacement, self.options.seed, self._reach * keep)

    def losses(self, collateral: Collateral, replacement: Replacement, edit_sets: Sequence[Edits]) -> Floats:
        """[edit sets, windows] on ordinary text. The edits all have this replacement."""
        return collateral.losses(edit_sets)

    def release(self) -> None:
        for block in self._blocks:
            block.release()

    def make_room(self) -> None:
        """Before work that needs a whole batch's memory. On a CPU a batch is small, and a pass is dear."""
        if self.runner.model.device.type != "cpu":
            self.release()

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

    def outside(self, circuit: Units) -> dict[Target, Target]:
        """By whole unit, what of it is outside: all, or for a member at a span its other positions."""
        places = defaultdict[Target, set[Place]](set)
        for unit in circuit:
            places[replace(unit, at=None)].add(unit.at)
        rests = {
            unit: replace(unit, spared=frozenset((None, place) for place in own))
            for unit, own in places.items()
            if None not in own
        }
        return {unit: unit for unit in apart_from(circuit, self.units)} | rests

    def controls(self, units: Units, circuit: Units) -> Controls:
        """Random sets like `units`, from outside the circuit."""
        return self.matched(units, apart_from(circuit, self.live))

    def matched(self, units: Units, pool: Units) -> Controls:
        pools = {kind: [unit for unit in pool if unit.kind is kind] for kind in self.kinds}
        return Controls(units, pools, RANDOM_SETS, self.options.seed)

    @cached_property
    def has_gradients(self) -> bool:
        """Only an exact audit may have a metric without any."""
        try:
            if self.options.exact:
                self.effects([INTACT], (), direct=True)
        except LesionError:
            return False
        return True

    def effects(
        self,
        bases: Sequence[Edits],
        wanted: Collection[Target],
        *,
        direct: bool = False,
        prompts: ScaledPrompts | None = None,
    ) -> Floats:
        """[bases, units, prompts] the harm of ablating each on top of each base, in the metric's units.

        The prompts are by default the first few searched. Gradients estimate it, except in an exact audit
        and for whole MLPs: there, only the `wanted` are measured, and the rest are zero. A `direct` effect
        leaves out later layers, and is always an estimate.
        """
        prompts, found = prompts or self.searched.first(FEW), []
        for kind in self.kinds:
            if direct or not (self.options.exact or kind in WHOLE):
                found.append(-self._gradients(kind, bases, prompts.examples, direct))
                continue
            units = self.runner.model.units(kind)
            harms, chosen = (
                np.zeros((len(bases), len(units), len(prompts.examples))),
                [u in wanted for u in units],
            )
            for own, base in zip(harms, bases if any(chosen) else (), strict=False):
                own[chosen] = prompts.harms(
                    [(base, base | self.without([u])) for u in compress(units, chosen)]
                )
            found.append(harms)
        return np.concatenate(found, axis=1)

    def carried(self, wanted: Collection[Target]) -> Floats:
        """[units, prompts] the best estimate of each one's harm in the intact model."""
        harms: Floats = self.effects([INTACT], wanted)[0]
        return harms

    def _gradients(
        self, kind: Kind, bases: Sequence[Edits], examples: Sequence[Example], direct: bool
    ) -> Floats:
        keys = {base: (kind, base, direct, tuple(example.row for example in examples)) for base in bases}
        if new := [base for base, key in keys.items() if key not in self._slopes]:
            self.make_room()
            new = [new[index] for index in sharing_order([Intervention(base) for base in new])]
            every = mask.every(self.runner.model, kind, self.replacement)
            progress = self.progress.at("Screening every unit") if len(new) > 2 else SILENT
            slopes = gradients.slopes_under_each(
                self.runner, examples, every, new, direct=direct, progress=progress
            )
            check_finite(slopes)
            self._slopes |= dict(zip((keys[base] for base in new), slopes, strict=True))
        return np.stack([self._slopes[keys[base]] for base in bases])


def _mixed(examples: Sequence[Example], groups: Sequence[str], seed: int) -> list[Example]:
    """In a random order whose every start holds the groups in about their proportions."""
    by_group, places = defaultdict[str, list[int]](list), dict[int, float]()
    for example in examples:
        by_group[groups[example.row] if groups else ""].append(example.row)
    for rows in by_group.values():
        rng = stream(seed, "order of prompts", rows[0])
        places |= zip(rows, (rng.permutation(len(rows)) + rng.random()) / len(rows), strict=True)
    return sorted(examples, key=lambda example: places[example.row])


def is_split(dataset: Dataset) -> bool:
    """Whether both sides have enough prompts to be worth keeping apart."""
    return min(len(dataset.search), len(dataset.held_out)) >= 4

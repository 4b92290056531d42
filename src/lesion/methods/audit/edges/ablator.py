"""The passes that all checks share, for a circuit whose members are edges."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from lesion.data.circuits.edge_names import Edge, OtherEdges
from lesion.data.tokens.examples import Example
from lesion.engine.edges import cutting
from lesion.engine.edges.wiring import Wiring
from lesion.engine.forward.edits import Edits, Intervention, Replacement
from lesion.engine.forward.readout import Swept
from lesion.methods.audit.ablator import Ablator, Units
from lesion.methods.audit.edges.controls import EdgeControls
from lesion.methods.audit.options import AuditOptions
from lesion.methods.audit.scale import FEW, ScaledPrompts
from lesion.methods.common.collateral import Collateral
from lesion.methods.common.controls import Controls
from lesion.methods.common.dataset import Dataset, check_finite
from lesion.methods.common.evaluator import Evaluator
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Floats
from lesion.units import HookPoint, Kind, Target


class EdgeEvaluator(Evaluator):
    def __init__(
        self, wiring: Wiring, examples: Sequence[Example], replacement: Replacement, seed: int, keep: bool
    ) -> None:
        super().__init__(wiring.runner, examples, replacement, seed)
        self._cuts = cutting.Cuts(wiring, examples, replacement, keep=keep)

    def release(self) -> None:
        self._cuts.release()

    def run(self, interventions: Sequence[Intervention], progress: Progress = SILENT) -> Swept:
        found = self._cuts.measure(interventions, progress)
        check_finite(found.metric)
        return found


class EdgeAblator(Ablator):
    """To ablate an edge is to give its reader the replacement for its writer's output."""

    noun = "edge"

    def __init__(
        self, wiring: Wiring, dataset: Dataset, options: AuditOptions, groups: Sequence[str]
    ) -> None:
        self._wiring, self.graph = wiring, wiring.graph
        self._harms: dict[tuple[Edits, tuple[int, ...]], Floats] = {}
        super().__init__(wiring.runner, dataset, options, groups)

    def under(self, dataset: Dataset, groups: Sequence[str]) -> Ablator:
        return EdgeAblator(self._wiring, dataset, self.options, groups)

    @property
    def everything(self) -> Target:
        return OtherEdges()

    def sources(self, units: Units) -> set[HookPoint]:
        model = self.runner.model
        return {HookPoint(0, Kind.RESID_PRE), *model.points(Kind.HEADS), *model.points(Kind.MLP_OUT)}

    def _check(self, unit: Target) -> None:
        """The claim has been held against the graph."""

    def _fits(self, examples: Sequence[Example]) -> bool:
        return len(cutting.Cuts(self._wiring, examples, self.replacement).batches().cut()) == 1

    def evaluator(self, examples: Sequence[Example], *, keep: bool = False) -> Evaluator:
        return EdgeEvaluator(self._wiring, examples, self.replacement, self.options.seed, keep)

    def losses(self, collateral: Collateral, replacement: Replacement, edit_sets: Sequence[Edits]) -> Floats:
        found = cutting.losses(self._wiring, collateral.windows, replacement, edit_sets, collateral.progress)
        check_finite(found)
        return found

    def alone(self, units: Units) -> Edits:
        return self.without([OtherEdges(kept=frozenset(_edges(units)))])

    @cached_property
    def units(self) -> list[Target]:
        return [self.graph.edge(*cell) for cell in np.argwhere(self.graph.real).tolist()]

    def controls(self, units: Units, circuit: Units) -> Controls:
        return EdgeControls(self.graph, _edges(units), _edges(circuit), self.options.seed)

    def effects(
        self,
        bases: Sequence[Edits],
        wanted: Collection[Target],
        *,
        direct: bool = False,
        prompts: ScaledPrompts | None = None,
    ) -> Floats:
        """Always by gradients. Only an edge to the logits has a `direct` effect."""
        examples = (prompts or self.searched.first(FEW)).examples
        keys = {base: (base, tuple(example.row for example in examples)) for base in bases}
        if new := [base for base, key in keys.items() if key not in self._harms]:
            self.make_room()
            progress = self.progress.at("Screening every edge") if len(new) > 2 else SILENT
            harms = cutting.Cuts(self._wiring, examples, self.replacement).harms(new, progress)
            check_finite(harms)
            self._harms |= dict(zip((keys[base] for base in new), harms, strict=True))
        found = np.stack([self._harms[keys[base]] for base in bases])
        to_logits = np.nonzero(self.graph.real)[1] == len(self.graph.readers) - 1
        return found * to_logits[:, None] if direct else found

    def carried(self, wanted: Collection[Target]) -> Floats:
        """The larger of EAP and EAP-IG. An edge that feeds saturated attention has no gradient to show it."""
        plain = super().carried(wanted)
        larger = np.abs(self._integrated).mean(1) > np.abs(plain).mean(1)
        return np.where(larger[:, None], self._integrated, plain)

    @cached_property
    def _integrated(self) -> Floats:
        self.make_room()
        return cutting.Cuts(self._wiring, self.searched.first(FEW).examples, self.replacement).integrated()


def _edges(units: Units) -> list[Edge]:
    return [unit for unit in units if isinstance(unit, Edge)]

"""The metric on one set of prompts under any ablation, exactly or to first order."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property

import numpy as np

from lesion.data.tokens.examples import Example
from lesion.engine.forward import mask
from lesion.engine.forward.edits import INTACT, Edits, Intervention, Replacement, ablate
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import gradients, sweep
from lesion.methods.common.dataset import check_finite
from lesion.progress import SILENT, Progress
from lesion.stats.bootstrap import Bootstrap, Floats
from lesion.units import Kind, Target


class Evaluator:
    """It remembers what it has measured, so that callers can ask for a value whenever they need it.

    `reach` lists all that will be ablated, as units or as whole layers. If it is given, the intact pass is
    kept from one call to the next, until `release`.
    """

    def __init__(
        self,
        runner: Runner,
        examples: Sequence[Example],
        replacement: Replacement,
        seed: int,
        reach: Sequence[Target] = (),
    ) -> None:
        self.runner, self.examples, self.replacement, self.seed = runner, examples, replacement, seed
        self._reach = self.without(reach)
        self._rounds: sweep.Rounds | None = None
        self._values: dict[Edits, Floats] = {}

    @cached_property
    def bootstrap(self) -> Bootstrap:
        return Bootstrap([example.original for example in self.examples], self.seed)

    def without(self, units: Sequence[Target]) -> Edits:
        return ablate(units, self.replacement)

    def ablations(self, kind: Kind) -> mask.Ablations:
        return mask.every(self.runner.model, kind, self.replacement)

    def release(self) -> None:
        """Free the intact pass, before other work that needs a whole batch's memory."""
        self._rounds = None

    def run(self, interventions: Sequence[Intervention], progress: Progress = SILENT) -> sweep.Swept:
        """[interventions, prompts]. These are not remembered, since there may be millions."""
        if self._reach:
            self._rounds = self._rounds or sweep.Rounds(self.runner, self.examples, [self._reach])
            found = self._rounds.measure(interventions, progress)
        else:
            found = sweep.measure(self.runner, self.examples, interventions, progress)
        check_finite(found.metric)
        return found

    def measure(self, edit_sets: Sequence[Edits], progress: Progress = SILENT) -> sweep.Swept:
        """[edit sets, prompts]. No set of edits is run twice."""
        if new := [edits for edits in dict.fromkeys(edit_sets) if edits not in self._values]:
            found = self.run([Intervention(edits) for edits in new], progress)
            self._values |= dict(zip(new, np.stack(astuple(found), axis=1), strict=True))
        return sweep.Swept(*np.stack([self._values[edits] for edits in edit_sets], axis=1))

    def slopes(
        self, kind: Kind, base: Edits = INTACT, *, direct: bool = False, progress: Progress = SILENT
    ) -> Floats:
        """[units of the kind, prompts] the attribution-patching estimate of ablating each on top of `base`.

        It is negative for a unit that helps the answer. With `direct`, later layers are left out.
        """
        self.release()
        slopes = gradients.estimate_slopes(
            self.runner, self.examples, self.ablations(kind), base=base, direct=direct, progress=progress
        )
        check_finite(slopes)
        return slopes

"""Passes whose logits can be differentiated with respect to ablating each head, neuron, MLP or feature.

Each unit of each example gets a gate g, and outputs `a + g · (replacement − a)`. At g = 0 the pass is
unchanged, and the gradient with respect to g estimates the effect of going to g = 1, the ablation.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Edits, Replacement, Resample, points_with
from lesion.engine.forward.replacements import Replacer
from lesion.engine.forward.runner import START, ActivationCache, Runner
from lesion.engine.model.model import Model
from lesion.engine.packing.prefix_tree import Batch, pack, unshared
from lesion.units import WHOLE, HookPoint, Kind

Ablations = Mapping[HookPoint, Replacement]
"""What replaces the units of each layer, in order. The points are all of one kind."""


def every(model: Model, kind: Kind, replacement: Replacement) -> Ablations:
    return dict.fromkeys(model.points(kind), replacement)


def count_units(model: Model, point: HookPoint) -> int:
    return 1 if point.kind in WHOLE else model.anatomy.shape(point)[0]


def graph_batch(batches: Batches, indices: list[int]) -> Batch:
    """A shared token would mix the gradients of the examples that share it."""
    return pack(batches.of(indices), batches.runner.model.device, unshared)


class Gated:
    """Passes over one batch, under no edits or under `edits`."""

    def __init__(self, runner: Runner, batch: Batch, ablations: Ablations, edits: Edits) -> None:
        model = runner.model
        self._runner, self._batch, self._ablations, self._cache = runner, batch, ablations, ActivationCache()
        donated = points_with(edits, Resample) | {p for p, own in ablations.items() if own == Resample()}
        self._replacer = Replacer(runner, batch, donated)
        self.gates = [
            torch.zeros(len(batch.examples), count_units(model, p), device=model.device, requires_grad=True)
            for p in ablations
        ]
        """[B, units] for each layer."""
        self.outputs: dict[int, Tensor] = {}
        """[N, width] each block's output in the last pass that was kept."""

    def forward(self, edits: Edits, *, start: HookPoint = START, direct: bool = False) -> Tensor:
        """A pass from `start` on reuses the last one's earlier layers, and their graph."""
        return self._forward(edits, self.gates, start=start, direct=direct, keep=True)

    def partway(self, edits: Edits, point: HookPoint, share: float) -> tuple[Tensor, Tensor]:
        """The last pass again with one layer's gates at `share`: its logits, and those gates."""
        gates = [gate.detach() for gate in self.gates]
        place = list(self._ablations).index(point)
        gates[place] = torch.full_like(gates[place], share, requires_grad=True)
        return self._forward(edits, gates, start=point, direct=False, keep=False), gates[place]

    def _forward(
        self, edits: Edits, gates: list[Tensor], *, start: HookPoint, direct: bool, keep: bool
    ) -> Tensor:
        hooks = self._replacer.hooks(edits)
        for point, gate in zip(self._ablations, gates, strict=True):
            # Gates come first, so that an edit which mixes units passes their effect on.
            hooks.edits[point].insert(0, partial(self._gate, point, gate))
        for point in self._runner.model.points(Kind.RESID_POST) if keep else ():
            hooks.edits[point].append(partial(self._note, point.layer))
        with torch.enable_grad():
            return self._runner.forward(
                self._batch, hooks, cache=self._cache, start=start, direct=direct, keep=keep
            )

    def _gate(self, point: HookPoint, gate: Tensor, values: Tensor, nodes: Tensor | None) -> Tensor:
        step = self._replacer.values(self._ablations[point], point, values.detach(), nodes) - values.detach()
        shares = gate[self._batch.owners if nodes is None else self._batch.owners[nodes]]
        return values + ((shares[..., None] if values.ndim == 3 else shares) * step).to(values.dtype)

    def _note(self, layer: int, values: Tensor, nodes: Tensor | None) -> Tensor:
        self.outputs[layer] = values
        return values


def by_unit(slopes: Sequence[Tensor]) -> NDArray[np.float64]:
    """[B, units] for each layer → [all units, B]."""
    return torch.cat(list(slopes), dim=1).T.cpu().double().numpy()

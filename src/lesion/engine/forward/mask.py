"""The differentiable mask, for attribution patching and for interventions that are trained.

Each unit of each example gets a gate g at each place, and outputs `a + g · (replacement − a)` there. At g = 0
the pass is unchanged, and the gradient with respect to g estimates the effect of g = 1, the ablation.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import INTACT, Edits, Replacement, Resample, points_with
from lesion.engine.forward.replacements import Replacer
from lesion.engine.forward.runner import START, ActivationCache, Runner
from lesion.engine.model.model import Model
from lesion.engine.packing.prefix_tree import Batch, pack, unshared
from lesion.units import HookPoint, Kind, Place

Ablations = Mapping[HookPoint, Replacement]
"""What replaces the units at each hook point, in the order of the layers."""


def every(model: Model, kind: Kind, replacement: Replacement) -> Ablations:
    return dict.fromkeys(model.points(kind), replacement)


class Mask:
    """Differentiable passes over one batch, with a gate on every unit that `ablations` covers.

    `edits` holds all that any pass will apply besides. `tracked` names the hook points whose activations
    are wanted too, to take slopes with respect to them.
    """

    def __init__(
        self,
        runner: Runner,
        examples: Sequence[Example],
        ablations: Ablations,
        edits: Edits = INTACT,
        *,
        places: Sequence[Place] = (None,),
        tracked: Collection[HookPoint] = (),
    ) -> None:
        self._runner, self._ablations, self._tracked = runner, ablations, tracked
        self._cache = ActivationCache()
        # A shared token would mix the gradients of the examples that share it.
        self.batch = pack(examples, runner.model.device, unshared)
        self.places = PlaceTable(self.batch, places)
        resampled = {point for point, replacement in ablations.items() if replacement == Resample()}
        self.replacer = Replacer(runner, self.batch, resampled | points_with(edits, Resample))
        zero = torch.zeros((), device=runner.model.device)
        self.gates = [
            zero.expand(len(examples), len(places), runner.model.n_units(point)).requires_grad_()
            for point in ablations
        ]
        """[B, places, units] zeros for each hook point. Take slopes with respect to these."""
        self.activations: dict[HookPoint, Any] = {}
        """The tracked [N, ...] values of the last pass with no gates set. A route gives its `Attention`."""

    def forward(
        self, edits: Edits = INTACT, *, start: HookPoint = START, direct: bool = False, keep: bool = True
    ) -> Tensor:
        """[R, vocabulary] logits with every gate at zero.

        A pass from `start` on reuses the earlier layers of the last one with `keep`, and their graph.
        """
        hooks = self.replacer.hooks(edits)
        for point, gate in zip(self._ablations, self.gates, strict=True):
            # Gates come first, so that an edit which mixes units passes their effect on.
            hooks.edits[point].insert(0, partial(self._gate_at_zero, point, gate))
        for point in self._tracked:
            if point.kind is Kind.ROUTE:
                hooks.watchers[point] = partial(self.activations.__setitem__, point)
            else:
                hooks.edits[point].append(partial(self._track, point))
        with torch.enable_grad():
            return self._runner.forward(
                self.batch, hooks, cache=self._cache, start=start, direct=direct, keep=keep
            )

    def forward_with(
        self, gates: Mapping[HookPoint, Tensor], edits: Edits = INTACT, *, start: HookPoint = START
    ) -> Tensor:
        """[R, vocabulary] logits with these gates set to any values, which may be trained.

        Each broadcasts to [B, places, units], and where places overlap their gates add. Other hook points
        are left alone. What comes before `start` is taken from the last `forward`.
        """
        hooks = self.replacer.hooks(edits)
        for point, gate in gates.items():
            hooks.edits[point].insert(0, partial(self._gate, point, gate))
        with torch.enable_grad():
            return self._runner.forward(self.batch, hooks, cache=self._cache, start=start, keep=False)

    def _gate(self, point: HookPoint, gate: Tensor, values: Tensor, nodes: Tensor | None) -> Tensor:
        step = self._step(point, values, nodes)
        shares = self.places.at(nodes).spread(gate, step.shape[1])
        return values + (shares[..., None] * step).reshape(values.shape).to(values.dtype)

    def _gate_at_zero(self, point: HookPoint, gate: Tensor, values: Tensor, nodes: Tensor | None) -> Tensor:
        step = self._step(point, values.detach(), nodes)
        gated: Tensor = _GateAtZero.apply(values, gate, step, self.places.at(nodes))  # type: ignore[no-untyped-call]
        return gated

    def _step(self, point: HookPoint, values: Tensor, nodes: Tensor | None) -> Tensor:
        """[A, units, width of one] the replacement minus the values."""
        step = self.replacer.values(self._ablations[point], point, values, nodes) - values
        return step.reshape(len(values), self._runner.model.n_units(point), -1)

    def _track(self, point: HookPoint, values: Tensor, nodes: Tensor | None) -> Tensor:
        self.activations[point] = values = (
            values if values.requires_grad else values.detach().requires_grad_()
        )
        return values


class PlaceTable:
    """Which places each of A nodes lies in, laid out as B examples of at most T nodes."""

    def __init__(self, batch: Batch, places: Sequence[Place], nodes: Tensor | None = None) -> None:
        self._batch, self._places = batch, places
        chosen = slice(None) if nodes is None else nodes
        self._owners = batch.owners[chosen]
        rows = torch.arange(len(self._owners), device=self._owners.device)
        # Each example's nodes are next to each other.
        self._slots = rows - torch.searchsorted(self._owners, self._owners)
        self._rows = rows.new_zeros(len(batch.examples), int(self._slots.max()) + 1)
        self._rows[self._owners, self._slots] = rows
        self._inside = torch.zeros(*self._rows.shape, len(places), device=rows.device)
        self._inside[self._owners, self._slots] = torch.stack(list(map(batch.inside, places)), 1)[
            chosen
        ].float()

    def at(self, nodes: Tensor | None) -> "PlaceTable":
        """The table for some of the batch's nodes. None is all."""
        return self if nodes is None else PlaceTable(self._batch, self._places, nodes)

    def spread(self, by_place: Tensor, columns: int) -> Tensor:
        """[B, places, columns] → [A, columns], summed over the places that hold each node."""
        by_place = by_place.float().expand(len(self._rows), len(self._places), columns)
        return (self._inside @ by_place)[self._owners, self._slots]

    def total(self, by_node: Tensor) -> Tensor:
        """[A, columns] → [B, places, columns], summed over each place's nodes."""
        return self._inside.mT @ by_node.index_select(0, self._rows.flatten()).view(*self._rows.shape, -1)


class _GateAtZero(torch.autograd.Function):
    """The gradients of `Mask._gate` where every gate is zero. The forward pass then computes nothing."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, gate: Tensor, step: Tensor, places: PlaceTable) -> Tensor:
        ctx.save_for_backward(step)
        ctx.places = places
        return values.detach()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (step,) = ctx.saved_tensors
        effects = slope.reshape(step.shape).float() * step
        by_unit = effects[..., 0] if step.shape[2] == 1 else effects.sum(-1)
        return slope, ctx.places.total(by_unit.float()), None, None


def slopes(
    output: Tensor, inputs: Sequence[Tensor], direction: Tensor | None = None, *, last: bool = False
) -> Sequence[Tensor]:
    """The gradient of `direction · output`. The `last` call on a graph frees it.

    It is zero for what an edit cuts off, such as the neurons of an ablated MLP.
    """
    if not output.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return torch.autograd.grad(output, inputs, direction, retain_graph=not last, materialize_grads=True)

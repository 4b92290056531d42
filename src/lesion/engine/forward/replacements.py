"""Turn edits into hooks on a flat batch."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.devices import send
from lesion.engine.forward.edits import (
    CLEAN,
    Affine,
    Edits,
    From,
    Function,
    Linear,
    Mean,
    PerRow,
    Replacement,
    Resample,
    UnitEdit,
    Zero,
)
from lesion.engine.forward.runner import Hooks, Runner
from lesion.engine.forward.users_functions import call_on_device
from lesion.engine.packing.attention import Route, per_query_head
from lesion.engine.packing.prefix_tree import Batch, Tags, pack
from lesion.errors import LesionError
from lesion.units import HookPoint, Kind, Target


def tags_for(edits: Collection[UnitEdit]) -> Tags:
    """Tags under which prompts share a token only if every one of these edits treats them alike."""
    kinds = {type(edit.replacement) for edit in edits}
    targets = [edit.target for edit in edits]
    places = list({p for t in targets for p in (t.at, t.keys, *(at for _, at in t.spared)) if p})
    private = {edit.target.at for edit in edits if isinstance(edit.replacement, PerRow)}
    means = {id(r.slots): r.slots for edit in edits if isinstance(r := edit.replacement, Mean)}.values()

    def tags(example: Example) -> Sequence[Hashable]:
        size = len(example.context)
        by_position: list[list[Hashable]] = [[size if means else None] for _ in range(size)]
        for slots in means:
            for tag, slot in zip(by_position, slots.of(example), strict=False):
                tag.append(slot)
        if Resample in kinds:
            level = len(example.donor or ()) == size and example.alignment is None
            for position, tag in enumerate(by_position):
                tag.append(example.donor[position] if example.donor and level else ("row", example.row))
        for number, place in enumerate(places):
            for position in example.positions(place):
                if position < size:
                    by_position[position].append(number)
        for at in private:
            # Tokens after the prompt have no tags, so the prompt's last stands in for them.
            for position in example.positions(at)[:1]:
                by_position[min(position, size - 1)].append(("row", example.row))
        return [tuple(tag) for tag in by_position]

    return tags


class Replacer:
    """Supplies replacement values for one batch."""

    def __init__(self, runner: Runner, batch: Batch, donated: Collection[HookPoint] = ()) -> None:
        """The donors are run now, for the points `donated`, since a pass cannot start inside another."""
        self._batch, self._n_heads = batch, runner.model.n_heads
        self._kv_heads = runner.model.anatomy.kv_heads
        self._slots: dict[Mean, Tensor] = {}
        self.recorded: dict[Resample | From, dict[HookPoint, Tensor]] = {}
        """[N, ...] values of other runs. The caller adds those of each `From` before it is used."""
        self.reference: Tensor | None = None
        """When denoising, the donors' logits. They stand for the intact model's."""
        if donated or batch.examples[0].denoising:
            self._run_donors(runner, donated)

    def _run_donors(self, runner: Runner, points: Collection[HookPoint]) -> None:
        batch, hooks = self._batch, Hooks()
        donors = pack([as_donor(example) for example in batch.examples], runner.model.device)
        nodes = donors.grid[batch.sequences, batch.by_node(Example.donor_positions)]
        self.recorded[Resample()] = hooks.record(points, nodes)
        if batch.examples[0].denoising:
            self.reference = runner.forward(donors, hooks)
        else:
            runner.watch(donors, hooks)

    @cached_property
    def like_donor(self) -> Tensor:
        """[N] whether the prompt up to each node is also the donor's, so that resampling changes nothing."""

        def same(example: Example) -> list[int]:
            pairs = zip(example.context, example.donor or (), example.donor_positions(), strict=False)
            return [a == b and there == here for here, (a, b, there) in enumerate(pairs)]

        return ~self._batch.downstream(self._batch.by_node(same) == 0)

    def values(
        self,
        replacement: Replacement,
        point: HookPoint,
        like: Tensor,
        nodes: Tensor | None = None,
        parts: Tensor | None = None,
    ) -> Tensor:
        """What stands in for `like`, which holds some nodes and some parts (heads or neurons) of a point."""
        match replacement:
            case Zero():
                return like.new_zeros(()).expand_as(like)
            case Affine() | Linear():
                return replacement(like)
            case PerRow(factor, offsets):
                slots = self._batch.by_node(replacement.slots_of)
                slots = slots if nodes is None else slots[nodes]
                new = Affine(factor, offsets[slots.to(offsets.device)].reshape(like.shape))(like)
                return new.where((slots >= 0).view(-1, *[1] * (like.ndim - 1)), like)
            case Function():
                raise TypeError("a function has no values apart from its tokens")
            case Mean(tables):
                if replacement not in self._slots:
                    self._slots[replacement] = self._batch.by_node(replacement.slots.of)
                source, by_node = tables[point], self._slots[replacement]
                nodes = by_node if nodes is None else by_node[nodes]
            case _:
                source = self.recorded[replacement][point]
        source = source if parts is None else source[:, parts]
        return (source if nodes is None else source[nodes]).to(like)

    def hooks(self, edits: Edits) -> Hooks:
        hooks = Hooks()
        # Many heads or neurons with one replacement make one hook.
        groups: dict[UnitEdit, list[int]] = defaultdict(list)
        for edit in edits:
            target = edit.target
            if edit.replacement == CLEAN and target == Target(target.layer, Kind.HEADS):
                hooks.pinned.add(target.layer)
            if target.index is None or target.kind is Kind.ROUTE:
                groups[edit] = []
            else:
                groups[replace(edit, target=replace(target, index=0))].append(target.index)
        for edit in sorted(groups, key=lambda edit: (self._splits_group(edit.target), edit.order)):
            if edit.target.kind is Kind.ROUTE:
                hooks.routes[edit.target.layer].append(self._route(edit))
            else:
                parts = send(sorted(groups[edit]), self._batch.tokens.device) if groups[edit] else None
                hooks.edits[edit.target.point].append(partial(self._apply, edit, parts))
        return hooks

    def _splits_group(self, target: Target) -> bool:
        """Whether it edits the keys or values of one query head, and not those of the rest of its group."""
        single = target.kind in (Kind.K, Kind.V) and target.index is not None and not target.grouped
        return single and self._kv_heads(target.layer) < self._n_heads

    def _route(self, edit: UnitEdit) -> Route:
        target, instead = edit.target, None
        if not isinstance(edit.replacement, Zero):
            like = self._batch.tokens.new_zeros((), dtype=torch.float32)
            key, value = (self.values(edit.replacement, point, like) for point in edit.points)
            instead = key, value
        return Route(self._batch.inside(target.at), self._batch.inside(target.keys), target.index, instead)

    def _apply(self, edit: UnitEdit, parts: Tensor | None, values: Tensor, nodes: Tensor | None) -> Tensor:
        target, sources = edit.target, parts
        if parts is not None and self._splits_group(target):
            values, sources = (
                per_query_head(values, self._n_heads),
                parts * self._kv_heads(target.layer) // self._n_heads,
            )
        inside = self._batch.inside(target.at)
        inside = inside if nodes is None else inside[nodes]
        old = values if parts is None else values[:, parts]
        if isinstance(edit.replacement, Function):
            new = old.clone()
            for unit in [new] if parts is None else (new[:, part] for part in range(len(parts))):
                if inside.any():
                    unit[inside] = _checked_call(edit.replacement, unit[inside])
        else:
            new = self.values(edit.replacement, target.point, old, nodes, sources)
            new = new if edit.within is None else old + edit.within.part_of(new - old)
            if target.at is not None:
                new = new.where(inside.view(-1, *[1] * (old.ndim - 1)), old)
        if target.spared:
            new = old.where(self._spared(target, old, nodes), new)
        if parts is None:
            return new.contiguous()
        values = values.clone()
        values[:, parts] = new
        return values

    def _spared(self, target: Target, like: Tensor, nodes: Tensor | None) -> Tensor:
        """A mask that broadcasts to `like`."""
        mask = torch.zeros(like.shape[:2], dtype=torch.bool, device=like.device)
        for place in {place for _, place in target.spared}:
            inside, parts = self._batch.inside(place), [part for part, at in target.spared if at == place]
            columns: Any = slice(None) if None in parts else parts
            mask[:, columns] |= (inside if nodes is None else inside[nodes])[:, None]
        return mask.view(*mask.shape, *[1] * (like.ndim - 2))


def _checked_call(replacement: Function, values: Tensor) -> Tensor:
    new = call_on_device(replacement.function, values)
    if not isinstance(new, Tensor) or new.shape != values.shape:
        found = f"shape {list(new.shape)}" if isinstance(new, Tensor) else f"a {type(new).__name__}"
        raise LesionError(
            f"An edit's function was given a tensor of shape {list(values.shape)} and returned {found}. "
            "It must return a tensor of the same shape."
        )
    return new.to(values)


def as_donor(example: Example) -> Example:
    if example.donor is None:
        raise ValueError(f"row {example.row} has no donor to resample from")
    return replace(example, context=example.donor, donor=None, spans=(), alignment=None, denoising=False)

"""Successive passes over one batch of examples, each computing only what its edits can change."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.forward import stacking
from lesion.engine.forward.edits import CLEAN, INTACT, Edits, From, Resample, UnitEdit, points_with, walk
from lesion.engine.forward.readout import Readout
from lesion.engine.forward.replacements import Replacer, tags_for
from lesion.engine.forward.runner import ActivationCache, Hooks, Runner
from lesion.engine.packing.prefix_tree import pack
from lesion.units import HookPoint, Kind, Place, Target


def anchor(edits: Edits) -> Edits:
    """The edits that go into the activation cache. The rest run on top of it, and leave it as it is."""
    if any(isinstance(edit.replacement, From) for edit in edits):
        return INTACT
    return frozenset(edit for edit in edits if edit.target.at is None)


class Needs:
    """What a batch must keep so that any of these sets of edits can be run on it."""

    def __init__(self, edit_sets: Iterable[Edits]) -> None:
        distinct = set(edit_sets)
        edits = {edit for edit_set in distinct for edit in walk(edit_set)}
        self.tags = tags_for(edits)
        self.donated = points_with(edits, Resample)
        self.clean = points_with(edits, From)
        self.keys_values = any(anchor(edit_set) != edit_set for edit_set in distinct)

    def points(self, n_layers: int) -> list[HookPoint]:
        """The hook points that are kept for every token, with a repeat for each copy."""
        attention = [HookPoint(layer, kind) for layer in range(n_layers) for kind in (Kind.K, Kind.V)]
        return [*self.donated, *self.clean, *(attention if self.keys_values else ())]


class Passes:
    def __init__(self, runner: Runner, examples: Sequence[Example], needs: Needs) -> None:
        self._runner, self._needs = runner, needs
        self.batch = pack(examples, runner.model.device, needs.tags)
        self._replacer = Replacer(runner, self.batch, needs.donated)
        self._cache = ActivationCache(keys_values={} if needs.keys_values else None)
        self._edits = INTACT
        self._logits: Tensor | None = None
        self._baselines: dict[Edits, Tensor] = {}
        self._intact: ActivationCache | None = None

    @cached_property
    def clean(self) -> Tensor:
        """The intact model's logits."""
        hooks = Hooks()
        self._replacer.recorded[CLEAN] = hooks.record(self._needs.clean)
        return self._runner.forward(self.batch, hooks, cache=self._cache)

    @cached_property
    def readout(self) -> Readout:
        reference = self._replacer.reference
        return Readout(self.batch, self.clean if reference is None else reference)

    def baseline(self, edits: Edits) -> Tensor:
        """`logits`, kept for later calls."""
        if edits not in self._baselines:
            self._baselines[edits] = self.logits(edits)
        return self._baselines[edits]

    def keep_from(self, layer: int) -> int:
        """Run the intact model, and free what no pass from this layer on needs. Gives the bytes that stay."""
        cache, kept = self._cache, [self.clean]
        cache.residuals = {n: values for n, values in cache.residuals.items() if n == layer}
        cache.heads = {n: values for n, values in cache.heads.items() if n == layer}
        if cache.keys_values is not None:
            cache.keys_values = {p: values for p, values in cache.keys_values.items() if p.layer >= layer}
        kept += [*cache.residuals.values(), *cache.heads.values(), *(cache.keys_values or {}).values()]
        return sum(values.nbytes for values in kept)

    def rewind(self) -> None:
        """Go back to the intact model. From the first call on, that costs a copy of the cache and no pass."""
        if self._intact is None:
            self._move_to(INTACT)
            self._intact = self._cache
        self._cache, self._edits, self._logits = self._intact.fork(), INTACT, self.clean

    def logits(self, edits: Edits) -> Tensor:
        """[R, vocabulary] at the batch's reads."""
        if not edits:
            return self.clean
        base = self._move_to(anchor(edits))
        if edits == self._edits:
            return base
        return self._on_cache(base, [edits])[0]

    def stacked(self, edit_sets: Sequence[Edits]) -> Tensor:
        """[sets, R, vocabulary] from one pass. Several sets must all pass `stacking.can_stack`."""
        if len(edit_sets) == 1:
            return self.logits(edit_sets[0])[None]
        return self._on_cache(self._move_to(frozenset.intersection(*map(anchor, edit_sets))), edit_sets)

    def _on_cache(self, base: Tensor, edit_sets: Sequence[Edits]) -> Tensor:
        """[sets, R, vocabulary] under edits that include the cache's, whose logits are `base`."""
        batch, hooks = self.batch, [self.hooks(edits) for edits in edit_sets]
        is_read = torch.zeros_like(batch.tokens, dtype=torch.bool).index_fill_(0, batch.reads, True)
        start, nodes = self._reach(INTACT.union(*edit_sets) - self._edits, is_read)
        unchanged = base.expand(len(edit_sets), -1, -1)
        if start is None:
            return unchanged
        fresh = None if nodes is None else torch.isin(batch.reads, nodes).nonzero()[:, 0]
        reads = batch.reads if fresh is None else batch.reads[fresh]
        if len(hooks) > 1:
            logits = stacking.forward(self._runner, batch, hooks, self._cache, start, nodes, reads)
        else:
            logits = self._runner.forward(
                batch, hooks[0], cache=self._cache, start=start, nodes=nodes, reads=reads, keep=False
            )[None]
        return logits if fresh is None or len(fresh) == len(base) else unchanged.index_copy(1, fresh, logits)

    def hooks(self, edits: Edits) -> Hooks:
        """Hooks for a pass under these edits. It first makes the runs that they take values from."""
        sources = {edit.replacement for edit in edits if isinstance(edit.replacement, From)}
        recorded = {
            s: self._record(s.edits, [edit for edit in edits if edit.replacement == s]) for s in sources
        }
        for stale in set(self._replacer.recorded) - {Resample(), CLEAN}:
            del self._replacer.recorded[stale]
        self._replacer.recorded.update({source: recorded[source] for source in sources - {CLEAN}})
        return self._replacer.hooks(edits)

    def _record(self, edits: Edits, users: list[UnitEdit]) -> dict[HookPoint, Tensor]:
        """Values under `edits`. They are right wherever `users` will take them."""
        self._move_to(INTACT)
        points = points_with(users, From)
        values = {point: self._replacer.recorded[CLEAN][point] for point in points}
        places = {e.target.keys if e.target.kind is Kind.ROUTE else e.target.at for e in users}
        start, nodes = self._reach(edits, self._inside_any(places))
        if start is not None and (later := [point for point in points if point >= start]):
            hooks = self.hooks(edits)
            fresh = hooks.record(later)
            self._runner.watch(self.batch, hooks, cache=self._cache, start=start, nodes=nodes)
            values |= {
                p: new if nodes is None else values[p].index_copy(0, nodes, new) for p, new in fresh.items()
            }
        return values

    def _move_to(self, edits: Edits) -> Tensor:
        """Bring the cache to these edits, from the first point where they differ from its last."""
        if self._logits is None:
            self._logits = self.clean
        if edits != self._edits:
            start = min(edit.target.point for edit in edits ^ self._edits)
            self._logits = self._runner.forward(
                self.batch, self._replacer.hooks(edits), cache=self._cache, start=start
            )
            self._edits = edits
        return self._logits

    def _reach(self, edits: Edits, wanted: Tensor) -> tuple[HookPoint | None, Tensor | None]:
        """The first point that edits on top of the cache change, if any; and the nodes, or None for all.

        `wanted` is [N] bool: the nodes whose values will be used.
        """
        batch = self.batch
        # Pinning something to its clean value changes nothing by itself.
        active = [edit for edit in edits if edit.replacement != CLEAN]
        if not active:
            return None, None
        start = min(edit.target.point for edit in active)
        if self._cache.keys_values is None:  # No token can be skipped without them.
            return start, None
        changed = self._inside_any({edit.target.at for edit in active})
        if not self._edits and all(edit.replacement == Resample() for edit in active):
            changed &= ~self._replacer.like_donor
            if start.kind is Kind.RESID_PRE and all(edit.target.point == start for edit in active):
                # Equal tokens have equal embeddings, and the first layer is the dearest to resume from.
                donated = self._replacer.recorded[Resample()][start]
                changed &= (donated != self._cache.residuals[start.layer]).any(1)
        later = range(start.layer + 1, self._runner.model.n_layers)
        pinned = start.kind >= Kind.HEADS and edits >= {frozen_heads(layer) for layer in later}
        # With all later attention pinned, only a recurrence lets one token affect another.
        apart = pinned and not self._runner.model.anatomy.hybrid
        changed = changed & wanted if apart else batch.downstream(changed)
        if not changed.any():
            return None, None
        return start, None if changed.all() else changed.nonzero()[:, 0]

    def _inside_any(self, places: Collection[Place]) -> Tensor:
        return torch.stack([self.batch.inside(place) for place in places]).any(0)


def frozen_heads(layer: int) -> UnitEdit:
    return UnitEdit(Target(layer, Kind.HEADS), CLEAN)

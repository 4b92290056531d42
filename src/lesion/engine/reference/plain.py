"""The fast path's plain twin: one whole forward pass a sequence, with ordinary hooks and no shortcuts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lesion.data.tokens.examples import Example, Metric, Tokens
from lesion.engine import temporary
from lesion.engine.forward.edits import (
    INTACT,
    Affine,
    Edits,
    From,
    Function,
    Intervention,
    Linear,
    Mean,
    PerRow,
    Resample,
    UnitEdit,
    Zero,
    walk,
)
from lesion.engine.forward.readout import Swept
from lesion.engine.forward.replacements import as_donor
from lesion.engine.model.anatomy import Query, as_rows, first, from_rows, with_first
from lesion.engine.model.model import Model
from lesion.engine.reference import plain_attention
from lesion.units import HookPoint, Kind

_IN_ATTENTION = (Kind.Q, Kind.K, Kind.V, Kind.ROUTE)


def measure(model: Model, examples: Sequence[Example], interventions: Sequence[Intervention]) -> Swept:
    """What `sweep.measure` must return."""
    run = cache(partial(logits, model))
    values = [[_score(run, example, intervention) for example in examples] for intervention in interventions]
    return Swept(*np.moveaxis(np.array(values, dtype=np.float64), -1, 0))


def logits(model: Model, example: Example, edits: Edits = INTACT, after: Tokens = ()) -> Tensor:
    """[time, vocabulary] logits, in float64 on the CPU, of the example followed by `after`."""
    sequence = replace(example, answers=(), wrong_answers=(), after=example.after + after)
    # The model keeps its own attention unless an edit needs to get inside it.
    inside = any(edit.target.kind in _IN_ATTENTION for edit in walk(edits))
    return PlainPass(model, sequence, edits, inside).logits


class PlainPass:
    """One sequence under some edits. `values` holds every point's [time, ...] values after them.

    Keys and values are held for each query head. A route's values are [queries, heads, keys] weights.
    """

    def __init__(self, model: Model, example: Example, edits: Edits, inside: bool = True) -> None:
        self._model, self._example = model, example
        self._edits = sorted(edits, key=lambda edit: edit.order)
        self._sources = {
            source: PlainPass(model, example, source.edits, inside)
            if isinstance(source, From)
            else PlainPass(model, as_donor(example), INTACT, inside)
            for source in {edit.replacement for edit in edits}
            if isinstance(source, From | Resample)
        }
        self.values: dict[HookPoint, Tensor] = {}
        self._features = model.anatomy.features
        with ExitStack() as stack, temporary.frozen(model.hf_model), torch.no_grad():
            if inside:
                stack.enter_context(plain_attention.rerouted(model, self._attend))
            for handle in self._register():
                stack.enter_context(handle)
            ids = torch.tensor([example.context + example.after], device=model.device)
            output = model.hf_model(
                input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True
            )
        self.logits: Tensor = output.logits[0].cpu().double()

    def _register(self) -> Iterator[Any]:
        """Put a hook on every hook point outside attention. Gives their handles."""
        for index, layer in enumerate(self._model.anatomy.layers):
            inputs = {Kind.RESID_PRE: layer.block, Kind.HEADS: layer.heads_out, Kind.NEURONS: layer.down}
            for kind, module in inputs.items():
                if module is not None:
                    yield module.register_forward_pre_hook(partial(self._before, HookPoint(index, kind)))
            if layer.experts:
                yield layer.experts.register_forward_hook(
                    partial(self._experts, HookPoint(index, Kind.EXPERTS))
                )
            if query := layer.query:
                yield query.module.register_forward_hook(partial(self._query, index, query))
            for kind, module in layer.outputs.items():
                yield module.register_forward_hook(partial(self._after, HookPoint(index, kind)))

    def _before(self, point: HookPoint, module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        values = as_rows(args[0]).reshape(-1, *self._model.anatomy.shape(point))
        return (from_rows(self._edit(point, values), args[0]), *args[1:])

    def _experts(self, point: HookPoint, module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Under an edit, each expert is run by itself."""
        inputs, chosen, weights = args
        before = weights.new_zeros(len(inputs), *self._model.anatomy.shape(point)).scatter(1, chosen, weights)
        if (after := self._edit(point, before)).equal(before):
            return output
        total = torch.zeros_like(output)
        for expert in after.any(0).nonzero()[:, 0].tolist():
            total += module.forward(
                inputs, torch.full_like(chosen[:, :1], expert), after[:, expert, None].clone()
            )
        return total

    def _query(self, layer: int, query: Query, module: Any, args: Any, output: Tensor) -> Tensor:
        return query.edited(output, partial(self._edit, HookPoint(layer, Kind.Q_RAW)))

    def _after(self, point: HookPoint, module: Any, args: Any, output: Any) -> Any:
        values = self._edit(point, as_rows(first(output)))
        if point.kind is Kind.ATTN_OUT:
            before = self.values[HookPoint(point.layer, Kind.RESID_PRE)]
            middle = HookPoint(point.layer, Kind.RESID_MID)
            new = self._edit(middle, (before := before.to(values.device)) + values)
            if any(edit.target.point == middle for edit in self._edits) or self._has_features(middle):
                values = new - before
        return with_first(output, from_rows(values, first(output)).clone())

    def _attend(
        self, layer: int, attend: plain_attention.Attend, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        query, key, value = (
            self._edit(HookPoint(layer, kind), x)
            for kind, x in zip(_IN_ATTENTION, (query, key, value), strict=False)
        )
        routes = [edit for edit in self._edits if edit.target.point == (layer, Kind.ROUTE)]
        heads, weights = attend(query, key, value, key.new_zeros(key.shape[:2], dtype=torch.bool))
        for position in range(len(query)):
            if acting := [edit for edit in routes if position in self._example.positions(edit.target.at)]:
                pair, hidden = [key.clone(), value.clone()], key.new_zeros(key.shape[:2], dtype=torch.bool)
                for edit in acting:
                    where = self._example.positions(edit.target.keys), self._parts(edit)
                    hidden[where] = isinstance(edit.replacement, Zero)
                    for point, values in zip(edit.points, pair, strict=True):
                        values[where] = self._replacement(edit, point, values)[where].to(values)
                heads[position], weights[position] = (
                    x[position] for x in attend(query, pair[0], pair[1], hidden)
                )
        self.values[HookPoint(layer, Kind.ROUTE)] = weights
        return heads

    def _has_features(self, point: HookPoint) -> bool:
        return self._features is not None and self._features.site == point

    def _edit(self, point: HookPoint, values: Tensor) -> Tensor:
        own, values = values.device, values.to(self._model.device, copy=True)
        if (features := self._features) and self._has_features(point):
            before = features.encode(values if features.source == point else self.values[features.source])
            before[0] = 0
            change = (self._edit(features.point, before) - before) @ features.directions
            values[1:] += change.view(values.shape)[1:].to(values)
        for edit in self._edits:
            if edit.target.point == point:
                where = self._example.positions(edit.target.at), self._parts(edit)
                old = values.clone()
                if isinstance(edit.replacement, Function):
                    values[where] = edit.replacement.function(values[where])
                elif isinstance(affine := edit.replacement, Affine):
                    offset = 0 if affine.offset is None else affine.offset.to(values)
                    values[where] = affine.factor * values[where] + offset
                else:
                    values[where] = self._replacement(edit, point, values)[where]
                for part, place in edit.target.spared:
                    kept = self._example.positions(place), slice(None) if part is None else part
                    values[kept] = old[kept]
        self.values[point] = values
        return values.to(own)

    def _parts(self, edit: UnitEdit) -> int | slice:
        index, group = (
            edit.target.index,
            self._model.n_heads // self._model.anatomy.kv_heads(edit.target.layer),
        )
        if index is None:
            return slice(None)
        return slice(index * group, (index + 1) * group) if edit.target.grouped else index

    def _replacement(self, edit: UnitEdit, point: HookPoint, like: Tensor) -> Tensor:
        match edit.replacement:
            case Mean(tables, parts):
                mean = tables[point][parts.of(self._example)].to(like)
                return mean.repeat_interleave(like.shape[1] // mean.shape[1], dim=1)
            case Linear(matrix, offset):
                return (like.flatten(1) @ matrix + offset).view(like.shape)
            case PerRow(factor, offsets) as own:
                each = zip(like, own.slots_of(self._example), strict=False)
                return torch.stack([x if n < 0 else factor * x + offsets[n].to(like) for x, n in each])
            case Resample() as source:
                return self._sources[source].values[point][self._example.donor_positions()]
            case From() as source:
                return self._sources[source].values[point]
        return torch.zeros_like(like)


def _score(run: Callable[..., Tensor], example: Example, intervention: Intervention) -> tuple[float, ...]:
    reference = as_donor(example) if example.denoising else example
    intact = run(reference, INTACT, ()).log_softmax(-1)
    before = run(example, intervention.base, ()).log_softmax(-1)
    after = run(example, intervention.all_edits, ()).log_softmax(-1)
    energies = []
    for place in (position - len(after) for position in example.energy_positions):
        top, tokens = intact[place].topk(min(example.reading.top or after.shape[1], after.shape[1]))
        p, change = top.softmax(-1), (after - before)[place, tokens]
        energies.append(float(p @ (change - p @ change) ** 2))
    energy, clean, edited = float(np.mean(energies)), intact[-1], after[-1]
    if example.metric is Metric.KL:
        unchanged = bool(clean.argmax() == edited.argmax())
        return energy, float(clean.exp() @ (clean - edited)), unchanged, unchanged

    def score(answers: tuple[Tokens, ...]) -> tuple[float, bool]:
        total, greedy = [], False
        for answer in answers:
            steps = run(example, intervention.all_edits, answer[:-1])[-len(answer) :].log_softmax(-1)
            total.append(steps[range(len(answer)), answer].sum())
            greedy |= tuple(steps.argmax(-1).tolist()) == answer
        return float(torch.stack(total).logsumexp(0)), greedy

    right, greedy = score(example.answers)
    if example.metric is Metric.LOG_PROBABILITY:
        return energy, right, greedy, greedy
    difference = right - score(example.wrong_answers)[0]
    return energy, difference, difference > 0, greedy

"""Read activations and logits out of the model, under some edits."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import INTACT, Edits
from lesion.engine.forward.passes import Needs, Passes
from lesion.engine.forward.runner import Hooks, Runner
from lesion.engine.model.model import Model
from lesion.engine.packing.attention import Attention
from lesion.engine.packing.prefix_tree import Batch, pack, unshared
from lesion.progress import SILENT, Progress
from lesion.units import HookPoint, Kind, Target


def batches_under(
    runner: Runner, examples: Sequence[Example], edits: Edits, *, gradients: bool = False
) -> tuple[Batches, Callable[[list[int]], Passes]]:
    """The examples' batches, and a function from a batch's indices to its `Passes` for these edits."""
    needs = Needs([edits])
    batches = Batches(runner, examples, gradients, kept=needs.points(runner.model.n_layers))
    return batches, lambda indices: Passes(runner, batches.of(indices), needs)


def score(
    runner: Runner,
    examples: Sequence[Example],
    edits: Edits,
    *,
    keep_logits: bool,
    progress: Progress = SILENT,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """[examples] the metric and whether the answer wins, and [examples, vocabulary] next-token logits."""
    metric, correct = torch.zeros(len(examples)), torch.zeros(len(examples), dtype=torch.bool)
    kept = torch.zeros(len(examples), runner.model.anatomy.vocabulary) if keep_logits else None
    batches, ready = batches_under(runner, examples, edits, gradients=torch.is_grad_enabled())

    def work(indices: list[int]) -> None:
        passes = ready(indices)
        logits = passes.logits(edits)
        metric[indices], correct[indices] = (x.cpu() for x in passes.readout.metric(logits))
        if kept is not None:
            kept[indices] = logits[: len(indices)].cpu()

    list(batches.each(work, progress))
    return metric, correct, kept


def capture(
    runner: Runner,
    examples: Sequence[Example],
    targets: Sequence[Target],
    edits: Edits,
    progress: Progress = SILENT,
) -> dict[Target, list[Tensor]]:
    """For each target, one [tokens, ...] tensor an example, on the CPU. Answers are not run."""
    examples = [replace(example, answers=(), wrong_answers=()) for example in examples]
    found: dict[Target, list[Any]] = {target: [None] * len(examples) for target in targets}
    by_point = defaultdict(list)
    for target in found:
        by_point[target.point].append(target)

    def take(point: HookPoint, batch: Batch, indices: list[int], values: Any) -> None:
        for target in by_point[point]:
            for owner, index in enumerate(indices):
                if point.kind is Kind.ROUTE:
                    taken = _weights(values, owner, target)
                else:
                    taken = _part(runner.model, target, values[batch.nodes_of(owner, target.at)])
                found[target][index] = taken.to("cpu", copy=True)

    batches, ready = batches_under(runner, examples, edits)

    def work(indices: list[int]) -> None:
        passes = ready(indices)
        hooks = passes.hooks(edits)
        hooks.watchers |= {point: partial(take, point, passes.batch, indices) for point in by_point}
        runner.watch(passes.batch, hooks)

    list(batches.each(work, progress))
    return found


def patterns(runner: Runner, example: Example, count: int) -> NDArray[np.float16]:
    """[layers with attention, heads, queries, keys] in the intact model, among a prompt's last tokens."""
    last = (*range(len(example.context))[-count:],)
    routes = [Target(*point, at=last, keys=last) for point in runner.model.points(Kind.ROUTE)]
    found = capture(runner, [example], routes, INTACT)
    return torch.stack([found[route][0].transpose(0, 1) for route in routes]).half().numpy()


def seen_keys(runner: Runner, queries: Sequence[int]) -> NDArray[np.bool_]:
    """[layers, queries, keys] whether a query at each position sees each key, under the model's own masks."""
    batch, hooks = pack([Example(0, (0, 0))], runner.model.device, unshared), Hooks()
    rows, keys = batch.tokens.new_tensor(queries), torch.arange(max(queries) + 1, device=batch.tokens.device)
    attentions = hooks.record(runner.model.points(Kind.ROUTE))
    runner.watch(batch, hooks)
    seen = [attention.rule.sees(rows[None, None, :, None], keys)[0, 0] for attention in attentions.values()]
    return torch.stack(seen).cpu().numpy()


def _part(model: Model, target: Target, values: Tensor) -> Tensor:
    if target.index is None:
        return values
    if target.kind not in (Kind.K, Kind.V):
        return values[:, target.index]
    # Keys and values have one row for each KV head, unless an edit gave each query head its own.
    counted = model.anatomy.kv_heads(target.layer) if target.grouped else model.n_heads
    return values[:, target.index * values.shape[1] // counted]


def _weights(attention: Attention, owner: int, target: Target) -> Tensor:
    """[queries, heads, keys], or [queries, keys] for one head. Only these rows are computed."""
    example = attention.view.batch.examples[owner]
    nodes, keys = attention.view.batch.nodes_of(owner, target.at), example.positions(target.keys)
    heads = slice(None) if target.index is None else target.index
    rows = torch.zeros(len(nodes), attention.query.shape[1], len(keys), device=nodes.device)[:, heads].clone()
    for queries, part in attention.parts(nodes):
        weights = part.view.flat(part.weights().transpose(1, 2))
        whole = torch.nn.functional.pad(weights, (0, example.length - weights.shape[-1]))
        rows[torch.searchsorted(nodes, queries)] = whole[:, heads][..., keys].float()
    return rows

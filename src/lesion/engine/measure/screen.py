"""First-order estimates of the effect of editing each neuron, feature or route, from one backward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.tokens.examples import Example, Metric
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Replacement, Resample, Zero, value_points
from lesion.engine.forward.mask import graph_batch
from lesion.engine.forward.readout import Readout
from lesion.engine.forward.replacements import Replacer
from lesion.engine.forward.runner import Hooks, Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.packing.attention import Attention
from lesion.engine.packing.prefix_tree import Batch
from lesion.progress import SILENT, Progress
from lesion.units import HookPoint, Kind, Place

_KL_DRAWS = 4


def estimate_effects(
    runner: Runner,
    examples: Sequence[Example],
    points: Sequence[HookPoint],
    places: Sequence[Place],
    keys: Sequence[Place],
    replacement: Replacement,
    *,
    seed: int,
    progress: Progress = SILENT,
) -> Iterator[NDArray[np.float32]]:
    """The metric after each edit minus before, as [points, places, neurons or keys, B] for each batch.

    The points are all of one kind. For routes, `places` are the queries.
    """
    donated = value_points(points) if replacement == Resample() else []
    routes = points[0].kind is Kind.ROUTE
    # A route acts through the outputs of its layer's heads.
    sites = [HookPoint(point.layer, Kind.HEADS) if routes else point for point in points]
    batches = Batches(runner, examples, gradients=True, kept=donated)

    def work(indices: list[int]) -> Arrays:
        batch = graph_batch(batches, indices)
        replacer, hooks, values = Replacer(runner, batch, donated), Hooks(), dict[HookPoint, Tensor]()
        for site in sites:
            hooks.edits[site].append(partial(_track, values, site))
        attentions = hooks.record(points if routes else ())
        # Watching makes the last layer compute every token, as the estimates expect.
        hooks.watchers |= dict.fromkeys(sites, id)
        with torch.enable_grad():
            logits = runner.forward(batch, hooks)
        inside = torch.stack([batch.inside(place) for place in places]).float()
        directions, squared = _directions(batch, logits, replacer.reference, seed)
        total = torch.zeros(())
        for direction in directions:
            slopes = torch.autograd.grad(
                logits, [values[site] for site in sites], direction, retain_graph=squared
            )
            layers = []
            for point, slope in zip(points, slopes, strict=True):
                if routes:
                    by_node = _route_effects(
                        attentions[point], point.layer, slope, inside, keys, replacer, replacement
                    )
                else:
                    step = replacer.values(replacement, point, values[point]).float() - values[point].float()
                    by_node = slope.float() * step
                layers.append(_by_example(batch, inside, by_node))
            effects = torch.stack(layers)
            total = total + (effects**2 / (2 * len(directions)) if squared else effects)
        return (total.cpu().numpy(),)

    about = "effects", points, places, keys, replacement, seed
    return (effects for _, (effects,) in loop.by_batch(batches, about, work, progress))


def _track(values: dict[HookPoint, Tensor], point: HookPoint, tensor: Tensor, nodes: Tensor | None) -> Tensor:
    values[point] = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
    return values[point]


def _directions(
    batch: Batch, logits: Tensor, reference: Tensor | None, seed: int
) -> tuple[list[Tensor], bool]:
    """[R, vocabulary] vectors to send back through the model, and whether their slopes are to be squared."""
    example, leaf = batch.examples[0], logits.detach().requires_grad_()
    readout = Readout(batch, leaf if reference is None else reference)
    if example.metric is Metric.KL and not example.denoising:
        # The KL from the intact model has no slope there. It is half the Fisher energy instead.
        return [readout.fisher.direction(seed, draw) for draw in range(_KL_DRAWS)], True
    with torch.enable_grad():
        return list(torch.autograd.grad(readout.value(leaf).sum(), leaf)), False


def _by_example(batch: Batch, inside: Tensor, by_node: Tensor) -> Tensor:
    """[places, N] membership and [N, columns] effects → [places, columns, B]."""
    owned = (batch.owners == owner for owner in range(len(batch.examples)))
    return torch.stack([inside[:, own] @ by_node[own] for own in owned], dim=-1)


def _route_effects(
    attention: Attention,
    layer: int,
    slope: Tensor,
    queries: Tensor,
    keys: Sequence[Place],
    replacer: Replacer,
    replacement: Replacement,
) -> Tensor:
    """[N, keys] from the [N, heads, width] slope of the heads' outputs.

    The softmax is redone exactly, and only what follows the heads is linearised. A gradient through the
    softmax would miss the routes that hold most of a query's weight.
    """
    batch = attention.view.batch
    members = torch.stack([batch.inside(place) for place in keys], dim=1).double()
    effects = members.new_zeros(members.shape)
    others = []
    if not isinstance(replacement, Zero):
        others = [replacer.values(replacement, HookPoint(layer, kind), slope) for kind in (Kind.K, Kind.V)]

    def weighed(part: Attention, rows: Tensor, normaliser: Tensor) -> tuple[Tensor, Tensor]:
        """[S, heads, Q, T] each key's weight, and its weight times its value's worth to the metric."""
        weights = (part.scores().double() - normaliser).clamp(max=300).exp()
        worth = part.view.queries(slope[rows]).transpose(1, 2).float() @ part.spread(part.value).float().mT
        return weights, weights * worth

    for rows, part in attention.parts(queries.any(0).nonzero()[:, 0]):
        normaliser = part.normaliser(part.scores().double())
        groups, (weights, gains) = part.view.keys(members)[:, None], weighed(part, rows, normaliser)
        # The rest is summed by itself. As the whole less the route, it would round to nothing.
        mass, gain = weights @ (1 - groups), gains @ (1 - groups)
        if attention.rule.sinks is not None:
            mass = mass + (attention.rule.sinks[:, None, None] - normaliser).exp()
        if others:
            new_weights, new_gains = weighed(replace(part, key=others[0], value=others[1]), rows, normaliser)
            mass, gain = mass + new_weights @ groups, gain + new_gains @ groups
        change = (gain / mass).where(mass > 0, 0) - gains.sum(-1, keepdim=True)
        effects[rows] = part.view.flat(change.sum(1))
    return effects.float()

"""Attribution patching by position: the effect of editing each unit or route, from one backward pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.tokens.examples import Example, Metric
from lesion.engine.devices import in_float64
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Replacement, Resample, Zero, ablate, value_points
from lesion.engine.forward.mask import Mask, slopes
from lesion.engine.forward.readout import Readout, slope_of
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.packing.attention import Attention
from lesion.progress import SILENT, Progress
from lesion.units import HookPoint, Kind, Place, Target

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
    """The metric after each edit minus before, as [points, places, units or keys, B] for each batch.

    The points are all of one kind. For routes, `places` are the queries.
    """
    donated = value_points(points) if replacement == Resample() else []
    batches = Batches(runner, examples, gradients=True, kept=donated)
    routes = points[0].kind is Kind.ROUTE
    # A route has no gate. It acts through the outputs of its layer's heads, so their slope is taken instead.
    heads = [HookPoint(point.layer, Kind.HEADS) for point in points]
    ablations, tracked = ({}, [*points, *heads]) if routes else (dict.fromkeys(points, replacement), [])
    edits = ablate([Target(*point) for point in points], replacement)

    def work(indices: list[int]) -> Arrays:
        mask = Mask(runner, batches.of(indices), ablations, edits, places=places, tracked=tracked)
        logits = mask.forward(keep=False)
        inputs = [mask.activations[point] for point in heads] if routes else mask.gates

        def along(direction: Tensor, last: bool) -> Tensor:
            """[B, points, places, units or keys]."""
            layers = list(slopes(logits, inputs, direction, last=last))
            for number, point in enumerate(points if routes else ()):
                slope = layers[number]
                if runner.model.anatomy.gated:
                    slope = slope * mask.activations[point].gates(inputs[number])
                layers[number] = _route_effects(mask, point, slope, places, keys, replacement)
            return torch.stack(layers, dim=1)

        effects = _on_metric(mask, logits, along, seed)
        # Transposing a matrix is much faster than moving an axis.
        return (effects.flatten(1).T.contiguous().view(*effects.shape[1:], -1).cpu().numpy(),)

    about = "effects", points, places, keys, replacement, seed
    return (effects for _, (effects,) in loop.by_batch(batches, about, work, progress))


def _on_metric(mask: Mask, logits: Tensor, along: Callable[[Tensor, bool], Tensor], seed: int) -> Tensor:
    """The effects on the metric. `along(direction, last)` gives those along [R, vocabulary] logits."""
    example, reference = mask.batch.examples[0], mask.replacer.reference
    readout = Readout(mask.batch, logits if reference is None else reference)
    if example.metric is Metric.KL and not example.denoising:
        # The KL from the intact model has no slope there. It is half the Fisher energy instead.
        total = torch.zeros(())
        for draw in range(_KL_DRAWS):
            total = total + along(readout.fisher.direction(seed, draw), False) ** 2 / (2 * _KL_DRAWS)
        return total
    direction = slope_of(readout.value, logits)
    del readout  # It holds the whole distribution, which the backward pass does not need.
    return along(direction, True)


def _route_effects(
    mask: Mask,
    point: HookPoint,
    slope: Tensor,
    queries: Sequence[Place],
    keys: Sequence[Place],
    replacement: Replacement,
) -> Tensor:
    """[B, queries, keys] from the [N, heads, width] slope of the heads' outputs.

    The softmax is redone exactly, and only what follows the heads is linearised. A gradient through the
    softmax would miss the routes that hold most of a query's weight.
    """
    batch, attention = mask.batch, mask.activations[point]
    members = torch.stack([batch.inside(place) for place in keys], dim=1).float()
    effects = members.new_zeros(members.shape)
    others = []
    if not isinstance(replacement, Zero):
        others = [mask.replacer.values(replacement, source, slope) for source in value_points([point])]

    def weighed(part: Attention, rows: Tensor, normaliser: Tensor) -> tuple[Tensor, Tensor]:
        """[S, heads, Q, T] each key's weight, and its weight times its value's worth to the metric."""
        weights = (in_float64(part.scores()) - normaliser).clamp(max=300).exp()
        worth = part.view.queries(slope[rows]).transpose(1, 2).float() @ part.spread(part.value).float().mT
        return weights, weights * in_float64(worth)

    asking = torch.stack([batch.inside(place) for place in queries]).any(0)
    for rows, part in attention.parts(asking.nonzero()[:, 0]):
        normaliser = part.normaliser(in_float64(part.scores()))
        groups, (weights, gains) = (
            in_float64(part.view.keys(members))[:, None],
            weighed(part, rows, normaliser),
        )
        # The rest is summed by itself. As the whole less the route, it would round to nothing.
        mass, gain = weights @ (1 - groups), gains @ (1 - groups)
        if attention.rule.sinks is not None:
            mass = mass + (in_float64(attention.rule.sinks)[:, None, None] - normaliser).exp()
        if others:
            new_weights, new_gains = weighed(replace(part, key=others[0], value=others[1]), rows, normaliser)
            mass, gain = mass + new_weights @ groups, gain + new_gains @ groups
        change = (gain / mass).where(mass > 0, 0) - gains.sum(-1, keepdim=True)
        effects[rows] = part.view.flat(change.sum(1).float().to(effects.device))
    return mask.places.total(effects)

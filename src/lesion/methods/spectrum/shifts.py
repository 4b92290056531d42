"""Shift a layer's input token by token, and set what follows beside what a linear model predicts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Resample
from lesion.engine.forward.readout import Readout
from lesion.engine.forward.replacements import Replacer
from lesion.engine.forward.runner import ActivationCache, Hooks, Runner
from lesion.engine.packing.prefix_tree import pack, unshared
from lesion.stats.bootstrap import Floats
from lesion.units import HookPoint, Kind, Place

OUTCOMES = ("intact", "measured", "predicted", "carried", "predicted_error", "carried_error")


@dataclass(frozen=True)
class Shift:
    layer: int
    at: Place
    change: Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
    """([tokens, width] inputs, the donors' if `patched`) → their change, and the output's as predicted."""
    patched: bool
    frozen: bool
    """Hold this layer's attention at its intact write."""
    receiver: tuple[int, Callable[[Tensor, Tensor], Tensor]] | None = None
    """A later layer that alone gets the change, and (its inputs, the change) → the part that it takes."""


def outcomes(runner: Runner, examples: Sequence[Example], shift: Shift) -> Floats:
    """[examples, OUTCOMES]. A prompt's first token is never shifted.

    The metric is that of the intact model, and then with each of three changes to the layer's output: the
    real one, the predicted one, and the input's change carried through as it is. The errors are the last
    two's distances from the real change, over its size, or NaN if it is zero.
    """
    found = np.zeros((len(examples), len(OUTCOMES)))
    # For a batch's size: it holds eight tensors like this layer's input, and each layer's cached input.
    layers = [shift.layer] * 8 + list(range(runner.model.n_layers))
    kept = [HookPoint(layer, Kind.RESID_PRE) for layer in layers]
    batches = Batches(runner, examples, kept=kept)
    for indices, values in batches.each(lambda rows: (rows, _batch(runner, batches.of(rows), shift))):
        found[indices] = values.cpu().numpy()
    return found


def _batch(runner: Runner, examples: Sequence[Example], shift: Shift) -> Tensor:
    before, write, after = (
        HookPoint(shift.layer, k) for k in (Kind.RESID_PRE, Kind.ATTN_OUT, Kind.RESID_POST)
    )
    batch, cache, hooks = pack(examples, runner.model.device, unshared), ActivationCache(), Hooks()
    donors = Replacer(runner, batch, [before]).recorded[Resample()][before] if shift.patched else None
    intact = hooks.record([before, write, after])
    logits = runner.forward(batch, hooks, cache=cache)
    inside = (batch.inside(shift.at) & (batch.positions > 0))[:, None]
    carried, predicted = (move.where(inside, 0) for move in shift.change(intact[before], donors))

    hooks = Hooks({before: [partial(_add, carried)]})
    if shift.frozen:
        hooks.edits[write] = [lambda *_: intact[write]]
    moved = hooks.record([after])
    runner.watch(batch, hooks, cache=cache, start=before)
    real = moved[after].float() - intact[after].float()

    readout, metrics = Readout(batch, logits), []
    for change in (real, predicted, carried):
        point = after
        if shift.receiver:
            point = HookPoint(shift.receiver[0], Kind.RESID_PRE)
            change = shift.receiver[1](cache.residuals[point.layer], change)
        # With a watcher there, the last layer finishes every token, and not only those that are read.
        hooks = Hooks({point: [partial(_add, change)]}, watchers={point: lambda _: None})
        start = HookPoint(point.layer, Kind.RESID_PRE)
        metrics.append(readout.value(runner.forward(batch, hooks, cache=cache, start=start, keep=False)))

    def size(change: Tensor) -> Tensor:
        return change.new_zeros(len(examples)).index_add(0, batch.owners, change.square().sum(1)).sqrt()

    errors = [
        (size(move - real) / size(real)).where(size(carried) > 0, torch.nan) for move in (predicted, carried)
    ]
    return torch.stack([readout.value(logits), *metrics, *errors], dim=1)


def _add(change: Tensor, values: Tensor, nodes: Tensor | None) -> Tensor:
    return (values + (change if nodes is None else change[nodes])).to(values.dtype)

"""Shift a layer's input token by token, and set what follows beside what a linear model predicts."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Resample
from lesion.engine.forward.readout import Readout
from lesion.engine.forward.replacements import Replacer
from lesion.engine.forward.runner import ActivationCache, Hooks, Runner, running
from lesion.engine.model.model import Model
from lesion.engine.packing.prefix_tree import pack, unshared
from lesion.errors import LesionError
from lesion.methods.common.dataset import check_finite, read_dataset
from lesion.methods.common.options import PromptOptions
from lesion.methods.spectrum.observables import Map, on_device
from lesion.stats.bootstrap import Floats
from lesion.units import TRANSITION, HookPoint, Kind, Target, spell_place

OUTCOMES = ("intact", "measured", "predicted", "carried", "predicted_error", "carried_error")


@dataclass(frozen=True)
class Shift:
    target: Target
    """A layer's input, at some positions."""
    lift: Map
    gains: tuple[Floats, Floats]
    """[width, size] from Ψ, less the donor's if `patched`, to the input's change and the predicted one."""
    patched: bool
    frozen: bool
    """Hold this layer's attention at its intact write."""
    receiver: tuple[int, Map, Floats] | None
    """A later layer that alone gets the change, its Ψ, and the gain from the change in that to its input."""


def outcomes(model: Model, options: PromptOptions, shift: Shift) -> pd.DataFrame:
    """A row of `OUTCOMES` for each prompt. Its first token is never shifted.

    The metric is that of the intact model, and then with each of three changes to the layer's output: the
    real one, the predicted one, and the input's change carried through as it is. The errors are the last
    two's distances from the real change, over its size, or NaN if it is zero.
    """
    dataset = read_dataset(model, options, every_row=True).split("resample" if shift.patched else "zero")
    examples, at = dataset.search, shift.target.at
    dataset.check_target(shift.target)
    if not any(any(example.positions(at)) for example in examples):
        raise LesionError(
            f"Position {spell_place(at)} is each prompt's first token, which the fit leaves out."
        )
    for message in dataset.warnings:
        warnings.warn(message, stacklevel=3)
    found = np.zeros((len(examples), len(OUTCOMES)))
    # For a batch's size: it holds eight tensors like this layer's input, and each layer's cached input.
    kept = [shift.target.point] * 8 + [HookPoint(layer, Kind.RESID_PRE) for layer in range(model.n_layers)]
    with running(model) as runner:
        batches = Batches(runner, examples, kept=kept)
        for indices, values in batches.each(lambda rows: (rows, _batch(runner, batches.of(rows), shift))):
            found[indices] = values.cpu().numpy()
    check_finite(found[:, :4])
    return pd.DataFrame(found, columns=OUTCOMES)


def times(gain: Floats, lifted: Tensor) -> Tensor:
    return torch.matmul(lifted, on_device(gain.T, lifted.device))


def _batch(runner: Runner, examples: Sequence[Example], shift: Shift) -> Tensor:
    before, write, after = (HookPoint(shift.target.layer, kind) for kind in TRANSITION)
    batch, cache, hooks = pack(examples, runner.model.device, unshared), ActivationCache(), Hooks()
    donors = Replacer(runner, batch, [before]).recorded[Resample()][before] if shift.patched else None
    intact = hooks.record([before, write, after])
    logits = runner.forward(batch, hooks, cache=cache)
    inside = (batch.inside(shift.target.at) & (batch.positions > 0))[:, None]
    lifted = shift.lift(intact[before]) - (0 if donors is None else shift.lift(donors))
    carried, predicted = (times(gain, lifted).where(inside, 0) for gain in shift.gains)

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
            layer, lift, gain = shift.receiver
            point, inputs = HookPoint(layer, Kind.RESID_PRE), cache.residuals[layer]
            change = times(gain, lift(inputs + change) - lift(inputs))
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

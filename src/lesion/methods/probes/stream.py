"""The residual stream at single tokens, as arrays."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lesion.data.tokens.examples import Example
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import PerRow, ablate
from lesion.engine.forward.replacements import tags_for
from lesion.engine.forward.runner import START, ActivationCache, Hooks, Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.packing.prefix_tree import Batch, Tags, pack
from lesion.progress import SILENT, Progress
from lesion.units import HookPoint, Kind, Place, Target

Values = NDArray[np.float32]


def residuals(
    runner: Runner,
    examples: Sequence[Example],
    layers: Sequence[int],
    places: Sequence[Place],
    progress: Progress = SILENT,
) -> Values:
    """[layers, places, examples, width] after each block. A place is one token of the prompt."""
    found = np.zeros((len(layers), len(places), len(examples), runner.model.anatomy.width), np.float32)
    batches = Batches(runner, _prompts(examples))
    points = [HookPoint(layer, Kind.RESID_POST) for layer in layers]

    def work(indices: list[int]) -> Arrays:
        batch, nodes = _pack(runner, batches.of(indices), places, lambda _: ())
        seen: dict[HookPoint, Tensor] = {}

        def take(point: HookPoint, values: Tensor) -> None:
            seen[point] = values[nodes].float().cpu()

        runner.watch(batch, Hooks(watchers={point: partial(take, point) for point in points}))
        return (torch.stack([seen[point] for point in points]).numpy(),)

    for indices, (values,) in loop.by_batch(batches, ("residuals", layers, places), work, progress):
        found[:, :, indices] = values
    return found


class Stream:
    """Takes all examples through one layer at a time, so that an edit can depend on all of them.

    It holds one layer's residual stream for every token, on the CPU.
    """

    def __init__(self, runner: Runner, examples: Sequence[Example], places: Sequence[Place]) -> None:
        self._runner, self._size, self._layer = runner, len(examples), 0
        per_row = PerRow.of(1, np.zeros(0), [])
        tags = tags_for(ablate([Target(0, Kind.RESID_POST, at=place) for place in places], per_row))
        self._indices = Batches(runner, _prompts(examples)).cut()
        self._batches = [_pack(runner, [examples[i] for i in part], places, tags) for part in self._indices]
        self._residuals: dict[int, Tensor] = {}
        self._shared: list[dict[object, list[Tensor]]] = [{} for _ in self._batches]

    def advance(self) -> None:
        """Run the next block of the model."""
        layer, device = self._layer, self._runner.model.device
        point, start = HookPoint(layer, Kind.RESID_POST), HookPoint(layer, Kind.RESID_PRE) if layer else START
        for number, (batch, _) in enumerate(self._batches):
            hooks = Hooks()
            cache = ActivationCache({layer: self._residuals[number].to(device)} if layer else {})
            cache.shared = tree_map_only(Tensor, lambda own: own.to(device), self._shared[number])
            values = hooks.record([point])
            self._runner.watch(batch, hooks, cache=cache, start=start, keep=True)
            self._residuals[number], self._shared[number] = tree_map_only(
                Tensor, Tensor.cpu, (values[point], cache.shared)
            )
        self._layer += 1

    def read(self, place: int) -> Values:
        """[examples, width] after the last block that was run. `place` indexes the places."""
        found = np.zeros((self._size, self._runner.model.anatomy.width), np.float32)
        for number, (_, nodes) in enumerate(self._batches):
            found[self._indices[number]] = self._residuals[number][nodes[place].cpu()].float().numpy()
        return found

    def add(self, place: int, offsets: Values) -> None:
        for number, (_, nodes) in enumerate(self._batches):
            values = self._residuals[number]
            values[nodes[place].cpu()] += torch.from_numpy(offsets[self._indices[number]]).to(values)


def _prompts(examples: Sequence[Example]) -> list[Example]:
    return [replace(example, answers=(), wrong_answers=(), donor=None) for example in examples]


def _pack(
    runner: Runner, examples: Sequence[Example], places: Sequence[Place], tags: Tags
) -> tuple[Batch, Tensor]:
    """Also gives the [places, examples] nodes."""
    batch = pack(_prompts(examples), runner.model.device, tags)
    positions = batch.grid.new_tensor([[e.positions(place)[-1] for e in batch.examples] for place in places])
    return batch, batch.grid.T.gather(0, positions)

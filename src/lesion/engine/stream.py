"""The residual stream at single tokens, as arrays."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.examples import Example
from lesion.engine import stages
from lesion.engine.batching import Blocks, split_blocks
from lesion.engine.edits import PerRow, ablate
from lesion.engine.layout import Block, Tags, pack
from lesion.engine.records import Arrays
from lesion.engine.replacements import tags_for
from lesion.engine.runner import START, Runner, Taps, Trace
from lesion.progress import SILENT, Progress
from lesion.targets import Kind, Place, Point, Target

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

    blocks, points = Blocks(runner, _prompts(examples)), [Point(layer, Kind.RESID_POST) for layer in layers]

    def work(indices: list[int]) -> Arrays:
        (block, nodes), seen = _pack(runner, blocks.of(indices), places, lambda _: ()), dict[Point, Tensor]()

        def take(point: Point, values: Tensor) -> None:
            seen[point] = values[nodes].float().cpu()

        runner.watch(block, Taps(watchers={point: partial(take, point) for point in points}))
        return (torch.stack([seen[point] for point in points]).numpy(),)

    for indices, (values,) in stages.by_block(blocks, ("residuals", layers, places), work, progress):
        found[:, :, indices] = values
    return found


class Stream:
    """Takes all examples through one layer at a time, so that an edit can depend on all of them.

    It holds one layer's residual stream for every token, on the CPU.
    """

    def __init__(self, runner: Runner, examples: Sequence[Example], places: Sequence[Place]) -> None:
        self._runner, self._size, self._layer = runner, len(examples), 0
        own = PerRow(1, np.zeros(0, np.float32), {})
        tags = tags_for(ablate([Target(0, Kind.RESID_POST, at=place) for place in places], own))
        self._indices = split_blocks(runner, _prompts(examples))
        self._blocks = [_pack(runner, [examples[i] for i in part], places, tags) for part in self._indices]
        self._residuals: dict[int, Tensor] = {}

    def advance(self) -> None:
        """Run the next block of the model."""
        layer, device = self._layer, self._runner.model.device
        point, start = Point(layer, Kind.RESID_POST), Point(layer, Kind.RESID_PRE) if layer else START
        for number, (block, _) in enumerate(self._blocks):
            taps, trace = Taps(), Trace({layer: self._residuals[number].to(device)} if layer else {})
            values = taps.record([point])
            self._runner.watch(block, taps, trace=trace, start=start)
            self._residuals[number] = values[point].cpu()
        self._layer += 1

    def read(self, place: int) -> Values:
        """[examples, width] after the last block that was run. `place` indexes the places."""
        found = np.zeros((self._size, self._runner.model.anatomy.width), np.float32)
        for number, (_, nodes) in enumerate(self._blocks):
            found[self._indices[number]] = self._residuals[number][nodes[place].cpu()].float().numpy()
        return found

    def add(self, place: int, offsets: Values) -> None:
        for number, (_, nodes) in enumerate(self._blocks):
            values = self._residuals[number]
            values[nodes[place].cpu()] += torch.from_numpy(offsets[self._indices[number]]).to(values)


def _prompts(examples: Sequence[Example]) -> list[Example]:
    return [replace(example, answers=(), wrong_answers=(), donor=None) for example in examples]


def _pack(
    runner: Runner, examples: Sequence[Example], places: Sequence[Place], tags: Tags
) -> tuple[Block, Tensor]:
    """Also gives the [places, examples] nodes."""
    block = pack(_prompts(examples), runner.model.device, tags)
    positions = block.grid.new_tensor([[e.positions(place)[-1] for e in block.examples] for place in places])
    return block, block.grid.T.gather(0, positions)

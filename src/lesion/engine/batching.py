"""Cut examples into blocks that fit the memory budget."""

import ctypes
import math
import operator
import sys
from collections.abc import Iterable, Sequence

from lesion.data.examples import Example
from lesion.engine.runner import Runner
from lesion.targets import Point

# On a CPU, products are no faster past this size, and temporaries fall out of the cache.
_CPU_TOKENS = 2048


def split_blocks(
    runner: Runner, examples: Sequence[Example], *, gradients: bool = False, kept: Iterable[Point] = ()
) -> list[list[int]]:
    """Indices into `examples`, a list a block. Like lengths and like prefixes end up together.

    `kept` are the points whose values are held for every token, besides the trace.
    An example that exceeds the budget by itself gets a block of its own.
    """
    model, costs = runner.model, _costs(runner, gradients, kept)
    most_tokens = _CPU_TOKENS if model.device.type == "cpu" else math.inf
    blocks: list[list[int]] = []
    tokens = sequences = reads = 0
    for index in sorted(range(len(examples)), key=lambda i: (examples[i].length, examples[i].context)):
        example = examples[index]
        stems, longer = example.stems, max(0, len(example.donor or ()) - len(example.context))
        answered = sum(map(len, stems))
        read = len(example.energy_positions) + answered
        own = len(example.context) + len(example.after) + longer + answered, len(stems), read
        tokens, sequences, reads = tokens + own[0], sequences + own[1], reads + own[2]
        sizes = tokens, sequences * (example.length + longer), reads
        if not blocks or tokens > most_tokens or sum(map(operator.mul, sizes, costs)) > runner.memory:
            blocks.append([])
            tokens, sequences, reads = own
        blocks[-1].append(index)
    return blocks


def release_memory() -> None:
    """Call between blocks. Their sizes differ, so glibc's heap fills with holes that it would keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _costs(runner: Runner, gradients: bool, kept: Iterable[Point]) -> tuple[int, int, int]:
    """Generous bytes for each token, each cell of attention's grid, and each position that is read."""
    anatomy, size = runner.model.anatomy, runner.model.dtype.itemsize
    heads, layers = anatomy.n_heads * anatomy.head_width, len(anatomy.layers)
    token, cell = 3 * anatomy.inner_width + 4 * anatomy.width + 2 * heads, 4 * heads
    if gradients:  # The screen holds two graphs, which share their first layers.
        token, cell = (x + 3 * x * layers // 2 for x in (token, cell))
    else:
        token += (anatomy.width + heads) * layers
    if anatomy.features:
        token += (8 if gradients else 4) * len(anatomy.features.directions)
    token += sum(math.prod(anatomy.shape(point)) for point in kept)
    return size * token, size * cell, 4 * 6 * anatomy.vocabulary

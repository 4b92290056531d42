"""Cut examples into blocks that fit the memory budget."""

import math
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
    token_bytes, read_bytes = _costs(runner, gradients)
    model = runner.model
    token_bytes += model.dtype.itemsize * sum(math.prod(model.anatomy.shape(point)) for point in kept)
    on_cpu = model.device.type == "cpu"
    blocks: list[list[int]] = []
    sequences = reads = 0
    for index in sorted(range(len(examples)), key=lambda i: (examples[i].length, examples[i].context)):
        example = examples[index]
        stems = example.stems
        own_sequences, own_reads = len(stems), 1 + sum(map(len, stems))
        sequences, reads = sequences + own_sequences, reads + own_reads
        cells = sequences * max(example.length, len(example.donor or ()))
        full = cells * token_bytes + reads * read_bytes > runner.memory or (on_cpu and cells > _CPU_TOKENS)
        if full or not blocks:
            blocks.append([])
            sequences, reads = own_sequences, own_reads
        blocks[-1].append(index)
    return blocks


def _costs(runner: Runner, gradients: bool) -> tuple[int, int]:
    """Generous bytes for each token, and for each position whose logits are read."""
    anatomy = runner.model.anatomy
    heads = anatomy.n_heads * anatomy.head_width
    working = 3 * anatomy.inner_width + 4 * anatomy.width + 6 * heads
    # The screen holds two graphs, which share their first layers.
    kept = 3 * working // 2 if gradients else anatomy.width + heads
    return runner.model.dtype.itemsize * (working + kept * len(anatomy.layers)), 4 * 6 * anatomy.vocabulary

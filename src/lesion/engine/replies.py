"""Generate under many sets of edits, without reading each prompt anew for each."""

from collections.abc import Iterator, Sequence

import numpy as np

from lesion.data.examples import Example, Tokens
from lesion.engine import stages
from lesion.engine.batching import Blocks
from lesion.engine.edits import INTACT, Edits
from lesion.engine.generation import Cache, Decoding
from lesion.engine.passes import Needs
from lesion.engine.records import Arrays
from lesion.engine.runner import START, Runner
from lesion.engine.sweep import sharing_order
from lesion.engine.work import Trial
from lesion.progress import SILENT, Progress


def generate_each(
    runner: Runner,
    examples: Sequence[Example],
    edit_sets: Sequence[Edits],
    decoding: Decoding,
    progress: Progress = SILENT,
) -> list[list[Tokens]]:
    """[edit sets][examples] what `generation.generate` gives. The edits take no values from other runs.

    Edits at every position resume from the first layer where they differ from the last set run. If all are
    at some positions, only the tokens from there on are computed again.
    """
    examples, needs = decoding.with_room(examples), Needs(edit_sets)
    needs.keys_values = True
    places = {edit.target.at for edits in edit_sets for edit in edits}
    order = sharing_order([Trial(edits) for edits in edit_sets])
    made: list[list[Tokens]] = [[()] * len(examples) for _ in edit_sets]
    blocks = Blocks(runner, examples, kept=needs.points(runner.model.n_layers))

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        own, chosen = blocks.of(indices), [order[step] for step in steps]
        cache, late = Cache(runner, own, needs), None
        if places and None not in places:
            marked = sum((cache.block.inside(place) for place in places), cache.block.inside((-1,)))
            late = cache.block.downstream(marked).nonzero()[:, 0]
            cache.steps(INTACT, None)(list(range(len(own))), [()] * len(own))
        for before, place in zip([None, *chosen], chosen, strict=False):
            edits = edit_sets[place]
            changed = edits ^ edit_sets[before] if before is not None and late is None else INTACT
            step = cache.steps(edits, late, min((edit.target.point for edit in changed), default=START))
            yield tuple(map(np.array, decoding.run(own, step)))

    about = "replies", edit_sets, decoding
    for piece in stages.by_step(blocks, about, len(order), work, progress, text=True):
        for index, tokens in zip(piece.indices, piece.values, strict=True):
            made[order[piece.step]][index] = tuple(tokens.tolist())
    return made

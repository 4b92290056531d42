"""Generate under many sets of edits, without reading each prompt anew for each."""

from collections.abc import Iterator, Sequence

import numpy as np

from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import INTACT, Edits, Intervention
from lesion.engine.forward.passes import Needs
from lesion.engine.forward.runner import START, Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.measure.generation import Decoding, KVCache
from lesion.engine.measure.sweep import sharing_order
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
    order = sharing_order([Intervention(edits) for edits in edit_sets])
    made: list[list[Tokens]] = [[()] * len(examples) for _ in edit_sets]
    batches = Batches(runner, examples, kept=needs.points(runner.model.n_layers))

    def work(indices: list[int], steps: list[int]) -> Iterator[Arrays]:
        batch, chosen = batches.of(indices), [order[step] for step in steps]
        cache, late = KVCache(runner, batch, needs), None
        if places and None not in places:
            marked = sum((cache.batch.inside(place) for place in places), cache.batch.inside((-1,)))
            late = cache.batch.downstream(marked).nonzero()[:, 0]
            cache.steps(INTACT, None)(list(range(len(batch))), [()] * len(batch))
        for before, place in zip([None, *chosen], chosen, strict=False):
            edits = edit_sets[place]
            changed = edits ^ edit_sets[before] if before is not None and late is None else INTACT
            step = cache.steps(edits, late, min((edit.target.point for edit in changed), default=START))
            yield tuple(map(np.array, decoding.run(batch, step)))

    about = "replies", edit_sets, decoding
    for piece in loop.by_step(batches, about, len(order), work, progress, text=True):
        for index, tokens in zip(piece.indices, piece.values, strict=True):
            made[order[piece.step]][index] = tuple(tokens.tolist())
    return made

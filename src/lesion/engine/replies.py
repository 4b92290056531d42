"""Generate under many sets of edits, without reading each prompt anew for each."""

from collections.abc import Sequence

from lesion.data.examples import Example, Tokens
from lesion.engine.batching import release_memory, split_blocks
from lesion.engine.edits import INTACT, Edits
from lesion.engine.generation import Cache, Decoding
from lesion.engine.passes import Needs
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
    blocks = split_blocks(runner, examples, kept=needs.points(runner.model.n_layers))
    for indices in progress.track(blocks, len(blocks)):
        release_memory()
        own = [examples[i] for i in indices]
        cache, late = Cache(runner, own, needs), None
        if places and None not in places:
            marked = sum((cache.block.inside(place) for place in places), cache.block.inside((-1,)))
            late = cache.block.downstream(marked).nonzero()[:, 0]
            cache.steps(INTACT, None)(list(range(len(own))), [()] * len(own))
        for before, place in zip([None, *order], order, strict=False):
            edits = edit_sets[place]
            changed = edits ^ edit_sets[before] if before is not None and late is None else INTACT
            step = cache.steps(edits, late, min((edit.target.point for edit in changed), default=START))
            for index, tokens in zip(indices, decoding.run(own, step), strict=True):
                made[place][index] = tokens
        del cache, step  # Free this block before the next is built.
    return made

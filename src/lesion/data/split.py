"""Share prompts out between finding and checking, and pair them with donors."""

from collections.abc import Sequence
from dataclasses import replace

from lesion.data.examples import Example, Tokens
from lesion.stats.seeds import stream


def hold_out(examples: Sequence[Example], fraction: float, seed: int) -> tuple[list[Example], list[Example]]:
    """(to search on, held out). Copies of a prompt stay together, or the check would not be fresh."""
    first_rows: dict[Tokens, int] = {}
    for example in examples:
        first_rows.setdefault(example.context, example.row)
    order = sorted(first_rows, key=lambda context: stream(seed, "holdout", first_rows[context]).random())
    held = set(order[: min(round(fraction * len(order)), len(order) - 1)])
    return [e for e in examples if e.context not in held], [e for e in examples if e.context in held]


def with_donors(examples: Sequence[Example], pool: Sequence[Example], seed: int) -> list[Example]:
    """Give each example a different prompt of the pool as its donor."""
    contexts = list(dict.fromkeys(example.context for example in pool))
    if len(contexts) < 2:
        raise ValueError("the pool needs two different prompts")
    paired = []
    for example in examples:
        rng = stream(seed, "donor", example.row)
        donor = example.context
        while donor == example.context:
            donor = contexts[rng.integers(len(contexts))]
        paired.append(replace(example, donor=donor))
    return paired

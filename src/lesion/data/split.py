"""Share prompts out between finding and checking, and pair them with donors."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from lesion.data.examples import Example, Tokens
from lesion.stats.seeds import stream


def hold_out(
    examples: Sequence[Example], fraction: float, seed: int, groups: Sequence[Hashable] | None = None
) -> tuple[list[Example], list[Example]]:
    """(to search on, held out). Copies of a prompt stay together, or the check would not be fresh.

    With a group for each row, whole groups are held out, and a copy goes with its first's.
    """
    keys: dict[Tokens, Hashable] = {}
    first_rows: dict[Hashable, int] = {}
    for example in examples:
        key = keys.setdefault(example.context, example.context if groups is None else groups[example.row])
        first_rows.setdefault(key, example.row)
    order = sorted(first_rows, key=lambda key: stream(seed, "holdout", first_rows[key]).random())
    count = max(round(fraction * len(order)), groups is not None and fraction > 0)
    held = set(order[: min(count, len(order) - 1)])
    return [e for e in examples if keys[e.context] not in held], [
        e for e in examples if keys[e.context] in held
    ]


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

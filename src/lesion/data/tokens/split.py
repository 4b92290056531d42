"""Count each prompt once, share prompts out between finding and checking, and pair them with donors."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from lesion.data.prompts.prompt import Prompt
from lesion.data.tokens.alignment import borrowing
from lesion.data.tokens.examples import Example
from lesion.stats.seeds import stream


def with_copies(examples: Sequence[Example], prompts: Sequence[Prompt]) -> list[Example]:
    """Mark the rows whose prompt an earlier row has too, apart from the spaces around it."""
    firsts: dict[Hashable, int] = {}
    marked = []
    for example in examples:
        prompt = prompts[example.row]
        text = tuple(content.strip() for _, content in prompt.messages or [("", prompt.text)])
        key = (text, prompt.answers * prompt.whole_sentences) if prompt.source is None else prompt.source
        first = firsts.setdefault(key, example.row)
        marked.append(example if first == example.row else replace(example, copies=first))
    return marked


def without_repeats(examples: Sequence[Example]) -> list[Example]:
    """The first of each set of rows that would be run and scored alike."""
    distinct: dict[Hashable, Example] = {}
    for own in examples:
        distinct.setdefault((own.context, own.answers, own.wrong_answers, own.donor, own.spans), own)
    return list(distinct.values())


def hold_out(
    examples: Sequence[Example], fraction: float, seed: int, groups: Sequence[Hashable] | None = None
) -> tuple[list[Example], list[Example]]:
    """(to search on, held out). Copies of a prompt stay together, or the check would not be fresh.

    With a group for each row of the input, whole groups are held out, and a copy goes with its first's.
    """
    keys = [example.original if groups is None else groups[example.original] for example in examples]
    first_rows: dict[Hashable, int] = {}
    for key, example in zip(keys, examples, strict=True):
        first_rows.setdefault(key, example.row)
    order = sorted(first_rows, key=lambda key: stream(seed, "holdout", first_rows[key]).random())
    count = max(round(fraction * len(order)), groups is not None and fraction > 0)
    held = set(order[: min(count, len(order) - 1)])
    sides = [(key in held, example) for key, example in zip(keys, examples, strict=True)]
    return [example for out, example in sides if not out], [example for out, example in sides if out]


def donor_pool(examples: Sequence[Example]) -> list[Example]:
    """The first example with each context. Empty unless they hold two different prompts."""
    firsts: dict[Hashable, Example] = {}
    for example in examples:
        firsts.setdefault(example.context, example)
    return list(firsts.values()) if len({example.original for example in firsts.values()}) > 1 else []


def with_donors(examples: Sequence[Example], pool: Sequence[Example], seed: int) -> list[Example]:
    """Give each example a different prompt of the pool as its donor."""
    if not (donors := donor_pool(pool)):
        raise ValueError("the pool needs two different prompts")
    paired = []
    for example in examples:
        rng, donor = stream(seed, "donor", example.row), example
        while donor.context == example.context or donor.original == example.original:
            donor = donors[rng.integers(len(donors))]
        paired.append(borrowing(example, donor))
    return paired

"""Count each prompt once, share prompts out between finding and checking, and pair them with donors."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from operator import attrgetter

from lesion.data.prompts.prompt import Prompt
from lesion.data.tokens.alignment import borrowing
from lesion.data.tokens.examples import Example
from lesion.stats.seeds import stream


def with_copies(examples: Sequence[Example], prompts: Sequence[Prompt]) -> list[Example]:
    """Mark the rows whose prompt an earlier row has too, apart from the spaces around it."""

    def key(example: Example) -> Hashable:
        prompt = prompts[example.row]
        text = tuple(content.strip() for _, content in prompt.messages or [("", prompt.text)])
        return (text, prompt.answers * prompt.whole_sentences) if prompt.source is None else prompt.source

    firsts = _firsts(examples, key)
    rows = ((example, firsts[key(example)].row) for example in examples)
    return [example if first == example.row else replace(example, copies=first) for example, first in rows]


def _firsts(examples: Sequence[Example], key: Callable[[Example], Hashable]) -> dict[Hashable, Example]:
    """The first example with each key, in their order."""
    firsts: dict[Hashable, Example] = {}
    for example in examples:
        firsts.setdefault(key(example), example)
    return firsts


def without_repeats(examples: Sequence[Example]) -> list[Example]:
    """The first of each set of rows that would be run and scored alike."""
    key = attrgetter("context", "answers", "wrong_answers", "donor", "spans")
    return list(_firsts(examples, key).values())


def hold_out(
    examples: Sequence[Example], fraction: float, seed: int, groups: Sequence[Hashable] | None = None
) -> tuple[list[Example], list[Example]]:
    """The examples to search on, and those held out. Copies of a prompt stay on one side.

    With a group for each row of the input, whole groups are held out, and a copy goes with its first's.
    """

    def key(example: Example) -> Hashable:
        return example.original if groups is None else groups[example.original]

    firsts = _firsts(examples, key)
    order = sorted(firsts, key=lambda group: stream(seed, "holdout", firsts[group].row).random())
    count = max(round(fraction * len(order)), groups is not None and fraction > 0)
    held = set(order[: min(count, len(order) - 1)])
    search = [example for example in examples if key(example) not in held]
    return search, [example for example in examples if key(example) in held]


def mirrors(examples: Sequence[Example], n_rows: int) -> list[str]:
    """A label for each row, shared by a pair and its reverse, since the one gives the other away."""
    pairs = {(example.context, example.donor): example.row for example in reversed(examples)}
    labels = {
        example.row: min(
            pairs[example.context, example.donor],
            pairs.get((example.donor or (), example.context), example.row),
        )
        for example in examples
    }
    return [str(labels.get(row)) for row in range(n_rows)]


def donor_pool(examples: Sequence[Example]) -> list[Example]:
    """The first example with each context. Empty unless they hold two different prompts."""
    pool = list(_firsts(examples, attrgetter("context")).values())
    return pool if len({example.original for example in pool}) > 1 else []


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

"""Which tokens of different prompts play the same part, and so are averaged together."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lesion.data.tokens.alignment import aligned, stretches
from lesion.data.tokens.examples import Example, Tokens, shared_start

FEWEST = 4
"""Prompts in a slot. A mean over fewer would keep much of what it is meant to remove."""
MOST_TEMPLATES = 64
"""Each costs a separate table of means."""

Frame = tuple[tuple[bool, ...], frozenset[int]]
"""Whether each stretch of a prompt is a span, and the tokens of those that are not."""
_Key = tuple[Hashable, ...]


@dataclass(frozen=True)
class Slots:
    """Groups of tokens that share one mean in the mean ablation.

    A token takes the finest slot that enough prompts filled: its place in its template, or else in or near a
    span, or else its distance from the end. The first token has a separate slot, since it is an outlier.
    """

    distances: int
    """The first this many slots go by distance. Greater distances share the last of them."""
    finer: Mapping[Hashable, int] = field(default_factory=dict)
    frames: Mapping[Frame, int] = field(default_factory=dict)
    """Templates that were told from the text, for prompts that name none."""
    starts: Mapping[Hashable, Tokens] = field(default_factory=dict)
    """What all prompts of a template start with, such as a system message. None stands for all prompts."""

    def __len__(self) -> int:
        return self.distances + len(self.finer)

    def by_distance(self, size: int) -> list[int]:
        return [0] + [min(max(distance, 1), self.distances - 1) for distance in range(size - 1, 0, -1)]

    def of(self, example: Example) -> list[int]:
        """The slot of each of `length` tokens. Those after the prompt take its last token's."""
        slots = self.by_distance(len(example.context))
        if self.finer:
            for position, keys in _keys(example, self.frames, self.starts):
                slots[position] = next((self.finer[k] for k in keys if k in self.finer), slots[position])
        return slots + [slots[-1] or 1] * (example.length - len(slots))

    def filled_by(self, example: Example, paired: bool) -> list[tuple[int, int]]:
        """(position, slot) for the tokens of a reference: the prompt, or if `paired` its counterfactual."""
        pairs = list(enumerate(self.by_distance(len(reference(example, paired)))))
        if self.finer:
            there = _in_reference(example, paired)
            for position, keys in _keys(example, self.frames, self.starts):
                if there[position]:
                    pairs += [(there[position], self.finer[key]) for key in keys if key in self.finer]
        return pairs


def reference(example: Example, paired: bool) -> Tokens:
    return example.donor if paired and example.donor else example.context


def _in_reference(example: Example, paired: bool) -> Sequence[int]:
    """The reference's position for each of the prompt's."""
    return (aligned(example) or example).donor_positions() if paired else range(example.length)


def fit(examples: Sequence[Example], paired: bool) -> Slots:
    """The slots that these references fill well enough."""
    # Up to the median length, each slot by distance averages at least half of the prompts.
    distances = max(2, statistics.median_low(len(reference(example, paired)) for example in examples))
    frames = _frames([example for example in examples if example.template is None])
    members: dict[Hashable, set[Tokens]] = defaultdict(set)
    templates = [_template(example, frames) for example in examples]
    common = dict(Counter(templates).most_common(MOST_TEMPLATES))
    enough = max(2, min(FEWEST, len({example.context for example in examples})))
    starts: dict[Hashable, Tokens] = {}
    for example, template in zip(examples, templates, strict=True):
        for name in (None, template if common.get(template, 0) >= enough else None):
            start = starts.get(name, example.context)
            starts[name] = start[: shared_start(start, example.context[:-1])]
    for example in examples:
        there = _in_reference(example, paired)
        for position, keys in _keys(example, frames, starts):
            for key in keys if there[position] else ():
                if (key[0] != "template" or key[1] in common) and len(members[key]) < FEWEST:
                    members[key].add(example.context)
    keys_kept = [key for key, contexts in members.items() if len(contexts) >= enough]
    return Slots(distances, {key: distances + i for i, key in enumerate(keys_kept)}, frames, starts)


def _frame(example: Example) -> Frame:
    parts = stretches(example)
    between = frozenset(example.context[p] for name, part in parts if not name for p in part)
    return tuple(bool(name) for name, _ in parts), between


def _like(frame: Frame, frames: Mapping[Frame, int]) -> Iterator[int]:
    """The templates of the frames that are cut alike, and that share half of their tokens with this one."""
    for (cut, tokens), number in frames.items():
        if cut == frame[0] and 2 * len(tokens & frame[1]) >= max(len(tokens), len(frame[1])):
            yield number


def _frames(examples: Sequence[Example]) -> dict[Frame, int]:
    """Each frame's template. Two that one prompt resembles are merged, lest a mean keep a variable."""
    distinct, frames = list(dict.fromkeys(map(_frame, examples))), dict[Frame, int]()
    for frame in distinct:
        if len(frames) < 4 * MOST_TEMPLATES and next(_like(frame, frames), None) is None:
            frames[frame] = len(frames)
    for frame in distinct:
        if len(found := set(_like(frame, frames))) > 1:
            frames = {other: min(found) if number in found else number for other, number in frames.items()}
    return frames


def _template(example: Example, frames: Mapping[Frame, int]) -> Hashable:
    frame = _frame(example)
    return next(_like(frame, frames), None) if example.template is None else (example.template, frame[0])


def _keys(
    example: Example, frames: Mapping[Frame, int], starts: Mapping[Hashable, Tokens]
) -> Iterator[tuple[int, list[_Key]]]:
    """Each position but the first, with its keys from fine to coarse."""
    template, parts = _template(example, frames), stretches(example)
    by_all = shared_start(starts.get(None, ()), example.context[:-1])
    by_template = shared_start(starts.get(template, ()), example.context[:-1])
    for number, (name, part) in enumerate(parts):
        for position in filter(None, part):
            if position < max(by_all, by_template):
                key = ("start", position) if position < by_all else ("template", template, position)
                yield position, [key]
                continue
            distance = min(part[-1] - position, 1) if name else part[-1] - position
            keys: list[_Key] = [] if template is None else [("template", template, number, distance)]
            if name:
                keys.append(("in", name, distance))
            elif number and position == part[0] and position < len(example.context) - 1:
                keys.append(("after", parts[number - 1][0]))
            elif len(parts) > 1:
                keys.append(("before", parts[number + 1][0] if number + 1 < len(parts) else "", distance))
            yield position, keys

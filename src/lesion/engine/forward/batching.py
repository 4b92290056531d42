"""Cut examples into batches that fit the memory budget, and cut them smaller when memory runs out."""

import ctypes
import gc
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeVar

import torch

from lesion.data.tokens.examples import Example
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.journal import CutShortError
from lesion.progress import SILENT, Progress
from lesion.units import HookPoint

# On a CPU, products are no faster past this size, and temporaries fall out of its cache.
_CPU_TOKENS = 2048
# A pass is the least that can be saved, so a large model gets fewer: this many multiply-adds, a few seconds'
# worth. Under the floor, reading the weights would take longer than using them.
_CPU_WORK, _FEWEST_TOKENS = 4e11, 256

REMEDIES = "try --dtype bfloat16, or --device-map auto with a lower --max-memory"
T = TypeVar("T")
Task = tuple[list[int], list[int]]
"""A batch's indices into the examples, and the steps to take on it."""


class _Size(NamedTuple):
    """What a batch holds, if its examples share no prefix."""

    tokens: int = 0
    later: int = 0
    """The tokens that follow the prompts."""
    sequences: int = 0
    longest: int = 0
    reads: int = 0

    def plus(self, example: Example) -> "_Size":
        stems, longer = example.stems, max(0, len(example.donor or ()) - len(example.context))
        answered = sum(map(len, stems))
        return _Size(
            self.tokens + len(example.context) + len(example.after) + longer + answered,
            self.later + len(example.after),
            self.sequences + len(stems),
            max(self.longest, example.length + longer),
            self.reads + len(example.energy_positions) + answered,
        )

    def bytes(self, token: int, sequence: int, cell: int, read: int) -> int:
        return token * self.tokens + (sequence + cell * self.longest) * self.sequences + read * self.reads


@dataclass(frozen=True)
class Batches:
    """Examples, with what decides how many of them go in a batch."""

    runner: Runner
    examples: Sequence[Example]
    gradients: bool = False
    kept: Collection[HookPoint] = ()
    """The points whose values are held for every token, besides the activation cache."""
    groups: Sequence[int] | None = None
    """A number for each example. Those of different numbers share no batch."""
    ordered: bool = False
    """Keep the examples in the order given. Otherwise like lengths and like prefixes end up together."""
    stack: int = 1
    """The most copies of a batch that one pass is to hold."""
    values_per_token: int = 0
    """For work that is not made of ordinary passes, this takes the place of what those would hold."""

    def of(self, indices: Iterable[int]) -> list[Example]:
        return [self.examples[index] for index in indices]

    def cut(self, indices: Sequence[int] | None = None) -> list[list[int]]:
        """Indices into the examples, a list a batch. One that exceeds the budget gets a batch of its own."""
        grouped, examples = defaultdict(list), self.examples
        for index in range(len(examples)) if indices is None else indices:
            grouped[self.group(index)].append(index)
        for group in () if self.ordered else grouped.values():
            group.sort(key=lambda index: (examples[index].length, examples[index].context))
        return [batch for group in grouped.values() for batch in self._fill(group)]

    def _fill(self, order: list[int]) -> list[list[int]]:
        """Put examples into a batch until it is full, and then start the next."""
        model, anatomy, costs = self.runner.model, self.runner.model.anatomy, self._costs()
        most_tokens = most_at_once = math.inf
        if model.device.type == "cpu":
            weights = len(anatomy.layers) * anatomy.layer_weights
            most_tokens, most_at_once = _CPU_TOKENS, max(_CPU_WORK / weights, _FEWEST_TOKENS)
        batches: list[list[int]] = []
        size = _Size()
        for index in order:
            example, longest = self.examples[index], size.longest
            size, given = size.plus(example), len(example.context) + len(example.after)
            donor = len(example.donor or example.context) - len(example.context)
            model.check_rope(example.row, given, example.length, given + donor, example.length + donor)
            # Tokens that follow a prompt are generated one by one, which is fast only for many prompts.
            too_many = size.tokens > most_tokens or size.tokens - size.later > most_at_once
            too_many |= model.crosses_rope(longest, example.length)
            if not batches or too_many or size.bytes(*costs) > self.runner.memory:
                batches.append([])
                size = _Size().plus(example)
            batches[-1].append(index)
        return batches

    def copies(self, indices: Iterable[int]) -> int:
        """How many copies of a batch one pass may hold. The batch's own cache stays beside them."""
        size = reduce(_Size.plus, self.of(indices), _Size())
        return max(min(self.runner.memory // size.bytes(*self._costs()) - 1, self.stack), 1)

    def _costs(self) -> tuple[int, int, int, int]:
        """Generous bytes for each token, sequence, cell of attention's grid, and position that is read."""
        anatomy, size = self.runner.model.anatomy, self.runner.model.dtype.itemsize
        heads, layers = anatomy.n_heads * anatomy.head_width, len(anatomy.layers)
        token, cell = 3 * anatomy.inner_width + 4 * anatomy.width + 2 * heads, 4 * heads
        if self.gradients:  # The screen holds two graphs, which share their first layers.
            token, cell = (x + 3 * x * layers // 2 for x in (token, cell))
        else:
            token += (anatomy.width + heads) * layers
        if anatomy.features:
            token += (8 if self.gradients else 4) * len(anatomy.features.directions)
        token += sum(math.prod(anatomy.shape(point)) for point in self.kept)
        held = sum(layer.recurrence is not None for layer in anatomy.layers) * 3 // 2 if self.gradients else 0
        sequence, scanned = ((1 + held) * own for own in anatomy.recurrence_bytes)
        return (
            size * (self.values_per_token or token),
            sequence,
            size * cell + scanned,
            4 * 6 * anatomy.vocabulary,
        )

    def group(self, index: int) -> int:
        return 0 if self.groups is None else self.groups[index]

    def run(
        self, tasks: Iterable[Task], work: Callable[[list[int], list[int]], Iterable[T]]
    ) -> Iterator[tuple[list[int], int, T]]:
        """`work` gives a value for each of a task's steps. Yields (indices, step, value).

        When memory runs out, the runner's budget is halved for good, and the steps that are left are taken
        on smaller stacks or batches.
        """
        waiting = list(tasks)[::-1]
        while waiting:
            indices, steps = waiting.pop()
            if len(parts := self.cut(indices)) > 1:
                waiting += [(part, steps) for part in reversed(parts)]
                continue
            release_memory()
            taken = 0
            try:
                for value in work(indices, steps):
                    yield indices, steps[taken], value
                    taken += 1
                    del value
                continue
            except (MemoryError, RuntimeError) as error:
                if not is_exhausted(error):
                    raise
            # Only here, past the handler, does the error no longer hold the batch's tensors.
            self._shrink(indices)
            waiting.append((indices, steps[taken:]))

    def each(self, work: Callable[[list[int]], T], progress: Progress = SILENT) -> Iterator[T]:
        """What `work` gives on each batch, in this process alone and with nothing kept on disk."""
        with progress.meter(len(self.examples)) as advance:
            tasks = [(indices, [0]) for indices in self.cut()]
            for indices, _, value in self.run(tasks, lambda indices, _: [work(indices)]):
                yield value
                advance(len(indices))
                del value

    def _shrink(self, indices: list[int]) -> None:
        gc.collect()
        if (device := self.runner.model.device).type != "cpu":
            torch.get_device_module(device).empty_cache()
        copies = self.copies(indices)
        if len(indices) == copies == 1:
            raise CutShortError(
                f"Memory ran out on a single input of {self.examples[indices[0]].length:,} tokens. "
                f"Use shorter ones, or {REMEDIES}."
            )
        while len(self.cut(indices)) == 1 and self.copies(indices) == copies:
            self.runner.memory //= 2


def is_exhausted(error: BaseException) -> bool:
    """Whether memory ran out. Only CUDA's allocator has a class of error for that."""
    signs = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def release_memory() -> None:
    """Call between batches. Their sizes differ, so glibc's heap fills with holes that it would keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

"""The one loop over batches. It divides them among processes, and saves and replays their results.

A loop takes some steps, such as interventions, on each of its examples. Every process runs the whole method,
computes its share of each loop, and receives the others' shares. So all go on with the same values. A resumed
run does the same, with the finished pieces from the journal.

`about` must hold all that the work depends on, besides the model and the examples, and start with a name.
Pieces come in any order and in batches of any size. Each step on each example is in exactly one of them.
"""

import io
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, starmap

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.engine.forward.batching import Batches, Task
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs import job, records
from lesion.engine.jobs.digests import OpaqueError, digest, software
from lesion.engine.jobs.journal import Journal
from lesion.engine.jobs.records import Arrays, Piece
from lesion.progress import SILENT, Progress

Work = Callable[[list[int], list[int]], Iterable[Arrays]]
"""(a batch's indices, some of the steps in rising order) → the values of each of those steps."""
_Run = Callable[[list[Task]], Iterator[tuple[list[int], int, Arrays]]]

# Running sums are saved, and processes exchange results, this often: less if it takes a tenth of the time.
_SAVE_SECONDS = 5
# A process that holds this much for the others sends it without waiting for that time.
_ROUND_BYTES = 2**24


def by_step(
    batches: Batches,
    about: object,
    steps: int,
    work: Work,
    progress: Progress = SILENT,
    *,
    text: bool = False,
) -> Iterator[Piece]:
    """`text` says that the values are tokens which may repeat the input, so --no-text does not save them."""
    loop = _Loop(batches.runner, [about, steps, batches.examples, batches.groups], text=text)
    return loop.pieces(batches.cut(), steps, partial(batches.run, work=work), progress)


def fetched(values: Iterable[Tensor]) -> Iterator[Arrays]:
    """Each step's values, for `by_step`. An accelerator keeps them until the batch ends or a save is due."""
    steps = iter(values)
    for first in steps:
        held, due = [first], time.monotonic() + _SAVE_SECONDS
        while not first.is_cpu and time.monotonic() < due and (more := next(steps, None)) is not None:
            held.append(more)
        parts = torch.cat([own.flatten() for own in held]).cpu().split([own.numel() for own in held])
        yield from ((part.view(own.shape).numpy(),) for part, own in zip(parts, held, strict=True))


def by_batch(
    batches: Batches,
    about: object,
    work: Callable[[list[int]], Arrays],
    progress: Progress = SILENT,
    *,
    text: bool = False,
) -> Iterator[tuple[list[int], Arrays]]:
    """A loop of one step. Gives each batch's indices and values."""
    for piece in by_step(batches, about, 1, lambda indices, _: [work(indices)], progress, text=text):
        yield piece.indices, piece.values


def by_example(
    batches: Batches, about: object, shape: Sequence[int], work: Callable[..., Tensor], progress: Progress
) -> NDArray[np.float64]:
    """[*shape, examples] from the [*shape, B] that `work` gives for a batch's indices."""
    found = np.zeros((*shape, len(batches.examples)))
    for indices, (values,) in by_batch(batches, about, lambda some: (work(some).cpu().numpy(),), progress):
        found[..., indices] = values
    return found


def totals(
    batches: Batches, about: object, work: Callable[[list[int]], Arrays], progress: Progress = SILENT
) -> Iterator[tuple[int, Arrays]]:
    """Each group's float64 sums of what its batches give. Pieces may be large, so only the sums are kept."""
    sizes = Counter(map(batches.group, range(len(batches.examples))))
    loop = _Loop(batches.runner, [about, batches.examples, batches.groups])
    loop.group, run = batches.group, partial(batches.run, work=lambda indices, _: [work(indices)])
    sums, unsaved = dict[int, Piece](), set[int]()
    due = time.monotonic() + _SAVE_SECONDS
    for piece in loop.pieces(batches.cut(), 1, run, progress):
        group = batches.group(piece.indices[0])
        sums[group] = _add(sums.get(group), piece)
        unsaved |= set() if loop.replaying else {group}
        finished = len(sums[group].indices) == sizes[group]
        del piece
        if loop.journal and ((now := time.monotonic()) >= due or finished):
            for changed in unsaved:
                loop.journal.replace(f"{loop.key}-{changed}", sums[changed].encode())
            unsaved.clear()
            due = time.monotonic() + _interval(now)
        if finished:
            yield group, sums.pop(group).values


def total(
    batches: Batches, about: object, work: Callable[[list[int]], Arrays], progress: Progress = SILENT
) -> Arrays:
    """`totals` of examples that are all of one group."""
    ((_, sums),) = totals(batches, about, work, progress)
    return sums


def each(
    runner: Runner | None,
    about: object,
    count: int,
    work: Callable[[int], Arrays],
    progress: Progress = SILENT,
) -> Iterator[tuple[int, Arrays]]:
    """A loop over `count` numbered parts, such as fits. The runner is None if they use no model."""

    def run(tasks: list[Task]) -> Iterator[tuple[list[int], int, Arrays]]:
        return ((indices, 0, work(indices[0])) for indices, _ in tasks)

    pieces = _Loop(runner, [about, count]).pieces([[number] for number in range(count)], 1, run, progress)
    return ((piece.indices[0], piece.values) for piece in pieces)


class _Loop:
    """One loop, with the current job's journal and processes."""

    def __init__(self, runner: Runner | None, about: object, *, text: bool = False) -> None:
        current = job.current()
        self._processes, self.replaying = current.processes, True
        self.group: Callable[[int], int] | None = None
        """Each example's group, if only the groups' sums are wanted. The caller then saves those."""
        self.journal: Journal | None = None
        if not (current.journal or current.processes):
            return
        content = [software(), runner and runner.model.identity(), about]
        # Every process must agree on this hash, even if they round differently.
        self._outline = digest(content, outline=True) if current.processes else ""
        if current.journal and (current.keep_text or not text):
            # A user's function may have changed since the last run, so its work is not saved.
            with suppress(OpaqueError):
                self.key, self.journal = digest(content), current.journal

    def pieces(self, batches: list[list[int]], steps: int, run: _Run, progress: Progress) -> Iterator[Piece]:
        """Replay the journal, then compute and save the rest."""
        done = np.zeros((steps, sum(map(len, batches))), dtype=bool)
        groups = dict.fromkeys(self.group(batch[0]) for batch in batches) if self.group else [0]
        files = (self.journal.read(f"{self.key}-{number}") for number in groups if self.journal)
        for piece in self._pooled(map(Piece.decode, chain.from_iterable(files))):
            done[piece.step, piece.indices] = True
            yield piece
            del piece
        if done.any() and self.journal and self.journal.resumes:
            progress = progress.at(f"{progress.label} (resumed at {done.mean():.0%})")
        tasks, self.replaying = _pending(batches, done), False
        if processes := self._processes:
            # All take the first's batches, since another's GPU may have more or less room.
            plan = processes.gather(self._outline, b"" if processes.rank else json.dumps(tasks).encode())[0]
            tasks = _share(json.loads(plan), processes.rank, processes.size)
        with progress.meter(int((~done).sum())) as advance:
            for piece in self._pooled(starmap(Piece, run(tasks))):
                if self.journal and not self.group:
                    self.journal.append(f"{self.key}-0", piece.encode())
                advance(len(piece.indices))
                yield piece
                del piece

    def _pooled(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """From this process's pieces, those of all. They work for a few seconds, exchange, and repeat."""
        if not (processes := self._processes):
            yield from pieces
            return
        seconds = _SAVE_SECONDS
        while any(processes.numbers(self._outline, len(message := self._round(pieces, seconds)))):
            started = time.monotonic()
            for received in processes.gather(self._outline, message):
                yield from map(Piece.decode, records.read(io.BytesIO(received)))
            # All must work equally long, or some would stand waiting.
            seconds = max(processes.numbers(self._outline, _interval(started)))

    def _round(self, pieces: Iterator[Piece], seconds: int) -> bytes:
        """The pieces of the next few seconds, as records. It is empty once there are no more."""
        held, size, due = dict[int, Piece](), 0, time.monotonic() + seconds
        for piece in pieces:
            slot = self.group(piece.indices[0]) if self.group else len(held)
            size += 0 if slot in held else sum(array.nbytes for array in piece.values)
            held[slot] = _add(held.get(slot), piece) if self.group else piece
            if time.monotonic() >= due or (len(held) > 1 and size > _ROUND_BYTES):
                break
        message = io.BytesIO()
        for piece in held.values():
            records.write(message, piece.encode())
        return message.getvalue()


def _interval(started: float) -> int:
    """Seconds to work before saving or exchanging again, given when the last such pause began."""
    return max(_SAVE_SECONDS, round(10 * (time.monotonic() - started)))


def _pending(batches: list[list[int]], done: NDArray[np.bool_]) -> list[Task]:
    """What is left of each batch. It stays whole, and so rounds as before, unless the last run cut others."""
    tasks: list[Task] = []
    for batch in batches:
        alike = defaultdict(list)
        for index in batch:
            alike[done[:, index].tobytes()].append(index)
        tasks += [(indices, np.flatnonzero(~done[:, indices[0]]).tolist()) for indices in alike.values()]
    return [task for task in tasks if task[1]]


def _share(tasks: list[Task], rank: int, size: int) -> list[Task]:
    """One process's tasks. Batches stay whole, since each costs a clean pass. The last few are split."""
    whole = max(len(tasks) - 1, 0) // size * size
    mine, turn = tasks[rank:whole:size], 0
    for indices, steps in tasks[whole:]:
        # Neighbouring steps share layers, but early ones are cheaper than late ones: so deal short runs.
        run = min(max(len(steps) // (8 * size), 1), 8)
        if dealt := [step for n, step in enumerate(steps) if (turn + n // run) % size == rank]:
            mine.append((indices, dealt))
        turn += -(-len(steps) // run)
    return mine


def _add(summed: Piece | None, piece: Piece) -> Piece:
    if summed is None:
        return Piece(list(piece.indices), 0, tuple(np.array(array, np.float64) for array in piece.values))
    summed.indices.extend(piece.indices)
    for into, array in zip(summed.values, piece.values, strict=True):
        into += array
    return summed

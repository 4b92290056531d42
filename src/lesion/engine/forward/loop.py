"""The one loop over batches. It divides them among processes, and keeps and replays what they give.

A stage takes some steps on each of its examples. Every process runs the whole method and gets every piece
of every stage, so all go on alike. A resumed run does the same, with the finished pieces from the journal.

`about` must hold all that the work depends on, besides the model and the examples, and start with a name.
Pieces come in any order and in batches of any size. Each step on each example is in exactly one of them.
"""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, starmap

import numpy as np
from numpy.typing import NDArray

from lesion.engine.forward.batching import Batches, Task
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs import job
from lesion.engine.jobs.digests import OpaqueError, digest, software
from lesion.engine.jobs.journal import Journal
from lesion.engine.jobs.records import Arrays, Piece
from lesion.engine.jobs.team import Team, out_of_step
from lesion.progress import SILENT, Progress

Work = Callable[[list[int], list[int]], Iterable[Arrays]]
"""(a batch's indices, some of the steps in rising order) → the values of each of those steps."""

# A running sum is sent or saved this often, unless that would take over a tenth of the time.
_SUM_SECONDS = 5.0
# No piece starts like this: its first eight bytes are the length of its header.
_PLAN = b"the plan"


def by_step(
    batches: Batches,
    about: object,
    steps: int,
    work: Work,
    progress: Progress = SILENT,
    *,
    text: bool = False,
) -> Iterator[Piece]:
    """With `text`, the pieces are tokens that may repeat the input's."""
    return _over(batches, about, steps, work, text=text).pieces(progress)


def by_batch(
    batches: Batches,
    about: object,
    work: Callable[[list[int]], Arrays],
    progress: Progress = SILENT,
    *,
    text: bool = False,
) -> Iterator[tuple[list[int], Arrays]]:
    """A stage of one step. Gives each batch's indices and values."""
    for piece in by_step(batches, about, 1, lambda indices, _: [work(indices)], progress, text=text):
        yield piece.indices, piece.values


def totals(
    batches: Batches, about: object, work: Callable[[list[int]], Arrays], progress: Progress = SILENT
) -> Iterator[tuple[int, Arrays]]:
    """Each group's float64 sums of what its batches give. Pieces may be large, so only the sums are kept."""
    stage = _over(batches, about, 1, lambda indices, _: [work(indices)])
    sizes, run = Counter(map(batches.group, range(stage.size))), stage.run
    stage = replace(stage, parts=tuple(sizes))
    if stage.team:
        stage = replace(stage, run=lambda tasks: _bundled(run(tasks), batches))
    sums, unsaved, timer = dict[int, Piece](), set[int](), _Timer()
    for piece in stage.pieces(progress, append=False):
        group = batches.group(piece.indices[0])
        sums[group] = _add(sums.get(group), piece)
        unsaved |= set() if piece.replayed else {group}
        finished = len(sums[group].indices) == sizes[group]
        del piece
        if stage.journal and (timer.due or finished):
            while unsaved:
                own = unsaved.pop()
                stage.journal.replace(f"{stage.key}-{own}", sums[own].encode())
            timer.restart()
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
    """A stage of numbered parts that are no batches of examples. Without a runner, no model takes part."""

    def run(tasks: list[Task]) -> Iterator[Piece]:
        return (Piece(indices, 0, work(indices[0])) for indices, _ in tasks)

    stage = _Stage(count, 1, lambda: [[n] for n in range(count)], run).named(runner, [about, count])
    return ((piece.indices[0], piece.values) for piece in stage.pieces(progress))


def _over(batches: Batches, about: object, steps: int, work: Work, *, text: bool = False) -> "_Stage":
    stage = _Stage(
        len(batches.examples), steps, batches.cut, lambda own: starmap(Piece, batches.run(own, work))
    )
    stage = stage.named(batches.runner, [about, steps, batches.examples, batches.groups])
    return replace(stage, journal=None) if text and not job.current().keep_text else stage


@dataclass(frozen=True)
class _Stage:
    size: int
    steps: int
    cut: Callable[[], list[list[int]]]
    run: Callable[[list[Task]], Iterator[Piece]]
    journal: Journal | None = None
    key: str = ""
    parts: tuple[int, ...] = (0,)
    """Each has a file in the journal."""
    team: Team | None = None
    outline: str = ""

    def named(self, runner: Runner | None, about: object) -> "_Stage":
        """The stage as part of the current job."""
        own = job.current()
        if not (own.journal or own.team):
            return self
        content = [software(), runner and runner.model.identity(), about]
        stage = replace(self, team=own.team, outline=digest(content, outline=True)) if own.team else self
        try:
            return replace(stage, journal=own.journal, key=digest(content)) if own.journal else stage
        except OpaqueError:  # What a function does cannot be known to be what it did last time.
            return stage

    def pieces(self, progress: Progress, *, append: bool = True) -> Iterator[Piece]:
        """With `append`, new pieces go to the journal."""
        team, done = self.team, np.zeros((self.steps, self.size), dtype=bool)
        if team and team.rank:
            tasks = yield from self._follow(team, done)
        else:
            tasks = yield from self._lead(done)
        if done.any() and self.journal and self.journal.resumes:
            progress = progress.at(f"{progress.stage} (resumed at {done.mean():.0%})")
        journal, left = self.journal if append else None, int((~done).sum())
        made = self.run(_share(tasks, team.rank, team.size) if team else tasks)
        with progress.meter(left) as advance:
            for piece in self._exchange(team, made, left, journal) if team else made:
                if journal and not team:
                    journal.append(f"{self.key}-0", piece.encode())
                advance(len(piece.indices))
                yield piece
                del piece

    def _lead(self, done: NDArray[np.bool_]) -> Generator[Piece, None, list[Task]]:
        """Replay the journal, and plan the rest."""
        team = self.team
        if team:
            team.post(self.outline.encode())
        files = (self.journal.read(f"{self.key}-{part}") for part in self.parts if self.journal)
        for record in chain.from_iterable(files):
            piece = replace(Piece.decode(record), replayed=True)
            done[piece.step, piece.indices] = True
            if team:
                team.post(record)
                while team.has_news:  # Its own messages come back, and would pile up.
                    team.receive()
            yield piece
        tasks = _pending(self.cut(), done)
        if team:
            team.post(_PLAN + json.dumps(tasks).encode())
            while not team.receive()[1].startswith(_PLAN):
                pass
        return tasks

    def _follow(self, team: Team, done: NDArray[np.bool_]) -> Generator[Piece, None, list[Task]]:
        if team.receive()[1] != self.outline.encode():
            raise out_of_step(team.rank)
        while not (message := team.receive()[1]).startswith(_PLAN):
            piece = Piece.decode(message)
            done[piece.step, piece.indices] = True
            yield piece
        return [(indices, steps) for indices, steps in json.loads(message.removeprefix(_PLAN))]

    def _exchange(
        self, team: Team, made: Iterator[Piece], left: int, journal: Journal | None
    ) -> Iterator[Piece]:
        """Post this process's pieces as it makes them, and give everyone's as they arrive."""
        working = True
        while left:
            if working and not team.has_news:
                own = next(made, None)
                working = own is not None
                if own is not None:
                    team.post(record := own.encode())
                    if journal:  # Now, and not when it comes back, which is after the next item.
                        journal.append(f"{self.key}-0", record)
                continue
            rank, record = team.receive()
            if journal and rank:
                journal.append(f"{self.key}-0", record)
            piece = Piece.decode(record)
            left -= len(piece.indices)
            yield piece
        next(made, None)  # Let the work end in its own way.


def _pending(batches: list[list[int]], done: NDArray[np.bool_]) -> list[Task]:
    """What is left of each batch. It stays whole, and so rounds alike, unless the last run cut otherwise."""
    tasks: list[Task] = []
    for batch in batches:
        alike = defaultdict(list)
        for index in batch:
            alike[done[:, index].tobytes()].append(index)
        tasks += [(own, np.flatnonzero(~done[:, own[0]]).tolist()) for own in alike.values()]
    return [task for task in tasks if task[1]]


def _share(tasks: list[Task], rank: int, size: int) -> list[Task]:
    """Whole batches while they go round, since each costs an intact pass. The last are dealt by steps."""
    whole = max(len(tasks) - 1, 0) // size * size
    own, turn = tasks[rank:whole:size], 0
    for indices, steps in tasks[whole:]:
        # Neighbouring steps share layers, but early ones are cheaper than late ones: so in short runs.
        run = min(max(len(steps) // (8 * size), 1), 8)
        if dealt := [step for n, step in enumerate(steps) if (turn + n // run) % size == rank]:
            own.append((indices, dealt))
        turn += -(-len(steps) // run)
    return own


def _add(summed: Piece | None, piece: Piece) -> Piece:
    if summed is None:
        return Piece(list(piece.indices), 0, tuple(np.array(own, np.float64) for own in piece.values))
    summed.indices.extend(piece.indices)
    for into, own in zip(summed.values, piece.values, strict=True):
        into += own
    return summed


def _bundled(pieces: Iterable[Piece], batches: Batches) -> Iterator[Piece]:
    summed: Piece | None = None
    timer = _Timer()
    for piece in pieces:
        if summed and batches.group(summed.indices[0]) != batches.group(piece.indices[0]):
            yield summed
            summed = None
        summed = _add(summed, piece)
        if timer.due:
            yield summed
            summed = None
            timer.restart()
    if summed:
        yield summed


class _Timer:
    """The time from `due` to `restart` is the chore's own."""

    def __init__(self) -> None:
        self._asked = time.monotonic()
        self._next = self._asked + _SUM_SECONDS

    @property
    def due(self) -> bool:
        self._asked = time.monotonic()
        return self._asked >= self._next

    def restart(self) -> None:
        now = time.monotonic()
        self._next = now + max(_SUM_SECONDS, 10 * (now - self._asked))

"""What a command's stages share: its journal and its processes. A call from Python has neither."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from lesion.engine.jobs.journal import Journal
    from lesion.engine.jobs.team import Team


class Dismissed(BaseException):
    """Ends a process whose share is done."""


@dataclass
class Job:
    journal: "Journal | None" = None
    """Only the first process has one."""
    team: "Team | None" = None
    keep_text: bool = True
    """False keeps tokens that could give the input away out of the journal."""
    hashes: "WeakKeyDictionary[Any, tuple[object, Any]]" = field(default_factory=WeakKeyDictionary)
    """Of each network's weights, with what would show a change to them."""
    workspaces: list[Path] = field(default_factory=list)
    """Folders of work outside the journal, to be deleted once the result is saved."""


_job: ContextVar[Job | None] = ContextVar("job", default=None)


def current() -> Job:
    return _job.get() or Job()


@contextmanager
def doing(job: Job) -> Iterator[None]:
    before = _job.set(job)
    try:
        yield
        go_alone()
    except Dismissed:
        pass
    finally:
        _job.reset(before)
        if job.team:
            job.team.leave(failed=True)


def go_alone() -> None:
    """What follows writes files or cannot be shared, so all processes but the first end here."""
    job = current()
    if team := job.team:
        team.leave()
        job.team = None
        if team.rank:
            raise Dismissed

"""What the loops of a command, or of a call from Python, share: its journal and its processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from lesion.engine.jobs.journal import Journal
    from lesion.engine.jobs.processes import Processes


class Dismissed(BaseException):
    """Ends a process whose share is done."""


@dataclass
class Job:
    journal: "Journal | None" = None
    """Only the first process has one."""
    processes: "Processes | None" = None
    """None when this process runs alone."""
    keep_text: bool = True
    """False keeps tokens that could give the input away out of the journal."""
    hashes: "WeakKeyDictionary[Any, tuple[object, tuple[str, str]]]" = field(
        default_factory=WeakKeyDictionary
    )
    """Each network's hashes, with the parameters' version counters at the time."""
    workspaces: list[Path] = field(default_factory=list)
    """Folders of work outside the journal, to be deleted once the result is saved."""


_job: ContextVar[Job | None] = ContextVar("job", default=None)


def is_running() -> bool:
    return _job.get() is not None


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
        if job.processes:
            job.processes.close()


def go_alone() -> None:
    """What follows writes files or cannot be shared, so all processes but the first end here."""
    job = current()
    if processes := job.processes:
        processes.finish()
        processes.close()
        job.processes = None
        if processes.rank:
            raise Dismissed

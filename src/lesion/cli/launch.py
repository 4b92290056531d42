"""One run of a command: its processes, the folder that keeps its work, and how it stops."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import typer

from lesion.engine.jobs import job
from lesion.errors import LesionError, first_line, printable

_TORCHRUN = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"}


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which a scheduler sends before it kills."""


@dataclass
class Launch(job.Job):
    target: Path | None = None
    """The work is kept beside this folder. None keeps none."""
    _work: Path | None = None
    _stack: ExitStack = field(default_factory=ExitStack)

    def keep_work(self) -> None:
        """Lock the result's folder, and save finished work beside it from here on."""
        if self.target is None or self._work or not leads():
            return
        from lesion.results.folder import claimed

        self._work = self._stack.enter_context(claimed(self.target)) / "lesion-work"

        from lesion.engine.jobs.journal import Journal

        self.journal = Journal(self._work)

    def drop_work(self) -> None:
        for folder in filter(None, [self._work, *self.workspaces]):
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        who = "" if leads() else f"In process {os.environ['RANK']}: "
        try:
            with _stopping_on_sigterm(), self._stack, job.doing(self):
                self._join()
                yield
        except KeyboardInterrupt as stop:
            asked = isinstance(stop, _Terminated)
            cause = ": this process was told to end, or another one died" if asked and _shared() else ""
            if leads():
                print(printable(f"Stopped{cause}.{self._kept()}"), file=sys.stderr, flush=True)
            raise typer.Exit(128 + (signal.SIGTERM if asked else signal.SIGINT)) from None
        except LesionError as error:
            raise LesionError(f"{who}{error}{self._kept()}") from error
        except (MemoryError, RuntimeError) as error:
            from lesion.engine.forward.batching import REMEDIES, is_exhausted

            if not is_exhausted(error):
                raise
            raise LesionError(
                f"{who}Memory ran out ({first_line(error)}). Use smaller inputs, or {REMEDIES}.{self._kept()}"
            ) from error

    def _join(self) -> None:
        if not _shared():
            return
        from lesion.engine.jobs.processes import join

        self.processes = join()
        if not leads():
            nowhere = self._stack.enter_context(Path(os.devnull).open("w"))  # noqa: SIM115
            self._stack.enter_context(redirect_stdout(nowhere))
            self._stack.enter_context(redirect_stderr(nowhere))

    def _kept(self) -> str:
        folders = [self._work.parent] if self._work and self._work.exists() else []
        folders += [folder for folder in self.workspaces if folder.exists()]
        places = " and ".join(map(str, folders))
        return places and f" The finished work is kept in {places}, and the same command goes on from it."


def current() -> Launch:
    """Every command runs as one."""
    return cast(Launch, job.current())


def leads() -> bool:
    """Whether this is the process that prints and writes."""
    return not _shared() or os.environ["RANK"] == "0"


def _shared() -> bool:
    return os.environ.keys() >= _TORCHRUN and os.environ["WORLD_SIZE"] != "1"


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A launcher repeats it, which must not cut this short.
        raise _Terminated

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield

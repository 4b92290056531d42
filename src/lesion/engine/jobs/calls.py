"""A call from Python keeps its finished work in the cache, so that it can be made again and go on."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from lesion.engine.jobs import job
from lesion.engine.jobs.journal import CutShortError, Journal
from lesion.errors import LesionError

# A shorter call leaves the disk alone.
_PATIENCE_SECONDS = 10
_KEPT_SECONDS = 7 * 24 * 3600


class CallJournal(Journal):
    """Nobody asked for it, so it never fails a call. Without room or the lock, it keeps nothing."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        super().__init__(folder)
        self._stack, self._due = stack, time.monotonic() + _PATIENCE_SECONDS * (not self.resumes)
        self._locked: bool | None = None
        self._keys: set[str] = set()
        self._sums: dict[str, bytes] = {}

    def _is_open(self) -> bool:
        if self._locked is None and time.monotonic() >= self._due:
            self._locked = False
            with suppress(OSError, NotImplementedError):  # That includes a lock that is held.
                self._folder.mkdir(parents=True, exist_ok=True)
                self._stack.enter_context(FileLock(self._folder / "lock", timeout=0))
                self._locked = True
                _remove_old(self._folder)
            # Later work is filed under these sums' exact values, which a GPU may not give twice.
            while self._sums:
                self.replace(*self._sums.popitem())
        return bool(self._locked)

    def read(self, key: str) -> Iterator[bytes]:
        self._keys.add(key)
        with suppress(CutShortError):
            yield from super().read(key) if self._is_open() else ()

    def append(self, key: str, record: bytes) -> None:
        with suppress(CutShortError):
            if self._is_open():
                super().append(key, record)

    def replace(self, key: str, record: bytes) -> None:
        with suppress(CutShortError):
            if self._is_open():
                super().replace(key, record)
            elif self._locked is None:
                self._sums[key] = record

    def drop(self) -> None:
        """Calls that differ only in their inputs share the folder, so each removes just its own work."""
        with suppress(OSError):
            for key in self._keys if self._locked else ():
                (self._folder / key).unlink(missing_ok=True)
            if self._locked and {path.name for path in self._folder.iterdir()} <= {"lock"}:
                shutil.rmtree(self._folder)


def _remove_old(mine: Path) -> None:
    for folder in set(mine.parent.iterdir()) - {mine}:
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                with FileLock(folder / "lock", timeout=0):
                    shutil.rmtree(folder)


@contextmanager
def resumable(identity: str, *, keep_text: bool) -> Iterator[None]:
    """`identity` is a digest that tells this call from others. The work is kept only if it is cut short."""
    with ExitStack() as stack:
        journal = CallJournal(Path(constants.HF_ASSETS_CACHE, "lesion", "calls", identity[:24]), stack)
        stack.enter_context(job.doing(current := job.Job(journal, keep_text=keep_text)))

        def drop() -> None:
            journal.drop()
            for folder in current.workspaces:
                shutil.rmtree(folder, ignore_errors=True)

        try:
            yield
        except LesionError as error:
            if not isinstance(error, CutShortError) and not isinstance(error.__cause__, OSError):
                drop()  # The same call would fail in the same way.
            raise
        drop()

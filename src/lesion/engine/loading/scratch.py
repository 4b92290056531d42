"""Temporary folders for weights. A killed run cannot remove its own, so the next one does."""

import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_PREFIX, _LOCK = "lesion-weights-", "lesion.lock"
# Longer than it takes a folder's maker to lock it.
_GRACE_SECONDS = 10


class Scratch:
    """The folder is locked while it is in use. The system releases the lock if the process is killed."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._lock = FileLock(self.path / _LOCK, timeout=0, thread_local=False)
        with suppress(NotImplementedError):  # Some clusters mount their disks without locks.
            self._lock.acquire()
            _remove_abandoned(self.path)

    def remove(self) -> None:
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)

    def keep_for(self, owner: object) -> None:
        weakref.finalize(owner, self.remove)


def _remove_abandoned(own: Path) -> None:
    for folder in own.parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # That includes a lock that is held.
            found = folder.lstat()
            old = time.time() - found.st_mtime > _GRACE_SECONDS
            if old and found.st_uid == own.stat().st_uid and not folder.is_symlink():
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)

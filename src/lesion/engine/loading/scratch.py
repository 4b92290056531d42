"""A temporary folder for offloaded weights."""

import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_PREFIX, _LOCK = "lesion-weights-", "lesion.lock"
# Longer than it takes to lock a new scratch folder.
_GRACE_SECONDS = 10


class Scratch:
    """It is locked while in use. The next run removes what a killed one leaves."""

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


def _remove_abandoned(mine: Path) -> None:
    for folder in mine.parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # That includes a lock that is held.
            found = folder.lstat()
            old = time.time() - found.st_mtime > _GRACE_SECONDS
            if old and found.st_uid == mine.stat().st_uid and not folder.is_symlink():
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)

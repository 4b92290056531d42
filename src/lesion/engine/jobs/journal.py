"""Finished work on disk, so that a run that is cut short can go on. Each loop has a file."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lesion.engine.jobs import records
from lesion.errors import LesionError

# A killed process loses nothing that it has written. This bounds what a machine that fails can lose.
_SYNC_SECONDS = 5


class CutShortError(LesionError):
    """The run cannot go on, though its settings are fine. Its finished work is kept."""


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder, self._synced = folder, time.monotonic()
        self._unsynced: set[Path] = set()
        self.resumes = folder.exists()
        """Whether an earlier run left work here."""

    def read(self, key: str) -> Iterator[bytes]:
        """A loop's records. A torn or damaged end is cut off, and so is done again."""
        with self._using(), suppress(FileNotFoundError), (self._folder / key).open("r+b") as file:
            yield from records.read(file)
            file.truncate()

    def append(self, key: str, record: bytes) -> None:
        self._write(self._folder / key, record)
        self._unsynced.add(self._folder / key)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            with self._using():
                while self._unsynced:
                    sync(self._unsynced.pop())
            self._synced = time.monotonic()

    def replace(self, key: str, record: bytes) -> None:
        """Make this the loop's only record. The old one stays until the new one is whole."""
        draft = self._folder / f"{key}.draft"
        try:
            with self._using():
                draft.unlink(missing_ok=True)
                self._write(draft, record)
                sync(draft)
                draft.replace(self._folder / key)
        finally:
            with suppress(OSError):
                draft.unlink()

    def _write(self, path: Path, record: bytes) -> None:
        with self._using():
            self._folder.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                records.write(file, record)

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CutShortError(
                f"Cannot keep the work in {self._folder}: {error.strerror or error}. Make room there, or "
                "choose another --out."
            ) from error


def sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())

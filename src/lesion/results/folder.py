"""Put a result's files in place all at once, and destroy nothing else."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from lesion.errors import LesionError
from lesion.results import storage

# In `TARGET.partial`: the result as it is written, and the old files that it is about to replace.
_STAGING, _OUTGOING, _LOCK = "lesion-result", "lesion-outgoing.json", "lesion.lock"
# Long enough for another process to finish saving.
_SAVE_WAIT_SECONDS = 10
_claims: ContextVar[frozenset[Path]] = ContextVar("claims", default=frozenset())


def check_destination(target: Path, *, overwrite: bool, files: Iterable[str] = ()) -> None:
    """Raise now what saving `files` would raise, before a long run and not after it."""
    with _writing(target):
        if target.exists() and not target.is_dir():
            raise LesionError(f"{target} is a file. Give a folder for the result.")
        partial = _partial(target)
        if (partial / _OUTGOING).exists():
            with claimed(target, wait=_SAVE_WAIT_SECONDS):  # That finishes the move.
                pass
        if not overwrite and target.exists() and set(target.resolve().iterdir()) - {partial}:
            raise LesionError(
                f"The folder {target} is not empty. Choose another, or pass --overwrite "
                "(overwrite=True from Python) to write into it and replace any earlier result."
            )
        _check_clashes(target, files)
        nearest = next(path for path in (target.resolve(), *target.resolve().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise LesionError(f"Cannot write to {target}: {nearest} is not a folder that you can write in.")


def check_apart(target: Path, models: Iterable[str]) -> None:
    """Refuse to replace an earlier result's saved model or dictionary with a result that was made from it."""
    folders = {(target / name).resolve().parent for name in storage.own_files(target) if "/" in name}
    for model in models:
        if Path(os.path.realpath(os.path.expanduser(model))) in folders:  # noqa: PTH111
            raise LesionError(
                f"The result would replace {model}, which is its own input. Choose another folder."
            )


@contextmanager
def claimed(target: Path, *, wait: float = 0) -> Iterator[Path]:
    """Yield `TARGET.partial`, which no other run can then claim. It is removed if nothing is left in it."""
    with _writing(target):
        partial = _partial(target)
    if partial in _claims.get():
        yield partial
        return
    with ExitStack() as stack:
        with _writing(target):
            for folder in reversed([partial, *(parent for parent in partial.parents if not parent.exists())]):
                stack.callback(_remove_if_empty, folder)
            _lock(stack, target, partial / _LOCK, time.monotonic() + wait)
            stack.callback(_claims.reset, _claims.set(_claims.get() | {partial}))
            _finish_move(partial, target.resolve())
        yield partial


@contextmanager
def staged(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder under `TARGET.partial`. If all goes well, its files become the target's."""
    check_destination(target, overwrite=overwrite)
    with claimed(target, wait=_SAVE_WAIT_SECONDS) as partial, _writing(target):
        real, staging = target.resolve(), partial / _STAGING
        try:
            staging.mkdir()
            yield staging
            for path in (path for path in staging.rglob("*") if path.is_file()):
                with path.open("ab") as file:  # The work that made them is about to be deleted.
                    os.fsync(file.fileno())
            if not real.exists():
                staging.rename(real)
                return
            # Another run may have finished meanwhile.
            check_destination(target, overwrite=overwrite, files=[path.name for path in staging.iterdir()])
            # The index goes first. Other files that have a successor are replaced by it.
            outgoing = [
                n for n in storage.own_files(real) if n == storage.INDEX or not (staging / n).is_file()
            ]
            (draft := staging / _OUTGOING).write_text(json.dumps(outgoing))
            draft.replace(partial / _OUTGOING)
        finally:
            _finish_move(partial, real)


def _partial(target: Path) -> Path:
    real = target.resolve()
    # Beside a mount point, or in a parent that is not ours, a rename would fail.
    inside = real.is_dir() and (os.path.ismount(real) or not os.access(real.parent, os.W_OK))
    return (real if inside else real.parent) / f"{real.name}.partial"


def _lock(stack: ExitStack, target: Path, path: Path, deadline: float) -> None:
    """The system releases it if the process is killed."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path, timeout=0)
        with suppress(Timeout, FileNotFoundError):
            try:
                stack.enter_context(lock)
            except NotImplementedError:  # Some clusters mount their disks without locks.
                return
            if path.exists():  # Else its last holder has removed it since it was opened.
                stack.callback(_remove_lock, path)
                return
            lock.release()
        if time.monotonic() >= deadline:
            raise LesionError(f"Another run is writing to {target}. Wait for it, or choose another folder.")
        time.sleep(0.05)


def _remove_lock(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _finish_move(partial: Path, target: Path) -> None:
    """Once the outgoing files are listed, the new result is whole. Its move then survives a kill."""
    staging, outgoing = partial / _STAGING, partial / _OUTGOING
    if outgoing.exists():
        if (staging / storage.INDEX).exists():
            _replace_files(staging, target, json.loads(outgoing.read_bytes()))
        outgoing.unlink()
    shutil.rmtree(staging, ignore_errors=True)


def _replace_files(staging: Path, target: Path, old: list[str]) -> None:
    """The index leaves first and arrives last, so that a mixture of two results never opens."""
    files = (path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
    new = sorted(files, key=lambda name: name == storage.INDEX)
    # The names come from a file, and must not lead out of the folder.
    for name in (name for name in old if not Path(name).is_absolute() and ".." not in Path(name).parts):
        if any((target / parent).is_symlink() for parent in Path(name).parents[:-1]):
            continue  # What a link leads to is not the result's.
        (target / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # It stays while it holds anything.
                (target / parent).rmdir()
    for name in new:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(target / name)


def _check_clashes(target: Path, names: Iterable[str]) -> None:
    """A name may be a subfolder's. Nothing else may then be in it, or a loader could take a stray file."""
    own = {target / name for name in storage.own_files(target)}
    for top in (target / name for name in sorted(names)):
        inside = not top.suffix and top.is_dir() and not top.is_symlink()
        for path in [p for p in sorted(top.rglob("*")) if not p.is_dir()] if inside else [top]:
            if os.path.lexists(path) and path not in own:
                raise LesionError(
                    f"{path} is not part of an earlier result, and would be lost. "
                    "Move it, or choose another folder."
                )


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LesionError(f"Cannot write to {target}: {error.strerror or error}.") from error

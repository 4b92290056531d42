"""Put a result's files in place all at once, and destroy nothing else."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from lesion.errors import LesionError, printable
from lesion.results import storage
from lesion.results.earlier import EarlierFiles

_INPUTS = (
    *("prompts", "circuit", "primary", "retrieval", "needles", "questions", "data"),
    *("text", "eval_text", "reference", "shift", "haystack", "direction"),
)
# In `TARGET.partial`: the result as it is written, and the old files that it is about to replace.
_STAGING, _OUTGOING, _LOCK = "lesion-result", "lesion-outgoing.json", "lesion.lock"
# There once the old files are gone. Whatever then has one of their names is new.
_CLEARED = "lesion-cleared"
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
        EarlierFiles(target, files).check_clashes()
        nearest = next(path for path in (target.resolve(), *target.resolve().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise LesionError(f"Cannot write to {target}: {nearest} is not a folder that you can write in.")


def named_inputs(options: Mapping[str, object]) -> list[str]:
    """Those of a command's options, or of a result's settings, that may be files or folders to read."""
    # Beside an ablation, the reference is where its values came from, and no argument.
    given = (options.get(name) for name in _INPUTS if name != "reference" or "ablation" not in options)
    listed = (value if isinstance(value, list | tuple) else [value] for value in given)
    return [name for names in listed for name in names if isinstance(name, str) and name]


def check_apart(
    target: Path, files: Iterable[str], *, inputs: Iterable[str] = (), weights: Iterable[str] = ()
) -> None:
    """Refuse to save `files` over what they were made from.

    `weights` are folders of models and dictionaries. Unlike other inputs, such a folder may hold the result.
    """
    with _writing(target):
        earlier = EarlierFiles(target, files)
        earlier.check_apart(inputs, whole=True)
        earlier.check_apart(weights, whole=False)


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
                stack.callback(_if_possible, folder.rmdir)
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
            names = [path.name for path in staging.iterdir()]
            check_destination(target, overwrite=overwrite, files=names)
            (draft := staging / _OUTGOING).write_text(json.dumps(EarlierFiles(real, names).plan()))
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
                stack.callback(_if_possible, path.unlink)
                return
            lock.release()
        if time.monotonic() >= deadline:
            raise LesionError(f"Another run is writing to {target}. Wait for it, or choose another folder.")
        time.sleep(0.05)


def _if_possible(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()


def _finish_move(partial: Path, target: Path) -> None:
    """Once the outgoing files are listed, the new result is whole. Its move then survives a kill."""
    staging, outgoing = partial / _STAGING, partial / _OUTGOING
    if outgoing.exists():
        if (staging / storage.INDEX).exists():
            _replace_files(staging, target, json.loads(outgoing.read_bytes()))
        outgoing.unlink()
    (partial / _CLEARED).unlink(missing_ok=True)
    shutil.rmtree(staging, ignore_errors=True)


def _replace_files(staging: Path, target: Path, plan: dict[str, str | None]) -> None:
    """The index leaves first and arrives last, so that a mixture of two results never opens."""
    # The names come from a file, and must not lead out of the folder.
    if not all(
        re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) for name in [*plan, *filter(None, plan.values())]
    ):
        raise LesionError(f"{staging.parent} is damaged. Delete it, and run the command again.")
    cleared = staging.parent / _CLEARED
    for name, kept in () if cleared.exists() else plan.items():
        if not os.path.lexists(path := target / name):
            continue
        if kept:
            (target / kept).parent.mkdir(exist_ok=True)
            path.rename(target / kept)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    cleared.touch()
    files = (path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
    for name in sorted(files, key=lambda name: name == storage.INDEX):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(target / name)
    if moved := [Path(kept) for kept in plan.values() if kept]:
        names = ", ".join(path.name for path in moved)
        note = f"Kept in {target / moved[0].parent}, since you may have edited them: {names}."
        print(printable(note), file=sys.stderr, flush=True)


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LesionError(f"Cannot write to {target}: {error.strerror or error}.") from error

"""Put a result's files in place all at once, and destroy nothing else."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lesion.errors import LesionError
from lesion.results import storage


def check_destination(target: Path, *, overwrite: bool, files: Iterable[str] = ()) -> None:
    """Raise now what saving `files` would raise, before a long run and not after it."""
    with _writing(target):
        if target.exists() and not target.is_dir():
            raise LesionError(f"{target} is a file. Give a folder for the result.")
        if not overwrite and target.exists() and any(target.iterdir()):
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
def staged(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder under `TARGET.partial`. If all goes well, its files become the target's."""
    check_destination(target, overwrite=overwrite)
    real = target.resolve()
    # Beside a mount point, or in a parent that is not ours, a rename would fail.
    inside = real.is_dir() and (os.path.ismount(real) or not os.access(real.parent, os.W_OK))
    partial = (real if inside else real.parent) / f"{real.name}.partial"
    staging = partial / uuid.uuid4().hex
    try:
        with _writing(target):
            staging.mkdir(parents=True)
            yield staging
            if not real.exists():
                staging.rename(real)
                return
            if not inside:  # Another run may have finished meanwhile.
                check_destination(target, overwrite=overwrite)
            _replace_files(staging, real)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):
            partial.rmdir()


def _replace_files(staging: Path, target: Path) -> None:
    """The index leaves first and arrives last, so that a mixture of two results never opens."""
    files = (path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
    new = sorted(files, key=lambda name: name == storage.INDEX)
    _check_clashes(target, {Path(name).parts[0] for name in new})
    for name in storage.own_files(target):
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

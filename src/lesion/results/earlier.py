"""What a folder holds before a result is saved in it: files of lesion's, and files that may be the user's."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from lesion.errors import LesionError
from lesion.report.seal import is_sealed
from lesion.results import storage


class EarlierFiles:
    """`names` are the files and subfolders of the result that is to be saved in `folder`."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._folder = folder
        taken = [name for name in sorted(names) if os.path.lexists(folder / name)]
        try:
            self._hashes = storage.saved_files(folder)
        except LesionError:
            # With a damaged index, nothing tells the result's files from others of their names.
            marks = (storage.INDEX, storage.ARRAYS, storage.REPORT)
            damaged = sum((folder / name).is_file() for name in marks) > 1
            self._hashes = dict.fromkeys(taken if damaged else ())
        saved = dict.fromkeys(name.partition("/")[0] for name in self._hashes)
        self._saved = [name for name in saved if os.path.lexists(folder / name)]
        self._foreign = [path for name in taken if name not in saved for path in self._files(name)]

    def check_clashes(self) -> None:
        if self._foreign:
            raise LesionError(
                f"{self._foreign[0]} is not part of an earlier result, and would be lost. "
                "Move it, or choose another folder."
            )

    def check_apart(self, inputs: Iterable[str], *, whole: bool) -> None:
        """Refuse to replace an input. With `whole`, the folder itself is one if it is named."""
        paths = [self._folder / name for name in self._saved]
        paths += [path for name in self._saved for path in self._files(name)]
        paths += [self._folder] * (whole and bool(paths))
        for name in inputs:
            for path in paths:
                with suppress(OSError, ValueError):  # A hub name or a list of heads is no path.
                    if path.samefile(os.path.expanduser(name)):  # noqa: PTH111
                        raise LesionError(
                            f"The result would replace {name}, which is its own input. Choose another folder."
                        )

    def plan(self) -> dict[str, str | None]:
        """Each of its files and subfolders, the index first: where it is to be kept, or None to delete it."""
        names = (f"kept{number if number > 1 else ''}" for number in count(1))
        kept = next(name for name in names if not os.path.lexists(self._folder / name))
        # A subfolder is kept whole, since a model with some of its files gone would not load.
        return {
            name: None if all(map(self._untouched, self._files(name))) else f"{kept}/{name}"
            for name in sorted(self._saved, key=lambda name: name != storage.INDEX)
        }

    def _files(self, name: str) -> list[Path]:
        top = self._folder / name
        if top.is_symlink() or not top.is_dir() or top.suffix:
            return [top]
        return [path for path in sorted(top.rglob("*")) if path.is_symlink() or not path.is_dir()]

    def _untouched(self, path: Path) -> bool:
        name = path.relative_to(self._folder).as_posix()
        if name not in self._hashes or path.is_symlink() or not path.is_file():
            return False
        if name == storage.REPORT:
            return not path.stat().st_size or is_sealed(path.read_bytes())
        return self._hashes[name] == storage.digest_of(path)

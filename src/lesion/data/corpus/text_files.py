"""Which files of a folder are text, and whether there is too much of it, told before any is parsed."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from lesion.data.files import arrow, decoding
from lesion.errors import LesionError

TABLES = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", *arrow.SUFFIXES)
MAX_ROWS = 1_000_000
_MAX_FILES = 50_000
_CONTROLS = re.compile(rb"[\x00-\x06\x0e-\x19]")
_WIDE = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# A saved result's report and tables are not the user's text.
_RESULT = {"result.json", "arrays.safetensors"}


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES


def list_files(root: Path) -> tuple[list[Path], list[Path]]:
    """Those in it or under it that may be text, and those that are not. Hidden ones are ignored."""
    with _reading(root):
        if len(paths := sorted(islice(_walk(root), _MAX_FILES + 1))) > _MAX_FILES:
            raise LesionError(f"{root} holds more than {_MAX_FILES:,} files. Use a sample of them.")
        binary = {path for path in paths if _is_binary(path)}
    return [path for path in paths if path not in binary], sorted(binary)


def check_size(name: Path, paths: Sequence[Path], *, all_tables: bool) -> None:
    paths = [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 (a pipe can be read only once)
    with _reading(name):
        if sum(path.stat().st_size for path in paths) > decoding.MAX_BYTES:
            raise too_large(str(name))
        if sum(_lines(path) for path in paths if all_tables or is_table(path)) > MAX_ROWS + len(paths):
            raise LesionError(f"{name} holds more than {MAX_ROWS:,} lines of tables. Use a sample of it.")


def too_large(name: str) -> LesionError:
    return LesionError(f"{name} is larger than {decoding.MAX_BYTES >> 20} MB. Use a sample of it.")


def _walk(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for folder, folders, names in os.walk(root, onerror=fail):
        saved = set(names) >= _RESULT
        if saved and Path(folder) != root:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and not name.endswith(".partial")]
        own = set(names) - ({*_RESULT, "report.html"} if saved else set())
        paths = (Path(folder, name) for name in own if name[0] != ".")
        yield from (path for path in paths if path.is_file())


def _is_binary(path: Path) -> bool:
    if is_table(path) or path.suffix.lower() in (".txt", ".md"):
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return not start.startswith(_WIDE) and _CONTROLS.search(start) is not None


def _lines(path: Path) -> int:
    if arrow.is_columnar(path):
        return arrow.measure(path, 0, 0)[0]
    with path.open("rb") as file:
        chunks = iter(partial(file.read, 2**20), b"")
        return sum(chunk.count(b"\n") or chunk.count(b"\r") for chunk in chunks)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LesionError(f"{error.filename or path} cannot be read: {error.strerror}.") from None

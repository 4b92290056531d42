"""Which files of a folder are text, and whether there is too much of it, checked before any is parsed."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from lesion.data.files import arrow, decoding
from lesion.errors import Limit

TABLES = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", *arrow.SUFFIXES)
ROW_LIMIT = Limit(1_000_000, "rows")
_FILE_LIMIT = Limit(50_000, "files")
_CONTROLS = re.compile(rb"[\x00-\x06\x0e-\x19]")
_WIDE = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# A saved result's report and tables are not the user's text.
_RESULT = {"result.json", "arrays.safetensors"}


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES


def list_files(root: Path) -> tuple[list[Path], list[Path]]:
    """The files under a folder that may be text, and those that are binary. Hidden ones are ignored."""
    with decoding.opening(root):
        paths = sorted(_FILE_LIMIT.take(_walk(root), root))
        binary = set(filter(_is_binary, paths))
    return [path for path in paths if path not in binary], sorted(binary)


def check_size(name: Path, paths: Sequence[Path], *, all_tables: bool) -> None:
    paths = [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 (a pipe can be read only once)
    with decoding.opening(name):
        decoding.BYTE_LIMIT.check(sum(path.stat().st_size for path in paths), name)
        n_lines = sum(_lines(path) for path in paths if all_tables or is_table(path))
    Limit(ROW_LIMIT.most, "lines of tables").check(n_lines - len(paths), name)  # Headers do not count.


def _walk(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for folder, folders, names in os.walk(root, onerror=fail):
        saved = set(names) >= _RESULT
        if saved and Path(folder) != root:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and not name.endswith(".partial")]
        kept = set(names) - ({*_RESULT, "report.html"} if saved else set())
        paths = (Path(folder, name) for name in kept if name[0] != ".")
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

"""Parquet files, and the folders that Hugging Face `datasets` saves or the hub holds."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lesion.data.files.columns import Record, check_distinct
from lesion.errors import LesionError, first_line

SUFFIXES = (".parquet", ".pq", ".arrow")
_TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
_NOT_DATA = re.compile(r"(state|dataset_dict|dataset_infos?)\.json|cache-.*\.arrow")


def is_columnar(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def dataset_files(folder: Path) -> list[Path]:
    """The files of a dataset's only split, in order. `folder` may end in a split, as in `facts/test`."""
    root, wanted = (folder, None) if folder.is_dir() else (folder.parent, folder.name)
    found = [
        path
        for pattern in ("*", "*/*", "*/*/*")
        for path in sorted(root.glob(pattern))
        if not _NOT_DATA.fullmatch(path.name)
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
    ]
    splits: dict[str, list[Path]] = {}
    for suffixes in (SUFFIXES, _TEXT_SUFFIXES):
        for path in () if splits else (path for path in found if path.suffix.lower() in suffixes):
            stem = re.sub(r"-[0-9]{5}-of-[0-9]{5}.*|^0[0-9]{3}$", "", path.stem)
            parts = (*path.relative_to(root).parent.parts, stem)
            splits.setdefault("/".join(part for part in parts if part not in ("", "data")), []).append(path)
    if wanted in splits or (wanted is None and len(splits) == 1):
        return splits[wanted] if wanted else next(iter(splits.values()))
    if wanted:
        raise LesionError(f"The file {folder} does not exist.")
    if not splits:
        raise LesionError(f"The folder {folder} holds no dataset: no Parquet, Arrow, CSV or JSON file.")
    first = next(iter(splits))
    example = root / first if first else splits[first][0]
    raise LesionError(
        f"The folder {folder} holds {len(splits)} splits or tables, such as {', '.join(list(splits)[:4])}. "
        f"Name one, as in {example}."
    )


def is_split(path: Path) -> bool:
    """Whether a path that does not exist may name a split, as `facts/test` does on the hub."""
    marks = ("README.md", "dataset_dict.json", "data")
    return not path.exists() and not path.suffix and any((path.parent / mark).exists() for mark in marks)


@contextmanager
def _batches(path: Path) -> Iterator[tuple[int, Iterator[Any]]]:
    """The number of rows, which is known before any is read, and their batches."""
    try:
        if path.suffix.lower() == ".arrow":
            with pa.memory_map(str(path)) as mapped:
                is_feather = mapped.read_at(6, 0) == b"ARROW1"
                table = (pa.ipc.open_file if is_feather else pa.ipc.open_stream)(mapped).read_all()
                yield table.num_rows, iter(table.to_batches(256))
        else:
            with pq.ParquetFile(path) as file:
                yield file.metadata.num_rows, file.iter_batches(256)
    except FileNotFoundError:
        raise LesionError(f"The file {path} does not exist.") from None
    except (pa.ArrowException, OSError, OverflowError) as error:
        raise LesionError(f"{path.name} cannot be read as Parquet or Arrow: {first_line(error)}") from None


def measure(path: Path, most_rows: int, most_bytes: int) -> tuple[int, int]:
    """The number of rows, and their bytes once unpacked. Counting stops past either limit."""
    with _batches(path) as (rows, batches):
        size = 0
        while rows <= most_rows and size <= most_bytes and (batch := next(batches, None)) is not None:
            size += batch.nbytes
        return rows, size


def records(path: Path) -> Iterator[Record]:
    """The file's rows. A class label, which `datasets` saves as a number, is read as its name."""
    number = 0
    with _batches(path) as (_, batches):
        for batch in batches:
            check_distinct(batch.schema.names, path.name)
            classes = _class_names(batch.schema.metadata or {})
            for row in batch.to_pylist():
                number += 1
                named = {column: names.get(row[column]) for column, names in classes.items() if column in row}
                yield f"row {number} of {path.name}", row | named


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features") or {}
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }

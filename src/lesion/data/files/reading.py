"""Records from whatever a user passes: a file, a dataset's folder, or Python objects."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from pathlib import Path

import pandas as pd

from lesion.data.files import arrow, decoding, json_files, tables
from lesion.data.files.columns import Record, check_distinct, is_blank
from lesion.errors import LesionError, Limit, quote


def read_records(
    source: object, name: str, column: str | None, limit: Limit, warnings: list[str]
) -> Iterator[Record]:
    """The rows of a source that messages call `name`. Too many are refused before any is kept.

    A string is a path. `column` is the normalised name of the main column, or None for prompts.
    """
    if isinstance(source, pd.DataFrame):
        check_distinct(source.columns, name)
        limit.check(len(source), name)
        source = source.to_dict("records")
    if not isinstance(source, str | os.PathLike):
        return json_files.items(limit.take(object_rows(source, name, column, limit), name), name, column)
    place = Path(source).expanduser()
    paths = arrow.dataset_files(place) if place.is_dir() or arrow.is_split(place) else [place]
    if arrow.is_columnar(paths[0]):
        rows = size = 0
        for path in paths:
            more_rows, more_bytes = arrow.measure(path, limit.most - rows, decoding.BYTE_LIMIT.most - size)
            limit.check(rows := rows + more_rows, name)
            decoding.BYTE_LIMIT.check(size := size + more_bytes, name)
        return chain.from_iterable(map(arrow.records, paths))

    decoding.BYTE_LIMIT.check(sum(path.stat().st_size for path in paths if path.is_file()), name)
    contents = [(read_table(path, limit), path.name) for path in paths]

    def records(notes: list[str]) -> Iterator[Record]:
        return chain.from_iterable(tables.parse(data, file, notes, column) for data, file in contents)

    breaks = (max(data.count(b"\n"), data.count(b"\r")) for data, _ in contents)
    if len(contents) > 1 or (not tables.is_json(*contents[0]) and sum(breaks) >= limit.most):
        limit.take((place for place, fields in records([]) if not all(map(is_blank, fields.values()))), name)
    return records(warnings)


def read_table(path: Path, limit: Limit) -> bytes:
    """The bytes for `tables.parse`. JSON is parsed all at once, so its rows are counted first."""
    data = decoding.read_bytes(path)
    if tables.is_json(data, path.name) and json_files.holds_more(data, path.name, limit.most):
        limit.check(limit.most + 1, path.name)
    return data


def object_rows(source: object, name: str, column: str | None, limit: Limit) -> Iterable[object]:
    """The rows of a DataFrame, a mapping or an iterable. One that knows its length is checked now."""
    for part in source.values() if isinstance(source, Mapping) else [source]:
        if isinstance(part, Sized) and not isinstance(part, str):
            limit.check(len(part), name)
    if isinstance(source, pd.DataFrame):
        return (dict(zip(source, row, strict=True)) for row in source.itertuples(index=False, name=None))
    if isinstance(source, Mapping):
        return json_files.from_mapping(source, name, column)
    if isinstance(source, Iterable) and not isinstance(source, bytes):
        return source
    raise LesionError(f"{name.capitalize()} must be a path, a DataFrame or an iterable, not {quote(source)}.")

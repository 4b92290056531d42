"""The saved format: `result.json`, one CSV a table, safetensors for arrays, and any attached folders."""

import csv
import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from lesion.errors import LesionError, first_line, quote
from lesion.results.tables import as_csv, column_types, read_table

FORMAT = 1
INDEX = "result.json"
ARRAYS = "arrays.safetensors"
REPORT = "report.html"
_FIELDS = {"kind": str, "summary": dict, "settings": dict, "warnings": list, "provenance": dict}
_MISFITS = (ValueError, KeyError, TypeError, AttributeError, OverflowError, csv.Error, SafetensorError)


def write(folder: Path, result: dict[str, Any], files: dict[str, str]) -> None:
    """`result` holds the fields of a `Result`, and `files` the text of those that are made from them."""
    index: dict[str, Any] = {"format": FORMAT} | {name: result[name] for name in _FIELDS}
    index["tables"] = {}
    for name, table in result["tables"].items():
        content, digest = _encoded(table)
        (folder / _table_file(name)).write_bytes(content)
        index["tables"][name] = {"rows": len(table), "columns": column_types(table), "sha256": digest}
    for name, attachment in result["_attachments"].items():
        attachment(folder / name)
        paths = sorted(path for path in (folder / name).rglob("*") if path.is_file())
        hashes = {path.relative_to(folder / name).as_posix(): digest_of(path) for path in paths}
        index.setdefault("folders", {})[name] = hashes
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
        index.setdefault("files", {})[name] = digest_of(folder / name)
    arrays = {name: np.ascontiguousarray(array) for name, array in result["arrays"].items()}
    (folder / ARRAYS).write_bytes(safetensors.save(arrays))
    index["arrays_sha256"] = digest_of(folder / ARRAYS)
    index["sha256"] = _checksum(index)
    (folder / INDEX).write_text(json.dumps(index, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read(folder: Path) -> dict[str, Any]:
    """The fields of a `Result`."""
    index = _read_index(folder)
    tables = {}
    for name, saved in index["tables"].items():
        with _reading(path := folder / _table_file(name)):
            tables[name] = read_table(path, saved["columns"])
            if len(tables[name]) != saved["rows"]:
                raise ValueError(f"it has {len(tables[name])} of the {saved['rows']} rows that were saved")
            # Other quoting or line ends are no change, so the values decide.
            digest = saved.get("sha256")
            if digest not in (None, digest_of(path)) and digest != _encoded(tables[name])[1]:
                index["warnings"].append(
                    f"{path.name} was edited, rounded or reordered after it was saved. Its table and figures "
                    "show the new values, and the finding still describes the old ones."
                )
    with _reading(folder / ARRAYS):
        arrays = safetensors.load((folder / ARRAYS).read_bytes())
    folders = {
        name: SavedFolder((folder / name).resolve(), files) for name, files in index["folders"].items()
    }
    fields = {"tables": tables, "arrays": arrays, "_attachments": folders}
    return {name: index[name] for name in _FIELDS} | fields


@dataclass(frozen=True)
class SavedFolder:
    """An attached folder is too large to hold in memory, so it is saved again from where it was opened."""

    source: Path
    hashes: dict[str, str]

    def __call__(self, target: Path) -> None:
        for name, expected in self.hashes.items():
            with _reading(self.source / name):
                if digest_of(self.source / name) != expected:
                    raise ValueError("it is not the file that this result was saved with")
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.source / name, target / name)


def _encoded(table: pd.DataFrame) -> tuple[bytes, str]:
    content = as_csv(table).encode()
    return content, hashlib.sha256(content).hexdigest()


def _checksum(index: dict[str, Any]) -> str:
    """Of the index's values, however a tool has spaced or ordered them."""
    values = {name: value for name, value in index.items() if value and name != "sha256"}
    return hashlib.sha256(json.dumps(json.loads(json.dumps(values)), sort_keys=True).encode()).hexdigest()


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_names(tables: Iterable[str]) -> list[str]:
    return [INDEX, ARRAYS, REPORT, *map(_table_file, tables)]


def saved_files(folder: Path) -> dict[str, str | None]:
    """The files of the result in a folder, each with the SHA-256 that it was saved with, if that is known."""
    index = _read_index(folder)
    untouched = index.get("sha256") == _checksum(index)
    files = {INDEX: digest_of(folder / INDEX) if untouched else None, ARRAYS: index.get("arrays_sha256")}
    files |= {_table_file(name): saved.get("sha256") for name, saved in index["tables"].items()}
    files |= index["files"]
    return files | {REPORT: None} | _attached_files(index)


def _read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    with _reading(path):
        if not path.is_file():
            raise LesionError(f"{folder} is not a saved result: {_where_instead(folder)}.")
        index: dict[str, Any] = json.loads(path.read_bytes())
        if not isinstance(index, dict):
            raise ValueError("it is not a JSON object")
        if type(index["format"]) is not int or index["format"] < 1:
            raise ValueError(f"its format is {quote(index['format'])}")
        if index["format"] > FORMAT:
            raise LesionError(
                f"{folder} was saved in format {index['format']}, and this release of lesion reads up to "
                f"format {FORMAT}. Upgrade lesion to open it."
            )
        index = {"folders": {}, "files": {}} | index
        for name, kind in (_FIELDS | {"tables": dict, "folders": dict, "files": dict}).items():
            if not isinstance(index[name], kind):
                raise ValueError(f"{name!r} is not a {kind.__name__}")
        if not all(isinstance(warning, str) for warning in index["warnings"]):
            raise ValueError("a warning is not text")
        for name, saved in index["tables"].items():
            if not isinstance(saved, dict) or not {"rows", "columns"} <= set(saved):
                raise ValueError(f"the table {quote(name)} lacks its rows or columns")
        for name in [*_attached_files(index), *(f"result/{name}" for name in index["files"])]:
            # The names come from a file, and must not lead out of the folder.
            if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)+", name):
                raise ValueError(f"{quote(name)} cannot name one of its files")
    return index


def _where_instead(folder: Path) -> str:
    if folder.suffix == ".partial" or Path(f"{folder}.partial").is_dir():
        return "its run has not finished. If that was stopped, repeat its command"
    near = [folder.parent / INDEX] if folder.is_file() else sorted(folder.glob(f"*/{INDEX}"))
    example = f", such as {near[0].parent}" if near and near[0].is_file() else ""
    return f"give the folder that holds {INDEX}{example}"


def _attached_files(index: dict[str, Any]) -> dict[str, str]:
    return {f"{name}/{file}": sha for name, files in index["folders"].items() for file, sha in files.items()}


def _table_file(name: str) -> str:
    # The name comes from a file, and must not lead out of the folder.
    if not re.fullmatch(r"\w[\w-]*", name):
        raise LesionError(f"{quote(name)} cannot name a table. Use letters, digits, _ and -.")
    return f"{name}.csv"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise LesionError(f"Cannot read {path}: {error.strerror}. Ask its owner for access.") from error
    except (OSError, *_MISFITS) as error:
        cause = f"unexpected or missing {error}" if isinstance(error, KeyError) else first_line(error)
        cause = getattr(error, "strerror", None) or cause
        raise LesionError(
            f"{path} is missing or was changed after it was saved ({cause}). "
            "Restore it, or run the command again with --overwrite."
        ) from error

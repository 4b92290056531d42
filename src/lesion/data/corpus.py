"""Where plain text comes from: a file, a folder, a table, or Python objects."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.data import files, text
from lesion.data.columns import Record, is_blank, normalise
from lesion.data.sources import is_sentence
from lesion.errors import LesionError, quote

TextLike = str | os.PathLike[str] | pd.DataFrame | Iterable[str | Mapping[str, Any]]

_TABLES = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson")
_MAX_CHARACTERS = 2**26
_MAX_ROWS = 2_000_000


@dataclass(frozen=True)
class Document:
    text: str
    group: str | None = None
    """Documents of one group stay on one side of a split."""


@dataclass(frozen=True)
class Corpus:
    documents: list[Document]
    name: str
    """For messages."""
    path: str | None = None
    warnings: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        """SHA-256 of the text itself, however the files spelled it."""
        digest = hashlib.sha256()
        for document in self.documents:
            digest.update(document.text.encode() + b"\0")
        return digest.hexdigest()


def read_text(source: TextLike | Corpus, column: str | None = None, group_by: str | None = None) -> Corpus:
    """A string is a path. Anything else is a table, or an iterable of strings or records."""
    if isinstance(source, Corpus):
        return source
    for name in (column, group_by):
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise LesionError(f"{quote(name)} cannot name a column.")
    reader, path = _Reader(column, group_by), None
    if isinstance(source, str | os.PathLike):
        if isinstance(source, str) and (is_sentence(source) or not source):
            raise LesionError(f"There is no file {quote(source)}. From Python, put a single text in a list.")
        path, place = os.fspath(source), Path(source).expanduser()
        name, found = path, reader.folder(place) if os.path.isdir(place) else reader.file(place)  # noqa: PTH112
    else:
        name, found = "The text", reader.objects(source)

    documents, size = [], 0
    for count, document in enumerate(found):
        if size >= _MAX_CHARACTERS or count >= _MAX_ROWS:
            reader.warnings.append(f"{name} is very long, so only its first {count:,} documents were read.")
            break
        if document.text.strip():
            documents.append(document)
            size += len(document.text)
    if not documents:
        raise LesionError(" ".join([f"{name} is empty: it holds no text.", *reader.warnings[-1:]]))
    return Corpus(documents, name, path, tuple(reader.warnings))


def read_texts(
    text: TextLike | Corpus | None,
    eval_text: TextLike | Corpus | None,
    column: str | None,
    group_by: str | None,
) -> dict[str, Corpus]:
    """Those of the two that are given, by their names."""
    if (group_by is not None and text is None) or (column is not None and text is None and eval_text is None):
        raise LesionError("A column was named, but no text was given. Add --text FILE.")
    roles = {"text": (text, group_by), "eval_text": (eval_text, None)}
    found = {role: read_text(own, column, groups) for role, (own, groups) in roles.items() if own is not None}
    if len({corpus.digest for corpus in found.values()}) < len(found):
        raise LesionError("The two texts are the same. Leave out --eval-text, and a part will be held out.")
    return found


def read_pair(
    text: TextLike | Corpus, reference: TextLike | Corpus | None, column: str | None, group_by: str | None
) -> tuple[Corpus, Corpus | None]:
    """A text, and one to compare it with. `column` is for the second too, if it has one of that name."""
    corpus = read_text(text, column, group_by)
    if column and isinstance(reference, str | os.PathLike | pd.DataFrame):
        with suppress(LesionError):
            return corpus, read_text(reference, column)
        column = None
    return corpus, None if reference is None else read_text(reference, column)


class _Reader:
    def __init__(self, column: str | None, group_by: str | None) -> None:
        self._column, self._group_by = column, group_by
        self._key = normalise(column or "text")
        self.warnings: list[str] = []

    def file(self, path: Path) -> Iterator[Document]:
        """A text file is one document, and a table has one in each row."""
        content = text.decode(text.read_bytes(path), path.name, self.warnings)
        if path.suffix.lower() in _TABLES or self._column:
            try:
                return self._rows(files.parse(content, path.name, self.warnings, self._key))
            except files.MissingColumnError as error:
                raise LesionError(f"{error} Name it with --text-column, or give a plain .txt file.") from None
        if self._group_by:
            raise LesionError(f"{path.name} is plain text, so it has no column to group by.")
        return iter([Document(content)])

    def folder(self, root: Path) -> Iterator[Document]:
        """Beside tables of text, other files are taken for notes, such as a README."""
        paths = [
            p
            for p in sorted(root.rglob("*"))
            if p.is_file() and not any(part.startswith(".") for part in p.relative_to(root).parts)
        ]
        skipped, any_rows = [], False
        for path in sorted(paths, key=lambda path: path.suffix.lower() not in _TABLES):
            is_table = path.suffix.lower() in _TABLES
            if not is_table and (any_rows or self._column or self._group_by):
                skipped.append(f"{path.name} is not a table.")
                continue
            try:
                documents = list(self.file(path))
            except LesionError as error:
                skipped.append(str(error))
                continue
            any_rows |= is_table and bool(documents)
            yield from documents
        if skipped:
            self.warnings.append(
                f"{len(skipped)} of the files in {root} were skipped. The first: {skipped[0]}"
            )

    def objects(self, source: object) -> Iterator[Document]:
        rows: Iterable[object]
        if isinstance(source, pd.DataFrame):
            rows = source.to_dict("records")
        elif isinstance(source, Mapping):
            rows = files.from_mapping(source, "the text", self._key)
        elif isinstance(source, Iterable) and not isinstance(source, bytes):
            rows = source
        else:
            raise LesionError(f"Text must be a path, a DataFrame or an iterable, not {quote(source)}.")
        return self._rows(
            (f"item {number} of the text", row if isinstance(row, Mapping) else {self._key: row})
            for number, row in enumerate(rows, 1)
        )

    def _rows(self, records: Iterable[Record]) -> Iterator[Document]:
        for place, fields in records:
            row = {normalise(name): value for name, value in fields.items()}
            if all(map(is_blank, row.values())):
                continue
            for name in filter(None, (self._column or "text", self._group_by)):
                if normalise(name) not in row:
                    raise LesionError(
                        f"There is no column {quote(name)} at {place}, which has {quote(list(fields), 200)}. "
                        "Name the text's with --text-column, and the groups' with --group-by."
                    )
            if is_blank(value := row[self._key]):
                continue
            if not isinstance(value, str):
                raise LesionError(f"Expected text at {place}, but found {quote(value)}.")
            if self._group_by and is_blank(row[normalise(self._group_by)]):
                raise LesionError(f"The {quote(self._group_by)} at {place} is empty. Give every row a group.")
            try:
                value.encode()
            except UnicodeEncodeError:
                raise LesionError(
                    f"The text at {place} holds half of a character. Save it as UTF-8."
                ) from None
            yield Document(value, _group(row[normalise(self._group_by)]) if self._group_by else None)


def _group(label: object) -> str:
    """Spellings of one label must not end up on both sides of a split."""
    return unicodedata.normalize("NFKC", str(label)).strip().casefold()

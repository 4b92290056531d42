"""Where plain text comes from: a file, a folder, a table, or Python objects."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.data.corpus import text_files
from lesion.data.corpus.copies import Lines
from lesion.data.files import arrow, decoding, reading, tables
from lesion.data.files.columns import Record, check_distinct, check_unicode, is_blank, normalise
from lesion.data.files.json_files import as_record
from lesion.errors import LesionError, quote

TextLike = str | os.PathLike[str] | pd.DataFrame | Iterable[str | Mapping[str, Any]]

_NOTES = re.compile("readme|licen[cs]e|notice|copying|citation", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Document:
    text: str
    group: str | None = None
    """Documents of one group stay on one side of a split."""


@dataclass(frozen=True)
class Corpus:
    documents: list[Document]
    name: str
    """What messages call it."""
    path: str | None = None
    warnings: tuple[str, ...] = ()
    """They go into results, so they quote none of the text."""
    distinct: bool = False
    """Whether its copies have been left out."""

    @property
    def digest(self) -> str:
        """SHA-256 of the text itself, however the files spelled it."""
        digest = hashlib.sha256()
        for document in self.documents:
            digest.update(document.text.encode() + b"\0")
        return digest.hexdigest()


def read_text(source: TextLike | Corpus, column: str | None = None, group_by: str | None = None) -> Corpus:
    """Read a path, a table, or an iterable of strings or records. A string is a path.

    Repeated text stays, as a haystack needs. `read_texts` and `read_pair` leave it out.
    """
    if isinstance(source, Corpus):
        return source
    for name in (column, group_by):
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise LesionError(f"{quote(name)} cannot name a column.")
    if isinstance(source, str) and (_is_sentence(source) or not source):
        raise LesionError(f"There is no file {quote(source)}. From Python, put a single text in a list.")
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    reader, name = _Reader(column, group_by), path or "The text"
    documents, size = [], 0
    try:
        for document in reader.read(source):
            decoding.BYTE_LIMIT.check(size := size + len(document.text), path or "the text")
            if document.text and not document.text.isspace():
                documents.append(document)
    except tables.MissingColumnError as error:
        plain = "" if path is None else ", or give a plain .txt file"
        raise LesionError(f"{error} Name it with --text-column{plain}.") from None
    if not documents:
        raise LesionError(" ".join([f"{name} is empty: it holds no text.", *reader.warnings[-1:]]))
    return Corpus(documents, name, path, tuple(reader.warnings))


def _is_sentence(source: str) -> bool:
    # Path.exists would raise on a long one.
    return " " in source and not Path(source).suffix[1:].isalnum() and not os.path.exists(source)  # noqa: PTH110


def read_texts(
    text: TextLike | Corpus | None,
    eval_text: TextLike | Corpus | None,
    column: str | None,
    group_by: str | None,
) -> dict[str, Corpus]:
    """The corpora that were given, under the keys `text` and `eval_text`. Repeated text is kept once."""
    if (group_by is not None and text is None) or (column is not None and text is None and eval_text is None):
        raise LesionError("A column was named, but no text was given. Add --text FILE.")
    given = (("text", text, group_by), ("eval_text", eval_text, None))
    found = {role: read_text(source, column, groups) for role, source, groups in given if source is not None}
    if len(found) == 1:
        return {role: _distinct(corpus) for role, corpus in found.items()}
    seen = Lines()
    return {role: _without_copies(corpus, seen) for role, corpus in found.items()}


def read_pair(
    text: TextLike | Corpus, reference: TextLike | Corpus | None, column: str | None, group_by: str | None
) -> tuple[Corpus, Corpus | None]:
    """A text, and one to compare it with. `column` is for the second too, if it has one of that name."""
    corpus = _distinct(read_text(text, column, group_by))
    if column and isinstance(reference, str | os.PathLike | pd.DataFrame):
        with suppress(LesionError):
            return corpus, _distinct(read_text(reference, column))
        column = None
    return corpus, None if reference is None else _distinct(read_text(reference, column))


def _distinct(corpus: Corpus) -> Corpus:
    return corpus if corpus.distinct else _without_copies(corpus, Lines())


def _without_copies(corpus: Corpus, seen: Lines) -> Corpus:
    documents = []
    for document in corpus.documents:
        if (new := seen.new(document.text)) and not new.isspace():
            documents.append(document if new is document.text else Document(new, document.group))
    if not documents:
        raise LesionError(
            "The two texts are the same, or the second is a part of the first, but for their order and "
            "spacing. Leave out --eval-text, and a part will be held out."
        )
    before, after = (sum(len(document.text) for document in kept) for kept in (corpus.documents, documents))
    warning = (
        f"{corpus.name} repeats text that was given before. Each row or line was used once, which left "
        f"{after:,} of its {before:,} characters."
    )
    return replace(
        corpus, documents=documents, warnings=corpus.warnings + (warning,) * (after < before), distinct=True
    )


class _Reader:
    """Documents from files or objects, with the warnings and the count of rows so far."""

    def __init__(self, column: str | None, group_by: str | None) -> None:
        self._column, self._group_by = column, group_by
        self._key, self._n_rows = normalise(column or "text"), 0
        self.warnings: list[str] = []

    def read(self, source: object) -> Iterator[Document]:
        if isinstance(source, pd.DataFrame):  # Its rows would keep only the last of two such columns.
            read = {self._key, normalise(self._group_by or self._key)}
            check_distinct((name for name in source if normalise(name) in read), "The text")
        if not isinstance(source, str | os.PathLike):
            rows = enumerate(reading.object_rows(source, "the text", self._key, text_files.ROW_LIMIT), 1)
            return self._rows(as_record(row, f"item {number} of the text", self._key) for number, row in rows)
        if os.path.isdir(path := Path(source).expanduser()):  # noqa: PTH112
            return self._folder(path)
        text_files.check_size(path, [path], all_tables=bool(self._column))
        return self._file(path)

    def _file(self, path: Path) -> Iterator[Document]:
        """A text file is one document, and a table has one in each row."""
        if arrow.is_columnar(path):
            return self._rows(arrow.records(path))
        if text_files.is_table(path) or self._column:
            data = reading.read_table(path, text_files.ROW_LIMIT)
            return self._rows(tables.parse(data, path.name, self.warnings, self._key))
        text = decoding.decode(decoding.read_bytes(path), path.name)
        if self._group_by:
            raise LesionError(f"{path.name} is plain text, so it has no column to group by.")
        return iter([Document(text)])

    def _folder(self, root: Path) -> Iterator[Document]:
        """Only files that hold none of the text are skipped. One that is damaged is refused."""
        paths, binary = text_files.list_files(root)
        tabular = list(filter(text_files.is_table, paths))
        plain = [path for path in paths if not text_files.is_table(path)]
        named = self._column or self._group_by
        text_files.check_size(root, tabular if named else paths, all_tables=False)
        skipped, read = dict.fromkeys(binary, "is not text"), []
        for path in tabular:
            before = self._n_rows
            try:
                yield from self._file(path)
            except tables.MissingColumnError as error:
                if self._n_rows > before:
                    raise LesionError(f"{error} Every row needs it.") from None
                skipped[path] = f"has no column named {quote(self._column or 'text')}"
            read += [path] * (self._n_rows > before)
        if not (read or named):
            yield from (document for path in plain for document in self._file(path))
        elif not named and _size(p for p in plain if not _NOTES.match(p.name)) > _size(read):
            raise LesionError(
                f"{root} has text in tables, such as {read[0].name}, and more in plain files. For the "
                "tables, add --text-column text. For the others, move the tables out."
            )
        else:
            skipped |= dict.fromkeys(plain, "is not a table")
        if skipped:
            examples = {why: path.name for path, why in reversed(skipped.items())}
            self.warnings.append(
                f"{len(skipped)} of the files in {root} were skipped. "
                f"For example, {'; '.join(f'{name} {why}' for why, name in examples.items())}."
            )

    def _rows(self, records: Iterable[Record]) -> Iterator[Document]:
        for count, (place, fields) in enumerate(records, self._n_rows + 1):
            text_files.ROW_LIMIT.check(count, "the text")
            row = {normalise(name): cell for name, cell in fields.items()}
            if is_blank(text := row.get(self._key)) and all(map(is_blank, row.values())):
                continue
            if self._key not in row:
                raise tables.MissingColumnError(_lacking(self._column or "text", place, fields))
            self._n_rows = count
            if self._group_by and normalise(self._group_by) not in row:
                raise LesionError(f"{_lacking(self._group_by, place, fields)} Name it with --group-by.")
            if is_blank(text):
                continue
            if not isinstance(text, str):
                raise LesionError(f"Expected text at {place}, but found {quote(text)}.")
            if self._group_by and is_blank(row[normalise(self._group_by)]):
                raise LesionError(f"The {quote(self._group_by)} at {place} is empty. Give every row a group.")
            check_unicode(text, self._key, place)
            yield Document(text, _group(row[normalise(self._group_by)]) if self._group_by else None)


def _lacking(column: str, place: str, fields: Iterable[object]) -> str:
    return f"There is no column {quote(column)} at {place}, which has {quote(list(fields), 200)}."


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _group(label: object) -> str:
    """Spellings of one label must not end up on both sides of a split."""
    return unicodedata.normalize("NFKC", str(label)).strip().casefold()

"""JSON and JSON Lines, and the Python objects of the same shapes."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, cast

import numpy as np

from lesion.data.files import decoding
from lesion.data.files.columns import ID_NAMES, Record, are_ids, check_distinct, contrast, normalise, role_of
from lesion.errors import LesionError, quote

_VALUE = re.compile(r"\S")
_MEMBER = re.compile(r"[^\s,:]")


def is_conversation(value: object) -> bool:
    return (
        isinstance(value, list | tuple | np.ndarray)
        and len(value) > 0
        and all(
            isinstance(m, Mapping) and ({"role", "content"} <= set(m) or {"from", "value"} <= set(m))
            for m in value
        )
    )


def holds_more(data: bytes, name: str, most: int) -> bool:
    """Whether the file, or a list of rows in it, has more than `most` members.

    `json` cannot stop partway through a list. So it is given one member at a time here, and keeps none.
    """
    # One emoji would make Python spend four bytes on every character.
    skeleton = (
        data if json.detect_encoding(data).startswith("utf-8") else decoding.decode(data, name).encode()
    )
    content, skip = skeleton.decode("latin-1"), json.JSONDecoder().raw_decode
    at, counts, kinds = 3 * content.startswith("\xef\xbb\xbf"), [0], [""]
    with suppress(ValueError, RecursionError, IndexError):  # Reading it will name the fault.
        while found := _MEMBER.search(content, at):
            at = found.start() + 1
            if found[0] in "]}":
                del counts[-1], kinds[-1]
                continue
            counts[-1] += 1
            if counts[-1] > most * (1 + (kinds[-1] == "{")):
                return True
            # Rows are in the first document, or one level down in a record, or in one of two lists.
            holds_rows = len(counts) == 1 or (len(counts) == 2 and (kinds[-1] == "{" or counts[-1] == 1))
            if found[0] in "[{" and counts[0] == 1 and holds_rows:
                counts, kinds = [*counts, 0], [*kinds, found[0]]
            else:
                at = skip(content, at - 1)[1]
    return False


def parse(content: str, name: str, column: str | None) -> Iterator[Record]:
    """One document, or several in a row as in JSON Lines."""
    documents = _documents(content, name)
    first, second = next(documents), next(documents, None)
    if second is None:
        whole = first[1]
        rows = from_mapping(whole, name, column) if isinstance(whole, dict) else whole
        yield from items(rows if isinstance(rows, list) else [rows], name, column)
        return
    for line, value in chain([first, second], documents):
        yield as_record(value, f"line {line} of {name}", column)


def _documents(content: str, name: str) -> Iterator[tuple[int, object]]:
    def fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(found := dict(pairs)) < len(pairs):
            check_distinct((key for key, _ in pairs), name)
        return found

    # Numbers stay as they were written: the answer 1.50 is not 1.5.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=fields)
    line, counted, end = 1, 0, 0
    while found := _VALUE.search(content, end):
        line, counted = line + content.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(content, found.start())
        except json.JSONDecodeError as error:
            raise LesionError(f"Line {error.lineno} of {name} is not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise LesionError(f"Line {line} of {name} is nested too deeply to be prompts.") from None
        yield line, value


def from_mapping(mapping: Mapping[str, object], name: str, column: str | None = None) -> list[object]:
    """The rows of one record, of a record of columns, or of a record that wraps a list of records."""
    mapping = {k: list(cast(Any, v)) if getattr(v, "ndim", 0) else v for k, v in mapping.items()}
    mains = (column,) if column else contrast(mapping) or ()
    keys = (
        key
        for key in mapping
        if normalise(key) in mains or (not column and role_of(key) in ("prompt", "sentence_good"))
    )
    prompts = mapping.get(main := next(keys, ""))
    wrapped = [v for v in mapping.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if "requested_rewrite" in mapping:
        sizes = {len(cells) if isinstance(cells, list) else 0 for cells in mapping.values()}
        prompts, wrapped = mapping["requested_rewrite"] if len(sizes) == 1 and 0 not in sizes else None, []
    flat = (
        isinstance(prompts, list)
        and prompts
        and not isinstance(prompts[0], list | tuple)
        and not getattr(prompts[0], "ndim", 0)
    )
    if is_conversation(prompts) or (normalise(main) in ID_NAMES and flat):
        return [mapping]
    if len(wrapped) == 1 and (prompts is None or prompts is wrapped[0]):
        return wrapped[0]
    if isinstance(prompts, dict):  # What pandas writes by default: column → row label → value.
        columns = {key: value for key, value in mapping.items() if isinstance(value, dict)}
        return [{key: cells.get(row) for key, cells in columns.items()} for row in prompts]
    if not isinstance(prompts, list | tuple):
        return [mapping]
    lists = {key: value for key, value in mapping.items() if isinstance(value, list | tuple)}
    return list(from_columns(mapping, lists, name))


def from_columns(mapping: Mapping[Any, Any], lists: Mapping[Any, Any], name: str) -> Iterator[object]:
    """The rows of a record whose columns are `lists`. Its other fields go into every row."""
    if len(set((lengths := {key: len(cells) for key, cells in lists.items()}).values())) > 1:
        raise LesionError(f"The columns of {name} differ in length: {quote(lengths, 200)}.")
    shared = {key: value for key, value in mapping.items() if key not in lists}
    return (shared | dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))


def items(values: list[object], name: str, column: str | None = None) -> Iterator[Record]:
    """Records from a list of strings, mappings or conversations, or from two lists of prompts."""
    if is_conversation(values):
        values = [values]
    elif not column and _are_two_lists(values):
        values = from_mapping({"prompt": values[0], "counterfactual": values[1]}, name)
    return (as_record(value, f"item {number} of {name}", column) for number, value in enumerate(values, 1))


def _are_two_lists(values: list[object]) -> bool:
    """Whether these are clearly a list of prompts and a list of their counterfactuals.

    Two lists of two might be two pairs, and single words or much shorter texts might be answers.
    """
    lists = [value for value in values[:3] if isinstance(value, list | tuple) and len(value) > 2]
    if len(values) != 2 or len(lists) != 2 or not all(isinstance(text, str) for text in chain(*lists)):
        return False
    first, second = (sum(map(len, texts)) / len(texts) for texts in lists)
    return second > first / 2 and all(len(text.split()) > 1 or not text.isascii() for text in chain(*lists))


def as_record(value: object, place: str, column: str | None) -> Record:
    if isinstance(value, Mapping):
        return place, value
    if column or isinstance(value, str) or is_conversation(value) or are_ids(value):
        return place, {column or "prompt": value}
    raise LesionError(
        f"Expected a prompt or a record at {place}, but found {quote(value)}. Name its parts, as in "
        '{"prompt": ..., "answer": ...} or {"prompt": ..., "counterfactual": ...}.'
    )

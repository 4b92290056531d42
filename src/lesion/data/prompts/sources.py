"""Where prompts come from: a built-in task, a file, a dataset's folder, or Python objects."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.data.files import arrow, decoding, json_files, tables
from lesion.data.files.columns import MAX_PROMPTS, Record, Roles, check_distinct, read_roles
from lesion.data.prompts import records, unread
from lesion.data.prompts.prompt import JOINS, Prompt, cautions
from lesion.data.prompts.tasks import TASKS, Encode
from lesion.errors import LesionError, quote

PromptsLike = (
    str
    | os.PathLike[str]
    | pd.DataFrame
    | Iterable[str | Mapping[str, Any] | Sequence[Mapping[str, Any]] | Sequence[str]]
)
ColumnsLike = str | Mapping[str, str | None]

# With no spaces, any ending, a slash or an underscore. With them, the ending of a table.
_FILE_NAME = re.compile(
    r"(?i)[\w.~:\\/-]*(\.[a-z0-9]{1,8}|[\\/_][\w.-]*)|.*\S\.(csv|tsv|tab|txt|jsonl?|ndjson|parquet|arrow|xlsx?)"
)


@dataclass(frozen=True)
class PromptSet:
    prompts: list[Prompt]
    path: str | None = None
    warnings: tuple[str, ...] = ()
    roles: Roles = field(default_factory=dict)
    """The column that was read in each role."""
    given: Roles = field(default_factory=dict)
    """The roles that the user settled."""
    join: str = "auto"

    @property
    def digest(self) -> str:
        """SHA-256 of the prompts themselves, however the file spelled them."""
        rows = [
            (
                p.messages or p.text,
                p.answers,
                p.wrong_answers,
                p.counterfactual_messages or p.counterfactual,
                p.spans,
            )
            for p in self.prompts
        ]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()

    def is_open(self, role: str) -> bool:
        """Whether the prompts came in columns, and the user has not said which plays this role."""
        settled = {role, f"{role}_id"} & set(self.given) or (
            "answer" in role and self.given.get("answer") == ""
        )
        return bool(self.roles) and not settled

    def check_read(self, roles: Collection[str], used: Collection[str] = ()) -> None:
        """Refuse to go on without one of these roles if a label, other than those `used`, may be it."""
        for role, name in unread.suspects(self.prompts, self.roles, used):
            if role in roles and self.is_open(role):
                raise unread.refusal(role, name)


def check_choice(prompts: object, task: str | None) -> None:
    if (prompts is None) == (task is None):
        raise LesionError(
            "Give either prompts (--prompts FILE) or a built-in task (--task ioi), and not both."
        )
    if task is not None and task not in TASKS:
        raise LesionError(f"There is no task {quote(task)}. The built-in tasks are: {', '.join(TASKS)}.")


def task_prompts(task: str, seed: int, encode: Encode) -> PromptSet:
    prompts = TASKS[task](seed, encode)
    return PromptSet([replace(p, place=f"prompt {i} of the task {task}") for i, p in enumerate(prompts, 1)])


def read_prompts(
    source: PromptsLike | PromptSet, *, columns: ColumnsLike | None = None, join: str = "auto"
) -> PromptSet:
    """Read prompts once, to pass to any function that takes them.

    A string is one prompt, unless it names a file or looks like a file's name. `columns` gives a role's
    column, as in `{"prompt": "query", "answer": "capital"}`, or None where no column plays it. `join` is
    what comes before an answer where you wrote no space: `space`, `none`, or `auto` to have it worked out.
    """
    if join not in JOINS:
        raise LesionError(f"There is no join {quote(join)}. Use one of: {', '.join(JOINS)}.")
    if isinstance(source, PromptSet):
        if columns is not None or join != "auto":
            raise LesionError("These prompts were read already. Give columns and join where they are read.")
        return source
    given = {} if columns is None else read_roles(columns)
    column = given.get("prompt") or given.get("sentence_good") or None
    path, warnings = None, list[str]()
    if isinstance(source, str) and not _is_path(source):
        source = [source]
    if isinstance(source, str | os.PathLike):
        path, place = os.fspath(source), Path(source).expanduser()
        if isinstance(source, str) and " " in source and not place.exists():
            raise LesionError(f"There is no file {quote(source)}. If it is a prompt, put it in a list.")
        name, rows = place.name, _from_path(place, column, warnings)
    else:
        name, rows = "The input", _from_objects(source, column)
    prompts, roles = records.to_prompts(rows, name, given, join)
    unread.check_whole(prompts[0], roles, given, name)
    return PromptSet(prompts, path, (*warnings, *cautions(prompts)), roles, given, join)


def _is_path(source: str) -> bool:
    # Path.exists would raise on a long one.
    return len(source) < 4096 and (os.path.exists(source) or bool(_FILE_NAME.fullmatch(source)))  # noqa: PTH110


def _from_path(place: Path, column: str | None, warnings: list[str]) -> Iterator[Record]:
    """Every limit is checked before any row is kept."""
    paths = arrow.dataset_files(place) if place.is_dir() or arrow.is_split(place) else [place]
    too_large = LesionError(
        f"{place.name} holds more than {decoding.MAX_BYTES >> 20} MB. Use a sample of it."
    )
    rows = size = 0
    if arrow.is_columnar(paths[0]):
        for path in paths:
            own = arrow.measure(path, MAX_PROMPTS - rows, decoding.MAX_BYTES - size)
            rows, size = rows + own[0], size + own[1]
            if rows > MAX_PROMPTS or size > decoding.MAX_BYTES:
                raise records.too_many(place.name) if rows > MAX_PROMPTS else too_large
        return chain.from_iterable(map(arrow.records, paths))

    if sum(path.stat().st_size for path in paths if path.is_file()) > decoding.MAX_BYTES:
        raise too_large
    contents = [(decoding.read_bytes(path), path.name) for path in paths]
    if any(tables.is_json(*own) and json_files.holds_more(*own, MAX_PROMPTS) for own in contents):
        raise records.too_many(place.name)

    def read(notes: list[str]) -> Iterator[Record]:
        try:
            for data, name in contents:
                yield from tables.parse(data, name, notes, column)
        except tables.MissingColumnError as error:
            raise LesionError(f"{error} Check --columns.") from None

    breaks = (max(data.count(b"\n"), data.count(b"\r")) for data, _ in contents)
    if len(contents) > 1 or (not tables.is_json(*contents[0]) and sum(breaks) >= MAX_PROMPTS):
        records.check_count(read([]), place.name)
    return read(warnings)


def _from_objects(source: object, column: str | None) -> Iterator[Record]:
    name = "the input"
    lists = source.values() if isinstance(source, Mapping) else [source]
    if any(isinstance(own, Sized) and not isinstance(own, str) and len(own) > MAX_PROMPTS for own in lists):
        raise records.too_many("The input")
    rows: list[object]
    if isinstance(source, pd.DataFrame):
        check_distinct(source.columns, name)
        rows = list(source.to_dict("records"))
    elif isinstance(source, Mapping):
        rows = json_files.from_mapping(source, name, column)
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        rows = list(islice(source, MAX_PROMPTS + 1))
    else:
        raise LesionError(f"Prompts must be text, a path, a DataFrame or an iterable, not {quote(source)}.")
    if len(rows) > MAX_PROMPTS:
        raise records.too_many("The input")
    return json_files.items(rows, name, column)


def is_sentence(source: str) -> bool:
    # Path.exists would raise on a long one.
    return " " in source and not Path(source).suffix[1:].isalnum() and not os.path.exists(source)  # noqa: PTH110

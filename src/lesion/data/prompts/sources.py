"""Where prompts come from: a built-in task, a file, a dataset's folder, or Python objects."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import pandas as pd

from lesion.data.files.columns import MAX_PROMPTS, Roles, are_ids, read_roles
from lesion.data.files.reading import read_records
from lesion.data.files.tables import MissingColumnError
from lesion.data.prompts import records, shapes
from lesion.data.prompts.prompt import JOINS, Prompt, cautions
from lesion.data.prompts.tasks import TASKS, Encode
from lesion.errors import LesionError, Limit, quote

PromptsLike = (
    str
    | os.PathLike[str]
    | pd.DataFrame
    | Iterable[str | Mapping[str, Any] | Sequence[Mapping[str, Any]] | Sequence[str] | Sequence[int] | int]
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
        rows = []
        for prompt in self.prompts:
            text = prompt.messages or prompt.text
            other = prompt.counterfactual_messages or prompt.counterfactual
            rows.append((text, prompt.answers, prompt.wrong_answers, other, prompt.spans))
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()

    def is_open(self, role: str) -> bool:
        """Whether the prompts came in columns, and the user has not said which plays this role."""
        unanswered = "answer" in role and self.given.get("answer") == ""
        return bool(self.roles) and not ({role, f"{role}_id"} & set(self.given) or unanswered)

    def check_read(self, roles: Collection[str], used: Collection[str] = ()) -> None:
        """Refuse to go on without one of these roles if a label, other than those `used`, may be it."""
        for role, name in shapes.suspects(self.prompts, self.roles, used):
            if role in roles and self.is_open(role):
                raise shapes.refusal(role, name)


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
    if (isinstance(source, str) and not _is_path(source)) or are_ids(source):
        source = cast(Any, [source])
    if isinstance(source, str) and " " in source and not Path(source).expanduser().exists():
        raise LesionError(f"There is no file {quote(source)}. If it is a prompt, put it in a list.")
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    name, warnings = "the input" if path is None else Path(path).expanduser().name, list[str]()
    try:
        rows = read_records(source, name, column, Limit(MAX_PROMPTS, "prompts"), warnings)
        prompts, roles = records.to_prompts(rows, "The input" if path is None else name, given, join)
    except MissingColumnError as error:
        raise LesionError(f"{error} Check --columns.") from None
    return PromptSet(prompts, path, (*warnings, *cautions(prompts)), roles, given, join)


def _is_path(source: str) -> bool:
    # Path.exists would raise on a long one.
    return len(source) < 4096 and (os.path.exists(source) or bool(_FILE_NAME.fullmatch(source)))  # noqa: PTH110

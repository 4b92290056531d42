"""Where prompts come from: a built-in task, a file, or Python objects."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from lesion.data import columns, files, text
from lesion.data.prompts import Prompt, cautions
from lesion.data.tasks import TASKS, Encode
from lesion.errors import LesionError, quote

PromptsLike = (
    str | os.PathLike[str] | pd.DataFrame | Iterable[str | Mapping[str, Any] | Sequence[Mapping[str, Any]]]
)


@dataclass(frozen=True)
class PromptSet:
    prompts: list[Prompt]
    path: str | None = None
    warnings: tuple[str, ...] = ()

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


def read_prompts(source: PromptsLike | PromptSet) -> PromptSet:
    """A string is a path. Anything else is a table, or an iterable of strings or records."""
    if isinstance(source, PromptSet):
        return source
    if isinstance(source, str | os.PathLike):
        path, warnings = Path(source).expanduser(), list[str]()
        if isinstance(source, str) and is_sentence(source):
            raise LesionError(
                f"There is no file {quote(source)}. From Python, put a single prompt in a list."
            )
        content = text.decode(text.read_bytes(path), path.name, warnings)
        prompts = columns.to_prompts(files.parse(content, path.name, warnings), path.name)
        return PromptSet(prompts, os.fspath(source), (*warnings, *cautions(prompts)))

    name = "the input"
    rows: list[object]
    if isinstance(source, pd.DataFrame):
        columns.check_distinct(source.columns, name)
        rows = list(source.to_dict("records"))
    elif isinstance(source, Mapping):
        rows = files.from_mapping(source, name)
    elif isinstance(source, Iterable):
        rows = list(islice(source, columns.MAX_PROMPTS + 1))
    else:
        raise LesionError(f"Prompts must be a path, a DataFrame or an iterable, not {quote(source)}.")
    prompts = columns.to_prompts(files.items(rows, name), name.capitalize())
    return PromptSet(prompts, warnings=tuple(cautions(prompts)))


def is_sentence(source: str) -> bool:
    # Path.exists would raise on a long one.
    return " " in source and not Path(source).suffix[1:].isalnum() and not os.path.exists(source)  # noqa: PTH110

"""A retrieval result as the start of a backup search."""

import json
import os
from dataclasses import replace

from lesion.data.prompts.sources import PromptSet, read_prompts
from lesion.errors import LesionError, quote
from lesion.results.result import Result, load_result
from lesion.results.storage import INDEX


def read_retrieval(primary: object) -> Result | None:
    """None if `primary` is neither a result nor a folder."""
    if isinstance(primary, os.PathLike) or (isinstance(primary, str) and _is_folder(primary)):
        primary = load_result(primary)
    if not isinstance(primary, Result):
        return None
    if primary.kind != "retrieval":
        raise LesionError(
            f"Only a retrieval result can give the primaries, not one of kind {quote(primary.kind)}."
        )
    if not primary.summary["heads"]:
        raise LesionError("That retrieval result ranked no heads, so it has no primaries to give.")
    return primary


def right_trials(retrieval: Result) -> PromptSet:
    """Those that the model got right."""
    if "prompt" not in (trials := retrieval.tables["trials"]):
        raise LesionError("That retrieval result was saved without its text. Give --prompts as well.")
    rows = trials[trials["right"]].to_dict("records")
    prompts = read_prompts([{"prompt": row["prompt"], "answer": json.loads(row["answers"])} for row in rows])
    pairs = zip(prompts.prompts, rows, strict=True)
    asked = [replace(prompt, at_once=True, source=row.get("needle_number")) for prompt, row in pairs]
    return replace(prompts, prompts=asked)


def _is_folder(text: str) -> bool:
    """A folder that happens to be named like a head does not count."""
    return os.sep in text or "/" in text or os.path.isfile(os.path.join(text, INDEX))  # noqa: PTH113, PTH118

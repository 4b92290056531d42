"""A retrieval result as the start of a backup search."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from lesion.data.prompts.sources import PromptSet, read_prompts
from lesion.errors import LesionError, quote
from lesion.results.result import Result, load_result
from lesion.results.storage import INDEX


@dataclass(frozen=True)
class Retrieved:
    heads: list[str]
    prompts: PromptSet | None
    """The trials that the model got right, if they were asked for."""
    chat: bool
    bos: bool
    path: str | None
    model: dict[str, Any]

    def cautions(self, model: dict[str, Any]) -> Iterator[str]:
        if model["weights"] != self.model["weights"]:
            yield f"The retrieval heads were found on other weights, those of {self.model['name']}."


def from_retrieval(primary: object, *, wants_prompts: bool) -> Retrieved | None:
    """None if `primary` is neither a result nor a folder."""
    path = None
    if isinstance(primary, os.PathLike) or (isinstance(primary, str) and _is_folder(primary)):
        path = str(os.fspath(primary))
        primary = load_result(path)
    if not isinstance(primary, Result):
        return None
    if primary.kind != "retrieval":
        raise LesionError(
            f"Only a retrieval result can give the primaries, not one of kind {quote(primary.kind)}."
        )
    if not primary.summary["heads"]:
        raise LesionError("That retrieval result ranked no heads, so it has no primaries to give.")
    prompts, trials, settings = None, primary.tables["trials"], primary.settings
    if wants_prompts:
        if "prompt" not in trials:
            raise LesionError("That retrieval result was saved without its text. Give --prompts as well.")
        rows = trials[trials["right"]].to_dict("records")
        prompts = read_prompts(
            [{"prompt": row["prompt"], "answer": json.loads(row["answers"])} for row in rows]
        )
        pairs = zip(prompts.prompts, rows, strict=True)
        asked = [replace(prompt, at_once=True, source=row.get("needle_number")) for prompt, row in pairs]
        prompts = replace(prompts, prompts=asked)
    return Retrieved(
        primary.summary["heads"],
        prompts,
        settings["chat"],
        settings["bos"],
        path,
        primary.provenance["model"],
    )


def _is_folder(text: str) -> bool:
    """A folder that happens to be named like a head does not count."""
    return os.sep in text or "/" in text or os.path.isfile(os.path.join(text, INDEX))  # noqa: PTH113, PTH118

"""Give a model a dictionary's features as units, for methods that work on prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lesion.data.examples import Example
from lesion.dictionaries import files, placing
from lesion.dictionaries.files import DictionaryLike, Opened
from lesion.engine.model import Model
from lesion.engine.runner import running
from lesion.engine.site_values import read_site
from lesion.errors import LesionError

# This many tokens are enough to tell how well a dictionary fits.
_TOKENS = 2048


@dataclass(frozen=True)
class Attached:
    """The model, and what its dictionary adds to a result. Without one, it adds nothing."""

    model: Model
    summary: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    placed: placing.Placed | None = None


def attach(
    model: Model, dictionary: DictionaryLike | Opened | None, site: str | None, examples: Sequence[Example]
) -> Attached:
    if dictionary is None:
        return Attached(model)
    opened = files.open_dictionary(dictionary, site)
    placing.check_place(model, opened)
    prompts = list(dict.fromkeys(example.context for example in examples if len(example.context) > 1))
    if sum(len(prompt) - 1 for prompt in prompts) < 2:
        raise LesionError("These prompts are too short: a prompt's first token has no features.")
    prompts = prompts[: max(2, _TOKENS // max(map(len, prompts)))]
    with running(model) as runner:
        placed = placing.place(runner, opened, prompts, read_site(runner, opened.site, prompts))
    caution = (
        f"The dictionary leaves {placed.fvu:.0%} of the variance on these prompts unexplained. That part is "
        "kept in the model and belongs to no feature, so it may hold the cause. See `lesion adapt`."
    )
    return Attached(
        placing.with_features(model, placed),
        {"dictionary": placed.describe() | {"fvu": placed.fvu}},
        {"dictionary": opened.path, "site": opened.site_given},
        {"dictionary": opened.dictionary.digest()},
        opened.provenance,
        placed.warnings + [caution] * (placed.fvu > placing.POOR),
        placed,
    )

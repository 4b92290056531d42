"""Give a model a dictionary's features as units, for methods that work on prompts."""

from collections.abc import Sequence

from lesion.data.tokens.examples import Example
from lesion.dictionaries import placing
from lesion.dictionaries.files import Opened
from lesion.dictionaries.site_values import read_site
from lesion.engine.forward.runner import running
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.methods.common.fidelity import dictionary_part
from lesion.methods.common.part import PartialResult

# This many tokens are enough to tell how well a dictionary fits.
_TOKENS = 2048


def attach(
    model: Model, opened: Opened | None, examples: Sequence[Example]
) -> tuple[Model, PartialResult, placing.Placed | None]:
    """The model with its features, what the dictionary adds to a result, and the dictionary in its place."""
    if opened is None:
        return model, PartialResult(), None
    placing.check_place(model, opened)
    prompts = list(dict.fromkeys(example.context for example in examples if len(example.context) > 1))
    if sum(len(prompt) - 1 for prompt in prompts) < 2:
        raise LesionError("These prompts are too short: a prompt's first token has no features.")
    prompts = prompts[: max(2, _TOKENS // max(map(len, prompts)))]
    with running(model) as runner:
        opened = placing.settle_site(runner, opened, prompts)
        placed = placing.place(runner, opened, prompts, read_site(runner, opened.site, prompts))
    caution = (
        f"The dictionary leaves {placed.fvu:.0%} of the variance on these prompts unexplained. That part is "
        "kept in the model and belongs to no feature, so it may hold the cause. See `lesion adapt`."
    )
    part = dictionary_part("dictionary", opened, placed)
    summary = {"dictionary": placed.describe() | {"fvu": placed.fvu}}
    part |= PartialResult(summary, warnings=[caution] * (placed.fvu > placing.POOR))
    return placing.with_features(model, placed), part, placed

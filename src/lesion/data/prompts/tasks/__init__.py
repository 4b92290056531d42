"""Built-in tasks. Their templates and word lists are model-written, except for a paper's own protocol."""

from collections.abc import Callable

from lesion.data.prompts.prompt import Prompt
from lesion.data.prompts.tasks.agreement import agreement
from lesion.data.prompts.tasks.greater_than import greater_than
from lesion.data.prompts.tasks.induction import induction
from lesion.data.prompts.tasks.ioi import ioi, ioi_coax
from lesion.data.prompts.tasks.words import Encode

__all__ = ["TASKS", "Encode"]

TASKS: dict[str, Callable[[int, Encode], list[Prompt]]] = {
    "ioi": ioi,
    "ioi-coax": ioi_coax,
    "induction": induction,
    "greater-than": greater_than,
    "agreement": agreement,
}

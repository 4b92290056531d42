"""The noise floor of half precision: how far a change in the embeddings' last bit moves what is measured."""

from collections.abc import Sequence

import numpy as np

from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward.edits import INTACT, Intervention, nudge
from lesion.engine.forward.runner import Runner
from lesion.engine.measure import sweep
from lesion.engine.measure.likelihood import losses

# Enough for its size, which is all that is wanted of it.
_PROMPTS, _WINDOWS = 32, 4


def on_prompts(runner: Runner, examples: Sequence[Example], *, energy: bool = False) -> list[str]:
    """A warning, or none in full precision."""
    if (dtype := runner.model.dtype).itemsize > 2:
        return []
    found = sweep.measure(runner, examples[:_PROMPTS], [Intervention(INTACT), Intervention(nudge(dtype))])
    moved = f"the {examples[0].metric.label} by about {np.abs(np.diff(found.metric, axis=0)).mean():.2g}"
    return [_warning(runner, moved + f", and gives an energy of about {found.energy[1].mean():.2g}" * energy)]


def on_text(runner: Runner, windows: Sequence[Tokens]) -> list[str]:
    if (dtype := runner.model.dtype).itemsize > 2:
        return []
    found = losses(runner, windows[:_WINDOWS], [INTACT, nudge(dtype)])
    return [
        _warning(runner, f"a window's loss by about {np.abs(np.diff(found, axis=0)).mean():.2g} nats a token")
    ]


def _warning(runner: Runner, moved: str) -> str:
    dtype = str(runner.model.dtype).removeprefix("torch.")
    return f"In {dtype}, rounding alone moves {moved}. Confirm smaller effects in float32."

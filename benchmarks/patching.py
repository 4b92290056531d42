"""Time layer × position patching beside TransformerLens's own routine, in one process. See `make bench`.

Both restore the residual stream from the prompt into its counterfactual, and both run whole, set-up
included. lesion runs before and after the other, and the mean counts. Loading is not timed.
"""

import numpy as np
import torch
from speed import NAME
from timing import Row, timed
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

import lesion
from lesion.data.prompts.prompt import Prompt
from lesion.data.prompts.sources import PromptSet
from lesion.data.prompts.tasks import TEMPLATES, ioi

PROMPTS = 32


@torch.no_grad()
def with_lens(lens: TransformerBridge, prompts: list[Prompt]) -> np.ndarray:
    """[layers, positions] effects."""
    rows = [(p.text, p.counterfactual, p.answers[0], p.wrong_answers[0]) for p in prompts]
    clean, corrupted, right, wrong = (
        lens.to_tokens(list(texts), prepend_bos=False) for texts in zip(*rows, strict=True)
    )

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return (logits[:, -1].gather(1, right) - logits[:, -1].gather(1, wrong)).mean()

    _, cache = lens.run_with_cache(clean)
    return (
        patching.get_act_patch_resid_pre(lens, corrupted, cache, metric) - metric(lens(corrupted))
    ).numpy()


def with_lesion(model: lesion.Model, prompts: list[Prompt]) -> np.ndarray:
    scores = lesion.sweep(model, PromptSet(prompts), units="residual", denoise=True, progress=False).tables[
        "scores"
    ]
    return (
        scores.astype({"position": int}).pivot(index="layer", columns="position", values="effect").to_numpy()
    )


def rows() -> list[Row]:
    model, lens = lesion.load(NAME), TransformerBridge.boot_transformers(NAME, device="cpu")
    prompts = ioi(0, model.tokenizer.encode, TEMPLATES[:1], PROMPTS)
    first, found = timed(lambda: with_lesion(model, prompts))
    theirs, expected = timed(lambda: with_lens(lens, prompts))
    second, _ = timed(lambda: with_lesion(model, prompts))
    np.testing.assert_allclose(found, expected, atol=1e-3)
    job = f"Residual patching, {found.shape[0]} layers × {found.shape[1]} positions, {PROMPTS} IOI prompts"
    return [Row(job, (first + second) / 2, "TransformerLens's `get_act_patch_resid_pre`", theirs)]

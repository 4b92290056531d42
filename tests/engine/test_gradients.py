from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import lesion
from lesion.engine import gates, gradients
from lesion.engine.edits import INTACT, Resample, Zero, ablate
from lesion.engine.runner import running
from lesion.papers.planted import word_tokenizer
from lesion.targets import Kind
from lesion.units import Head
from tests import tiny

BASE = Head(1, 1)


def scaled_logits(model, context, scales):
    """Last logits with each head's output multiplied by `scales[layer, head]`, by plain hooks."""

    def scale(layer, module, args):
        return (args[0].unflatten(-1, (model.n_heads, -1)) * scales[layer, :, None]).flatten(-2)

    layers = enumerate(model.anatomy.layers)
    hooks = [layer.projection.register_forward_pre_hook(partial(scale, i)) for i, layer in layers]
    logits = model.hf_model(torch.tensor([context])).logits[0, -1]
    for hook in hooks:
        hook.remove()
    return logits


@pytest.mark.parametrize(("family", "width"), [("gpt2", 256), ("gemma2", 32), ("llama", 32)])
def test_the_screen_converges_to_the_fisher_energy_of_the_jacobian(family, width):
    model = lesion.wrap(tiny.network(family, hidden_size=width), word_tokenizer())
    examples = tiny.examples(2, seed=1)
    with running(model) as runner:
        bases, ablations = [INTACT, ablate([BASE], Zero())], gates.every(model, Kind.HEADS, Zero())
        found = gradients.estimate_energies(runner, examples, bases, ablations, draws=500, seed=0)
    for column, example in enumerate(examples):
        scales = torch.ones(4, 4)
        p = scaled_logits(model, example.context, scales).softmax(-1).detach()
        for state in range(2):
            scales[BASE.layer, BASE.index] = 1 - state
            jacobian = torch.autograd.functional.jacobian(
                partial(scaled_logits, model, example.context), scales
            )
            change = (jacobian * scales).flatten(1)
            expected = p @ (change - p @ change) ** 2
            # The mean of 500 squares has a relative error of at most √(2 / 500), which is 6%.
            np.testing.assert_allclose(found[state, ..., column].ravel(), expected, rtol=0.25, atol=1e-9)


def test_estimates_depend_on_the_seed_and_the_row_but_not_on_the_batch():
    model, examples = tiny.model("gpt2"), tiny.examples(6)

    def estimate(chosen, seed=0, memory=None):
        with running(model, memory) as runner:
            bases = [INTACT, ablate([BASE], Resample())]
            ablations = gates.every(model, Kind.HEADS, Resample())
            return gradients.estimate_energies(runner, chosen, bases, ablations, draws=2, seed=seed)

    whole = estimate(examples)
    close = partial(np.allclose, rtol=1e-3, atol=1e-7)
    assert close(estimate(examples, memory=1), whole)
    assert close(estimate(examples[:2:-1]), whole[..., :2:-1])
    assert not close(estimate(examples, seed=1), whole)


def test_direct_effects_equal_the_slope_of_the_logit_difference_along_each_heads_write():
    model = tiny.model("gpt2")
    example = replace(tiny.examples(1)[0], answers=((3,),), wrong_answers=((4,),))
    body, seen = model.hf_model.transformer, []
    modules = [block.attn.c_proj for block in body.h] + [body.ln_f]
    hooks = [
        m.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1].detach())) for m in modules
    ]
    model.hf_model(torch.tensor([example.context]))
    for hook in hooks:
        hook.remove()
    residual = seen.pop().requires_grad_()
    logits = model.hf_model.lm_head(body.ln_f(residual))
    (slope,) = torch.autograd.grad(logits[3] - logits[4], residual)
    expected = [
        -(z * (m.weight.detach() @ slope)).view(4, -1).sum(1) for z, m in zip(seen, modules, strict=False)
    ]
    with running(model) as runner:
        found = gradients.estimate_slopes(
            runner, [example], gates.every(model, Kind.HEADS, Zero()), direct=True
        )
    np.testing.assert_allclose(found[..., 0], torch.cat(expected), atol=1e-5)

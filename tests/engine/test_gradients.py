from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from lesion.data.tokens.examples import Reading
from lesion.engine.forward import mask
from lesion.engine.forward.edits import INTACT, Affine, Intervention, Resample, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import gradients
from lesion.engine.reference import plain
from lesion.units import Kind, Target
from tests import tiny

BASE = Target(1, Kind.HEADS, 1)


def energies(runner, examples, bases, ablations, draws, copies=50):
    """Draws follow the row, so copies of an example can take many draws in one backward pass."""
    rows = [replace(example, row=row) for row, example in enumerate(examples * copies)]
    found = gradients.estimate_energies(runner, rows, bases, ablations, draws=draws // copies, seed=0)
    return found.reshape(*found.shape[:2], copies, -1).mean(2)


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


@pytest.mark.parametrize(("family", "width"), [("gpt2", 128), ("gemma2", 32), ("llama", 32)])
def test_the_screen_converges_to_the_fisher_energy_of_the_jacobian(family, width):
    model = tiny.wrap(tiny.network(family, hidden_size=width))
    examples = tiny.examples(2, seed=1, answers=0)
    with running(model) as runner:
        bases, ablations = [INTACT, ablate([BASE], Zero())], mask.every(model, Kind.HEADS, Zero())
        found = energies(runner, examples, bases, ablations, draws=500)
    for column, example in enumerate(examples):
        scales = torch.ones(4, 4)
        p = scaled_logits(tiny.on_cpu(model), example.context, scales).softmax(-1).detach()
        for state in range(2):
            scales[BASE.layer, BASE.index] = 1 - state
            jacobian = torch.autograd.functional.jacobian(
                partial(scaled_logits, tiny.on_cpu(model), example.context), scales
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
            ablations = mask.every(model, Kind.HEADS, Resample())
            return gradients.estimate_energies(runner, chosen, bases, ablations, draws=2, seed=seed)

    whole = estimate(examples)
    close = partial(np.allclose, rtol=1e-3, atol=1e-7)
    assert close(estimate(examples, memory=1), whole)
    assert close(estimate(examples[:2:-1]), whole[..., :2:-1])
    assert not close(estimate(examples, seed=1), whole)


def test_direct_effects_equal_the_slope_of_the_logit_difference_along_each_heads_write():
    model = tiny.model("gpt2")
    example = replace(tiny.examples(1)[0], answers=((3,),), wrong_answers=((4,),))
    network = tiny.on_cpu(model).hf_model
    body, seen = network.transformer, []
    modules = [block.attn.c_proj for block in body.h] + [body.ln_f]
    hooks = [
        m.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1].detach())) for m in modules
    ]
    network(torch.tensor([example.context]))
    for hook in hooks:
        hook.remove()
    residual = seen.pop().requires_grad_()
    logits = network.lm_head(body.ln_f(residual))
    (slope,) = torch.autograd.grad(logits[3] - logits[4], residual)
    expected = [
        -(z * (m.weight.detach() @ slope)).view(4, -1).sum(1) for z, m in zip(seen, modules, strict=False)
    ]
    with running(model) as runner:
        found = gradients.estimate_slopes(
            runner, [example], mask.every(model, Kind.HEADS, Zero()), direct=True
        )
    np.testing.assert_allclose(found[..., 0], torch.cat(expected), atol=1e-5)


def hooked_score(model, example, kind, scales, cut=None):
    """The logit difference with each unit scaled by `scales[layer, unit]`, and one block's gradient cut."""

    def scale(layer, values):
        return (values.unflatten(-1, (scales.shape[1], -1)) * scales[layer, :, None]).flatten(-2)

    with ExitStack() as stack:
        for i, block in enumerate(model.hf_model.transformer.h):
            if kind is Kind.MLP_OUT:
                stack.enter_context(block.mlp.register_forward_hook(lambda _, __, y, i=i: scale(i, y)))
            else:
                module = block.attn.c_proj if kind is Kind.HEADS else block.mlp.c_proj
                stack.enter_context(module.register_forward_pre_hook(lambda _, x, i=i: scale(i, x[0])))
            if i == cut:
                stack.enter_context(block.register_forward_hook(lambda _, x, y: x[0] + (y - x[0]).detach()))
        logits = model.hf_model(torch.tensor([example.context])).logits[0, -1]
    return logits[3] - logits[4]


@pytest.mark.parametrize("kind", [Kind.HEADS, Kind.NEURONS, Kind.MLP_OUT])
def test_the_gradient_baselines_match_their_definitions_by_plain_hooks(kind):
    model = tiny.model("gpt2")
    examples = [replace(e, answers=((3,),), wrong_answers=((4,),)) for e in tiny.examples(2, seed=1)]
    units = model.units(kind)
    removed = units[len(units) // 4]
    with running(model) as runner:
        ablations, base = mask.every(model, kind, Zero()), ablate([removed], Zero())
        found = gradients.attribution_scores(runner, examples, base, ablations)
        np.testing.assert_allclose(
            gradients.estimate_slopes(runner, examples, ablations, base=base), found[0]
        )

    kept = torch.ones(4, len(units) // 4)
    kept[1, 0] = 0

    def slope(example, layer=0, share=1.0, cut=None):
        scales = torch.ones_like(kept)
        scales[layer] = share
        score = hooked_score(tiny.on_cpu(model), example, kind, scales.requires_grad_() * kept, cut)
        return -torch.autograd.grad(score, scales)[0]

    for column, example in enumerate(examples):
        integrated = [sum(slope(example, i, step / 5)[i] for step in range(1, 6)) / 5 for i in range(4)]
        dropped = sum(slope(example, cut=cut).abs() for cut in range(4)) / 3
        expected = torch.stack([slope(example), torch.stack(integrated), dropped]).flatten(1)
        np.testing.assert_allclose(found[..., column], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("reading", [Reading(), Reading("all"), Reading("earlier", 5)])
def test_the_screen_of_neurons_matches_a_small_exact_edit_at_any_reading(reading):
    model = tiny.model("llama")
    examples = [replace(example, reading=reading) for example in tiny.examples(2, seed=1, answers=0)]
    small, units = Affine(0.98), model.units(Kind.NEURONS)
    with running(model) as runner:
        ablations = mask.every(model, Kind.NEURONS, small)
        found = energies(runner, examples, [INTACT], ablations, draws=400)
    exact = plain.measure(model, examples, [Intervention(ablate([unit], small)) for unit in units[::23]])
    np.testing.assert_allclose(found[0, ::23], exact.energy, rtol=0.3, atol=1e-10)

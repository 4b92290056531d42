"""The differentiable mask against ordinary hooks, and a kind of unit that the engine has never heard of."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import lesion
from lesion.engine.forward.edits import INTACT, Affine, Intervention, Resample, Zero, ablate
from lesion.engine.forward.mask import Mask, every, slopes
from lesion.engine.forward.runner import running
from lesion.engine.measure import activity, attribution, gradients, screen, sweep
from lesion.engine.model import model as models
from lesion.engine.reference import plain
from lesion.units import Kind, Target
from tests import tiny

PLACES = [None, (-1,), ("part",)]
EXAMPLES = [replace(e, answers=((3,),), wrong_answers=((4,),)) for e in tiny.examples(3, seed=1)]


def hooked_logit(model, example, kind, gates):
    """One logit, with each unit moved toward zero by its [layers, places, units] gates."""
    inside = torch.zeros(len(example.context), len(PLACES))
    for column, place in enumerate(PLACES):
        inside[example.positions(place), column] = 1

    def scale(gate, values):
        return (values.unflatten(-1, (gate.shape[1], -1)) * (1 - inside @ gate)[..., None]).flatten(-2)

    with ExitStack() as stack:
        for block, gate in zip(model.hf_model.transformer.h, gates, strict=True):
            if kind is Kind.MLP_OUT:
                stack.enter_context(block.mlp.register_forward_hook(lambda _, __, y, g=gate: scale(g, y)))
            else:
                module = block.attn.c_proj if kind is Kind.HEADS else block.mlp.c_proj
                stack.enter_context(module.register_forward_pre_hook(lambda _, x, g=gate: scale(g, x[0])))
        return model.hf_model(torch.tensor([example.context])).logits[0, -1, 3]


@pytest.mark.parametrize("at_zero", [True, False])
@pytest.mark.parametrize("kind", [Kind.HEADS, Kind.NEURONS, Kind.MLP_OUT])
def test_gates_at_any_values_give_the_logits_and_gradients_of_ordinary_hooks(kind, at_zero):
    model = tiny.model("gpt2")
    ablations = every(model, kind, Zero())
    shape = model.n_layers, len(EXAMPLES), len(PLACES), len(model.units(kind)) // model.n_layers
    gates = (
        torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 0.3 * (not at_zero)
    ).requires_grad_()
    expected = torch.stack(
        [hooked_logit(tiny.on_cpu(model), e, kind, gates[:, row]) for row, e in enumerate(EXAMPLES)]
    )
    with running(model) as runner, torch.enable_grad():
        mask = Mask(runner, EXAMPLES, ablations, places=PLACES)
        inputs = mask.gates if at_zero else list(gates.to(model.device))
        logits = mask.forward() if at_zero else mask.forward_with(dict(zip(ablations, inputs, strict=True)))
        found = torch.stack(slopes(logits[:, 3].sum(), inputs))
    close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-3, check_device=False)
    close(logits[:, 3], expected)
    close(found, torch.autograd.grad(expected.sum(), gates)[0])


def test_gates_that_all_examples_share_can_be_trained_to_find_a_patch():
    model = tiny.model("llama")
    point, patched = model.points(Kind.HEADS)[1], Target(1, Kind.HEADS, 2)
    wanted = torch.stack([plain.logits(model, e, ablate([patched], Resample()))[-1] for e in EXAMPLES])
    gate = torch.full((model.n_heads,), 0.5, requires_grad=True)
    optimiser = torch.optim.LBFGS([gate], line_search_fn="strong_wolfe")
    with running(model) as runner:
        mask = Mask(runner, EXAMPLES, {point: Resample()})

        def loss():
            optimiser.zero_grad()
            error = (mask.forward_with({point: gate.to(model.device)}).cpu() - wanted).square().sum()
            error.backward()
            return error

        optimiser.step(loss)
    np.testing.assert_allclose(gate.detach(), [0, 0, 1, 0], atol=1e-2)


def test_a_row_for_whole_attention_layers_is_all_that_the_engine_needs(monkeypatch):
    monkeypatch.setattr(models, "WHOLE", (*models.WHOLE, Kind.ATTN_OUT))
    monkeypatch.setitem(models.NOUNS, Kind.ATTN_OUT, "attention layer")
    model = tiny.model("llama")  # It has no biases, so an attention layer is the sum of its heads.
    layers, heads = model.units(Kind.ATTN_OUT), model.units(Kind.HEADS)
    assert len(layers) == 4
    model.check_target(layers[3])
    with pytest.raises(lesion.LesionError, match="out of range"):
        model.check_target(replace(layers[3], index=1))
    with running(model) as runner:
        for measure in (
            lambda kind: attribution.attribute_units(runner, EXAMPLES, model.units(kind), INTACT),
            lambda kind: gradients.estimate_slopes(runner, EXAMPLES, every(model, kind, Resample())),
            lambda kind: gradients.estimate_slopes(runner, EXAMPLES, every(model, kind, Zero()), direct=True),
            lambda kind: next(
                screen.estimate_effects(runner, EXAMPLES, model.points(kind), [(-1,)], [None], Zero(), seed=0)
            ),
        ):
            by_layer = measure(Kind.HEADS).reshape(4, 4, 3).sum(1)
            np.testing.assert_allclose(measure(Kind.ATTN_OUT).reshape(4, 3), by_layer, atol=1e-4)
        halved = [Intervention(ablate(units, Affine(0.5))) for units in (layers[1:2], heads[4:8])]
        np.testing.assert_allclose(*sweep.measure(runner, EXAMPLES, halved).metric, atol=1e-4)
        assert activity.last_norms(runner, EXAMPLES, layers, INTACT).shape == (4, 3)

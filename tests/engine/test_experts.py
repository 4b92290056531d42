"""Experts as units. Layer 0 is dense, and the others choose two experts of four."""

from functools import cache, partial

import numpy as np
import pytest
import torch

import lesion
from lesion import Edit, LesionError
from lesion.engine.forward.edits import Affine, Intervention, Resample, ablate
from lesion.engine.forward.mask import every
from lesion.engine.forward.runner import running
from lesion.engine.measure import gradients, sweep
from lesion.engine.measure.means import mean_outputs
from lesion.engine.reference import plain
from lesion.papers.planted import key_prompts
from lesion.units import Kind, parse_target
from tests import released, tiny
from tests.engine.test_sweep import assert_same


@cache
def mixture():
    return tiny.wrap(tiny.network("qwen3_moe", mlp_only_layers=[0]))


@torch.no_grad()
def test_zeroing_an_expert_is_zeroing_its_weights():
    network = tiny.host_network(mixture())
    network.model.layers[2].mlp.experts.down_proj[1] = 0
    found, intact = (lesion.run(mixture(), key_prompts(6), edits=edits) for edits in (Edit.zero("L2E1"), []))
    expected = torch.stack([network(torch.tensor([ids])).logits[0, -1] for ids in found.token_ids])
    torch.testing.assert_close(found.logits, expected, atol=1e-4, rtol=0)
    assert (found.logits - intact.logits).abs().max() > 0.01


def test_an_experts_activation_is_its_routing_weight():
    network, seen = tiny.host_network(mixture()), []
    (found,) = lesion.capture(mixture(), ["w1 k2 w3"], units="1.experts")["1.experts"]
    with network.model.layers[1].mlp.gate.register_forward_hook(lambda *call: seen.extend(call[2])):
        network(torch.tensor([mixture().tokenizer.encode("w1 k2 w3")]))
    torch.testing.assert_close(found.gather(1, seen[2]), seen[1].detach())
    assert (found != 0).sum(1).tolist() == [2, 2, 2]


def test_edits_that_wake_an_expert_equal_the_plain_twin():
    model, examples = mixture(), tiny.examples(3, answers=1)
    with running(model) as runner:
        mean, push = mean_outputs(runner, examples, model.points(Kind.EXPERTS)), Affine(1, torch.tensor(0.5))
        edits = ("L1E0", mean), ("2.experts@part", Resample()), ("L3E2@-1", push), ("3.experts", mean)
        interventions = [Intervention(ablate([parse_target(name)], value)) for name, value in edits]
        found = sweep.measure(runner, examples, interventions)
    assert found.energy.max(1).min() > 1e-6
    assert_same(found, plain.measure(model, examples, interventions))


def test_the_screen_gives_the_slope_of_experts_that_were_not_chosen_too():
    model, examples = mixture(), tiny.examples(2, answers=1)
    units = model.units(Kind.EXPERTS)
    with running(model) as runner:
        found = gradients.estimate_slopes(
            runner, examples, every(model, Kind.EXPERTS, Affine(1, torch.ones(())))
        )
    up, down = (
        plain.measure(
            model, examples, [Intervention(ablate([u], Affine(1, torch.tensor(step)))) for u in units]
        )
        for step in (1e-3, -1e-3)
    )
    assert np.abs(found).min() > 1e-4
    np.testing.assert_allclose(found, (up.metric - down.metric) / 2e-3, atol=1e-2, rtol=0.02)


def test_methods_take_experts():
    model, prompts, quiet = mixture(), key_prompts(12), {"progress": False}
    scores = lesion.sweep(model, prompts, units="experts", ablation="zero", **quiet).tables["scores"]
    assert set(scores["unit"]) == {f"L{layer}E{index}" for layer in (1, 2, 3) for index in range(4)}
    top = scores.iloc[0]
    metrics = [
        lesion.run(model, prompts, edits=edits).metric.mean() for edits in (Edit.zero(top["unit"]), [])
    ]
    assert top["effect"] == pytest.approx(float(metrics[0] - metrics[1]), abs=1e-4)
    backups = lesion.find_backups(model, prompts, primary=top["unit"], units="experts", holdout=0, **quiet)
    assert set(backups.tables["scores"]["unit"]) == set(scores["unit"]) - {top["unit"]}
    assert set(lesion.look(model, text=released.TEXT, units="L1E3", **quiet).tables["passages"]["unit"]) == {
        "L1E3"
    }


def test_a_layer_without_experts_says_so():
    with pytest.raises(LesionError, match="layer 0 has no routing weights"):
        lesion.run(mixture(), ["w1"], edits=Edit.zero("L0E1"))
    with pytest.raises(LesionError, match="experts 0 to 3"):
        lesion.run(mixture(), ["w1"], edits=Edit.zero("L1E4"))
    with pytest.raises(LesionError, match="has no experts"):
        lesion.sweep(tiny.model("llama"), key_prompts(2), units="experts", progress=False)


def test_an_audit_of_experts_says_what_it_leaves_intact_and_takes_no_mlps():
    prompts = [{name: row[name] for name in ("prompt", "counterfactual")} for row in key_prompts(8)]
    audit = partial(lesion.audit, mixture(), prompts, text=released.TEXT, progress=False)
    result = audit(circuit="L1E0,L3E1", skip="robust,minimal,specific,complete")
    assert "all of each MLP but its routing weights" in str(result.summary)
    with pytest.raises(LesionError, match="experts or MLPs"):
        audit(circuit="L1E0,L2MLP")


def test_a_users_gradient_passes_through_an_edited_expert():
    def metric(size):
        return lesion.run(
            mixture(), key_prompts(3), edits=Edit.apply("L1E2", lambda x: x + size)
        ).metric.sum()

    metric(size := torch.tensor(0.5, requires_grad=True)).backward()
    assert float(size.grad) == pytest.approx(float(metric(0.51) - metric(0.49)) / 0.02, rel=0.02)

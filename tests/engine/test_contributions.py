"""What retrieval adds to the engine, on every family."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import INTACT, Affine, Intervention, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import attribution, generation, sweep
from lesion.engine.packing import attention
from lesion.engine.reference import plain
from lesion.methods.retrieval.contributions import contributions
from lesion.methods.retrieval.replies import generate_each
from lesion.units import Kind, parse_target
from tests import tiny

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)
# Longer than the sliding windows of 4.
EXAMPLES = [Example(0, tuple(range(3, 14)), after=(20, 21)), Example(1, tuple(range(30, 37)))]
STEPS = [[(10, 20), (12, 5)], [(6, 9)]]


def edits(names, replacement=None):
    return ablate([parse_target(name) for name in names.split()], replacement or Zero())


@every_family
def test_writes_sum_to_each_heads_direct_effect_and_all_parts_to_the_logit(family):
    model = tiny.model(family)
    with running(model) as runner:
        found = contributions(runner, EXAMPLES, STEPS)
        rivals = contributions(runner, EXAMPLES, [[(p, 1) for p, _ in own] for own in STEPS])
        cut = [
            Example(0, (e.context + e.after)[: p + 1], ((t,),), ((1,),))
            for e, own in zip(EXAMPLES, STEPS, strict=True)
            for p, t in own
        ]
        parts, _ = attribution.attribute(runner, cut)
    summed = np.vstack([(found[index].writes - rivals[index].writes).sum(-1) for index in range(2)]).T
    np.testing.assert_allclose(summed, parts[:16], atol=1e-4)
    logits = np.array([plain.logits(model, e)[-1, [e.answers[0][0], 1]].tolist() for e in cut])
    logits = 3 * np.arctanh(logits / 3) if family == "gemma2" else logits
    np.testing.assert_allclose(summed.sum(0) + parts[16:].sum(0), logits[:, 0] - logits[:, 1], atol=1e-3)
    values = plain.PlainPass(tiny.on_cpu(model), EXAMPLES[0], INTACT).values
    weights = torch.cat([values[point][[10, 12]] for point in model.points(Kind.ROUTE)], dim=1)
    np.testing.assert_allclose(found[0].reads, weights, atol=1e-5)


def test_the_bare_score_is_the_papers_formula_under_grouped_queries_and_a_window():
    model = tiny.model("mistral")
    with running(model) as runner:
        found = contributions(runner, EXAMPLES, STEPS, bare=True)[0].writes
    values, projection = (
        plain.PlainPass(tiny.on_cpu(model), EXAMPLES[0], INTACT).values,
        tiny.on_cpu(model).hf_model.model.layers[2].self_attn.o_proj,
    )
    for head in range(4):
        written = values[2, Kind.V][:, head] @ projection.weight[:, 8 * head : 8 * head + 8].T
        expected = values[2, Kind.ROUTE][12, head] * (written @ tiny.on_cpu(model).hf_model.lm_head.weight[5])
        np.testing.assert_allclose(found[1, 8 + head], expected.detach(), atol=1e-5)
    assert not found[1, :, :9].any()


@pytest.mark.parametrize(
    ("family", "module", "rows"),
    [
        ("gpt_neox", "gpt_neox.layers.1.attention.query_key_value", slice(48, 56)),
        ("phi3", "model.layers.1.self_attn.qkv_proj", slice(16, 24)),
        ("qwen3", "model.layers.1.self_attn.q_proj", slice(32, 48)),
        ("olmo2", "model.layers.1.self_attn.q_proj", slice(16, 24)),
    ],
)
def test_a_raw_query_edit_equals_changing_the_projections_own_rows(family, module, rows):
    model, network, example = tiny.model(family), tiny.network(family), EXAMPLES[1]
    for parameter in network.get_submodule(module).parameters():
        parameter.data[rows] *= -2
    with running(model) as runner:
        found = sweep.measure(
            runner, [replace(example, answers=((4,),))], [Intervention(edits("L1H2.q_raw", Affine(-2)))]
        )
    expected = network(torch.tensor([example.context])).logits[0, -1].log_softmax(-1)[4]
    assert found.metric[0, 0] == pytest.approx(expected.item(), abs=1e-4)
    assert found.energy[0, 0] > 1e-4


# `test_contract` generates on every family. What is shared here depends only on how keys are kept.
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gpt_neo", "gemma2", "qwen3"])
def test_generating_under_many_edits_equals_generating_under_each(family):
    model, examples = tiny.model(family), tiny.examples(3, seed=3, answers=0)
    whole = [
        edits("L2H1.q_raw L3H0"),
        INTACT,
        edits("L2H1.q_raw"),
        edits("L0H0 L2H1.q_raw"),
        edits("L2H3"),
        edits("L2H3"),
    ]
    late = [edits("1.route@-1+continuation:0"), INTACT, edits("L0H1@-1+continuation", Affine(5))]
    decoding = generation.Decoding(4, stop=range(6), temperature=0.3)
    with running(model) as runner:
        for edit_sets in (whole, late):
            expected = [generation.generate(runner, examples, own, decoding) for own in edit_sets]
            assert generate_each(runner, examples, edit_sets, decoding) == expected


def test_a_long_windowed_prompt_is_attended_in_pieces(monkeypatch):
    model, example = tiny.model("gemma3_text"), Example(0, tuple(range(40)), ((3,),))
    monkeypatch.setattr(attention, "_LONG", 8)
    monkeypatch.setattr(attention, "_SCORES", 4 * 40 * 7)
    seen, whole = [], attention.Attention._mask
    monkeypatch.setattr(
        attention.Attention, "_mask", lambda self: seen.append(len(self.query)) or whole(self)
    )
    with running(model) as runner:
        found = sweep.measure(runner, [example], [Intervention(INTACT)])
    np.testing.assert_allclose(
        found.metric, plain.measure(model, [example], [Intervention(INTACT)]).metric, atol=1e-4
    )
    assert max(seen) == 7

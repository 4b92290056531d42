"""Sparse attention, recurrences beside attention, blocks with one part, and positions that skip padding."""

import pytest
import torch

import lesion
from lesion import Edit, LesionError
from lesion.data.tokens.examples import Example
from lesion.engine.forward import stacking
from lesion.engine.forward.edits import CLEAN, INTACT, Affine, Intervention, Resample, UnitEdit, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import generation, sweep
from lesion.engine.packing.split_cache import split_cache
from lesion.engine.reference import plain
from lesion.papers.planted import key_prompts, word_tokenizer
from lesion.units import Kind, Target
from tests import needles, probes, tiny
from tests.engine.test_large_models import saved_for_backward
from tests.engine.test_sweep import assert_same

SPARSE = ["glm_moe_dsa", "hy_v4", "minimax_m3_vl_text", "qwen4_text"]
"""Their indexers see all of 16 tokens."""


@pytest.mark.parametrize("family", tiny.ODD)
def test_edits_and_generation_equal_the_plain_twin(family, monkeypatch):
    monkeypatch.setattr(stacking, "stack_size", lambda *_: 3)
    model, examples = tiny.model(family), tiny.examples(3, answers=1)
    first, last = model.attention_layers[0], model.attention_layers[-1]
    edit_sets = [
        ablate([Target(last, Kind.HEADS, 1)], Zero()),
        ablate([Target(first, Kind.V, 0, at=(-1,))], Resample()),
        ablate([Target(first, Kind.Q_RAW, 2)], Zero()),
        ablate([Target(1, Kind.RESID_PRE, at=("part",))], Affine(0.5)),
        ablate([Target(last, Kind.ROUTE, at=(-1,), keys=(-1,))], Zero()),
    ]
    interventions = [Intervention(edits) for edits in edit_sets]
    with running(model) as runner:
        found = sweep.measure(runner, examples, interventions)
        [made] = generation.generate(runner, examples[:1], INTACT, generation.Decoding(3))
    assert found.energy.max(1).min() > 1e-7
    assert_same(found, plain.measure(model, examples, interventions), 2e-4)
    assert tuple(plain.logits(model, examples[0], after=made[:-1])[-3:].argmax(1).tolist()) == made


@pytest.mark.parametrize("family", SPARSE)
@torch.no_grad()
def test_sparse_attention_is_exact_up_to_its_budget_and_refused_past_it(family):
    model, ids = tiny.model(family), torch.arange(3, 20)
    found = lesion.run(model, [ids[:16].tolist(), ids[1:].tolist()], bos=False).logits
    expected = tiny.host_network(model)(torch.stack([ids[:16], ids[1:]])).logits[:, -1]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    with pytest.raises(LesionError, match="16"):
        lesion.run(model, [ids.tolist()], bos=False)
    with running(model) as runner, pytest.raises(LesionError, match="turns sparse past 16 tokens"):
        generation.generate(runner, [Example(0, tuple(range(15)))], INTACT, generation.Decoding(3))
    with pytest.raises(LesionError, match="cannot take over"), split_cache(model.hf_model, {}, 4, 8):
        pass


@torch.no_grad()
def test_robertas_positions_skip_its_padding_token_to_the_end_of_its_context():
    model, prompts = tiny.model("roberta"), [[3, 7, 4, 5], [3, 7, 7, 6], list(range(10, 36))]
    expected = [tiny.host_network(model)(torch.tensor([ids])).logits[0, -1] for ids in prompts]
    torch.testing.assert_close(
        lesion.run(model, prompts, bos=False).logits, torch.stack(expected), atol=1e-4, rtol=0
    )
    with pytest.raises(LesionError, match="context of 26"):
        lesion.run(model, [list(range(10, 37))], bos=False)


def test_a_recurrence_beside_frozen_heads_still_carries_an_edit_to_later_tokens():
    model, examples = tiny.model("falcon_h1"), [Example(0, (3, 4, 5, 6), ((7,),))]
    frozen = {UnitEdit(Target(layer, Kind.HEADS), CLEAN) for layer in (1, 2, 3)}
    interventions = [Intervention(ablate([Target(0, Kind.HEADS, at=(1,))], Zero()) | frozen)]
    with running(model) as runner:
        found = sweep.measure(runner, examples, interventions)
    assert found.energy.min() > 1e-5
    assert_same(found, plain.measure(model, examples, interventions), 2e-4)


@torch.no_grad()
def test_only_some_of_nemotrons_layers_have_neurons():
    model = tiny.model("nemotron_h")
    assert [point.layer for point in model.points(Kind.NEURONS)] == [1, 3]
    found, network = lesion.run(model, key_prompts(1), edits=Edit.zero("L1N5")), tiny.host_network(model)
    network.model.layers[1].mixer.down_proj.weight[:, 5] = 0
    expected = network(torch.tensor(found.token_ids)).logits[:, -1]
    torch.testing.assert_close(found.logits, expected, atol=1e-4, rtol=0)
    for unit, cause in (("L0N5", "has no MLP"), ("L1H0", "only an MLP")):
        with pytest.raises(LesionError, match=cause):
            lesion.run(model, key_prompts(1), edits=Edit.zero(unit))


@torch.no_grad()
def test_falcon_has_neurons_though_it_scales_their_projection():
    model = tiny.model("falcon_h1")
    found, network = lesion.run(model, key_prompts(1), edits=Edit.zero("L1N5")), tiny.host_network(model)
    network.model.layers[1].feed_forward.down_proj.weight[:, 5] = 0
    expected = network(torch.tensor(found.token_ids)).logits[:, -1]
    torch.testing.assert_close(found.logits, expected, atol=1e-4, rtol=0)


def test_a_scan_that_pads_each_sequence_to_a_chunk_stays_within_the_budget():
    model, budget = lesion.wrap(tiny.network("falcon_h1", mamba_chunk_size=128), word_tokenizer()), 2**25
    assert budget / 8 < max(saved_for_backward(model, tiny.examples(12), budget)) < budget


def test_recurrent_gemma_keeps_no_graph_after_a_gradient():
    model, vector = tiny.model("recurrent_gemma"), torch.zeros(32, requires_grad=True)
    lesion.run(model, key_prompts(2), edits=Edit.add("0.resid_pre", vector)).metric.sum().backward()
    assert vector.grad.any()
    assert model.hf_model.model.layers[0].temporal_block.rg_lru.recurrent_states is None


@pytest.mark.parametrize(("family", "changes"), [("opt", {"word_embed_proj_dim": 16}), ("roberta", {})])
def test_heads_are_not_scored_against_an_unembedding_that_reads_other_coordinates(family, changes):
    with pytest.raises(LesionError, match="reads a projection"):
        lesion.find_retrieval_heads(tiny.wrap(tiny.network(family, **changes)), needles.NEEDLES, score="bare")


def test_what_would_be_wrong_on_these_models_is_refused():
    falcon = tiny.model("falcon_h1")
    for cause, call in {
        "is recurrent": lambda: lesion.probe(falcon, probes.prompts(40), target="key", routes=True),
        "do not simply add": lambda: lesion.sweep(falcon, key_prompts(2), to="logits"),
        "an indexer chooses": lambda: lesion.find_circuit(tiny.model("glm_moe_dsa"), key_prompts(8)),
    }.items():
        with pytest.raises(LesionError, match=cause):
            call()

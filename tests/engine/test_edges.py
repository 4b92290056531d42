"""Edge patching and edge scores against ordinary passes and a plain twin."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from lesion.data.circuits.edges import EdgeGraph
from lesion.engine.edges import attribution
from lesion.engine.edges.attribution import WholeRun
from lesion.engine.edges.pairs import Pairs
from lesion.engine.edges.patching import PatchedRun
from lesion.engine.edges.selfcheck import wired
from tests import plain_edges, tiny

FAMILIES = [family for family in tiny.FAMILIES if not family.startswith("olmo")]
close = lambda found, expected: torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-4)  # noqa: E731


@cache
def model_of(family):
    """Two layers, since the twin runs a block for each reader."""
    changes = {"num_hidden_layers": 2} | {
        "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
        "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    }.get(family, {})
    return tiny.wrap(tiny.network(family, **changes))


def patched(model, examples, mask):
    with wired(model) as wiring:
        pairs = Pairs(wiring, examples)
        return PatchedRun(pairs, mask).logits, pairs.batch


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_all_edges_give_the_clean_run_and_none_the_counterfactuals(family):
    # A prompt of one token is lined up with its donor's first token, and not with its last.
    model, examples = tiny.model(family), [e for e in tiny.examples(8) if len(e.context) > 1]
    real, network = plain_edges.graph_of(model).real, tiny.on_cpu(model).hf_model
    for mask, side in ((real, "context"), (real & False, "donor")):
        logits, batch = patched(model, examples, mask)
        for (owner, seen), place in batch.read_index.items():
            tokens = getattr(examples[owner], side) + seen
            close(logits[place], network(torch.tensor([tokens])).logits[0, -1])


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_random_masks_equal_the_plain_twin(family):
    model, examples = model_of(family), tiny.examples(4, seed=tiny.number(family), answers=0)
    graph, rng = plain_edges.graph_of(model), np.random.default_rng(0)
    ranked = graph.ranked(rng.random(graph.real.shape))
    masks = [
        graph.real * rng.random(graph.real.shape),
        graph.circuit(ranked[:12]),
        graph.circuit(ranked[:30]),
    ]
    for mask in masks:
        logits, _ = patched(model, examples, mask)
        for found, example in zip(logits, examples[:2], strict=False):
            close(found, plain_edges.patched(tiny.on_cpu(model), example, torch.tensor(mask).float())[-1])


def difference(logits):
    return logits[..., 3] - logits.logsumexp(-1)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_scores_equal_the_plain_twins(family):
    model, examples = model_of(family), tiny.examples(2, seed=1, answers=0)
    with wired(model) as wiring:
        pairs = Pairs(wiring, examples)
        eap = attribution.attributed(WholeRun(pairs, tracked=True), difference)
        integrated = attribution.integrated(WholeRun(pairs), difference, [0, 0.5])
    for found, shares in ((eap, [1]), (integrated, [0, 0.5])):
        for own, example in zip(found, examples, strict=True):
            close(own, plain_edges.eap_ig(tiny.on_cpu(model), example, difference, shares))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2", "qwen3"])
def test_the_masks_slopes_equal_the_plain_twins(family):
    model, examples = model_of(family), tiny.examples(2, seed=2, answers=0)
    real = plain_edges.graph_of(model).real
    mask = real * np.random.default_rng(0).random(real.shape)
    with wired(model) as wiring:
        found = PatchedRun(Pairs(wiring, examples), mask, tracked=True).slopes(difference)
    leaf = torch.tensor(mask).float().requires_grad_()
    total = sum(difference(plain_edges.patched(tiny.on_cpu(model), e, leaf)[-1]) for e in examples)
    close(found, torch.autograd.grad(total, leaf)[0])


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "qwen3"])
@torch.no_grad()
def test_one_cut_edge_equals_its_mask_also_with_a_writer_gone(family):
    model, examples = model_of(family), tiny.examples(3, answers=0)
    with wired(model) as wiring:
        pairs, graph = Pairs(wiring, examples), wiring.graph
        run, mask = WholeRun(pairs, gone=[graph.unit(1)]), graph.real.copy()
        mask[1] = False
        for writer, reader in np.argwhere(mask[:3]).tolist():
            without = mask.copy()
            without[writer, reader] = False
            close(run.cut(reader, run.changes()[writer]), PatchedRun(pairs, without).logits.cpu())


def test_gpt2s_graph_has_the_published_size_and_order():
    graph = EdgeGraph(12, 12, parallel=False)
    assert (graph.real.shape, graph.real.sum()) == ((157, 445), 32_491)
    assert graph.real.sum() - replace(graph, parallel=True).real.sum() == 144
    assert [graph.name(0, 0), graph.name(13, 37 + 12), graph.name(156, 444)] == [
        *("input->a0.h0<q>", "m0->a1.h0<k>", "m11->logits")
    ]


def test_a_circuit_loses_the_edges_on_no_path_from_the_input_to_the_logits():
    graph = EdgeGraph(3, 2, parallel=False)
    places = {
        graph.name(*np.divmod(place, len(graph.readers))): place for place in np.flatnonzero(graph.real)
    }
    path = ["input->a0.h1<v>", "a0.h1->m1", "m1->logits"]
    stray = ["input->a0.h0<q>", "a0.h0->a1.h0<k>", "m0->a2.h0<v>", "a2.h0->logits"]
    kept = graph.circuit(np.array([places[name] for name in path + stray]))
    assert [graph.name(*edge) for edge in np.argwhere(kept)] == path

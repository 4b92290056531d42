"""Edges cut at spans and under every replacement, against a plain twin and the engine for units."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lesion.data.circuits.edge_names import OtherEdges, parse_edges
from lesion.data.tokens.examples import Example
from lesion.engine.edges import cutting
from lesion.engine.edges.cutting import CutBatch, Cuts
from lesion.engine.edges.selfcheck import wired
from lesion.engine.forward.edits import INTACT, Intervention, Resample, Zero, ablate
from lesion.engine.measure import likelihood, sweep
from lesion.engine.measure.means import mean_outputs
from lesion.methods.sweep.grid import edits_for
from lesion.methods.sweep.options import SweepOptions
from lesion.units import HookPoint, Kind, Target
from tests import plain_edges, tiny
from tests.engine.test_edges import close, model_of

PLACES = [None, (-1,), ("part",), (0, -1)]


def edges_of(graph, rng, count):
    cells = rng.permutation(np.argwhere(graph.real))[:count].tolist()
    return [replace(graph.edge(*cell), at=PLACES[rng.integers(len(PLACES))]) for cell in cells]


def marked(graph, example, edges):
    """[tokens, writers, readers] by the edges' names."""
    mask = torch.zeros(len(example.context), *graph.real.shape)
    for edge in edges:
        writer, reader = str(edge).partition("@")[0].split("->")
        mask[example.positions(edge.at), graph.writers.index(writer), graph.readers.index(reader)] = 1
    return mask


def mean_of(runner, examples):
    points = [*runner.model.points(Kind.HEADS), *runner.model.points(Kind.MLP_OUT)]
    return mean_outputs(runner, examples, [HookPoint(0, Kind.RESID_PRE), *points], n_slots=2)


def plain_mean(model, examples, size):
    """Each writer's mean output: at the first token, and at all the others."""
    runs = [torch.stack(plain_edges.whole(model, example.context).written) for example in examples]
    first, rest = (
        torch.cat([run[:, part] for run in runs], 1).mean(1) for part in (slice(1), slice(1, None))
    )
    return torch.stack([first, *[rest] * (size - 1)], 1)


@pytest.mark.parametrize(
    ("family", "mean"),
    [
        ("gpt2", False),
        ("gemma2", False),
        ("qwen3", False),
        ("gpt2", True),
        ("gpt_neox", True),
        ("llama", True),
    ],
)
@torch.no_grad()
def test_one_run_after_another_equals_the_plain_twin(family, mean):
    """Each run starts from the layers that it shares with the last."""
    model, examples, rng = model_of(family), tiny.examples(4, seed=3, answers=0), np.random.default_rng(0)
    plain, graph, example = tiny.on_cpu(model), plain_edges.graph_of(model), examples[1]
    late = [*parse_edges("m0->a1.h1<k>@part"), *parse_edges("a1.h0->logits@-1")]
    kept, few = edges_of(graph, rng, 40), edges_of(graph, rng, 6)
    whole = [replace(edge, at=None) for edge in few]
    states = [(None, whole), (None, whole[:5]), (None, late), (None, late[:1]), (None, few), (kept, few)]
    states += [(kept[:20], []), ([*kept[:20], *late], []), ([], [])]
    with wired(model) as wiring:
        replacement = mean_of(wiring.runner, examples) if mean else Resample()
        batch = CutBatch(wiring, examples, replacement)
        edit_sets = [
            [*cut, *([] if own is None else [OtherEdges(kept=frozenset(own))])] for own, cut in states
        ]
        found = [batch.logits(ablate(targets, replacement))[1] for targets in edit_sets]
    others = plain_mean(plain, examples, len(example.context)) if mean else None
    for logits, (own, cut) in zip(found, states, strict=True):
        mask = (1 if own is None else marked(graph, example, own)) * (1 - marked(graph, example, cut))
        close(logits, plain_edges.patched(plain, example, mask, others=others)[-1])


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_first_order_harms_equal_the_plain_twins_gradients(family):
    model, examples = model_of(family), tiny.examples(2, seed=2, answers=0)
    examples, graph = [replace(e, answers=((3,),)) for e in examples], plain_edges.graph_of(model)
    cut = edges_of(graph, np.random.default_rng(1), 12)
    with wired(model) as wiring:
        (found,) = Cuts(wiring, examples, Resample()).harms([ablate(cut, Resample())])
    for own, example in zip(found.T, examples, strict=True):
        gates = torch.ones(graph.real.shape, requires_grad=True)
        logits = plain_edges.patched(tiny.on_cpu(model), example, gates * (1 - marked(graph, example, cut)))
        (slopes,) = torch.autograd.grad(logits[-1].log_softmax(-1)[3], gates)
        close(torch.tensor(own).float(), slopes[graph.real])


def leaving(graph, unit):
    edges = (graph.edge(*cell) for cell in np.argwhere(graph.real).tolist())
    return [replace(edge, at=unit.at) for edge in edges if edge.writer == replace(unit, at=None)]


@pytest.mark.parametrize("ablation", ["zero", "mean", "resample"])
def test_to_cut_all_that_a_unit_sends_is_to_ablate_it(ablation):
    model, examples = tiny.model("llama"), tiny.examples(6)
    units = [Target(0, Kind.HEADS, 1), Target(1, Kind.MLP_OUT, at=("part",)), Target(2, Kind.HEADS, 0, (-1,))]
    with wired(model) as wiring:
        runner = wiring.runner
        replacement = (
            mean_of(runner, examples) if ablation == "mean" else Zero() if ablation == "zero" else Resample()
        )
        as_units, as_edges = (
            [Intervention(ablate(each(unit), replacement)) for unit in units]
            for each in (lambda unit: [unit], lambda unit: leaving(wiring.graph, unit))
        )
        found, expected = (
            Cuts(wiring, examples, replacement).measure(as_edges),
            sweep.measure(runner, examples, as_units),
        )
    for name in ("metric", "correct", "top_choice"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-4)


def test_the_loss_on_text_equals_that_of_the_units():
    model, unit = tiny.model("gpt2"), Target(1, Kind.HEADS, 2)
    windows = [tuple(row) for row in np.random.default_rng(0).integers(tiny.VOCABULARY, size=(3, 9)).tolist()]
    with wired(model) as wiring:
        mean = mean_of(wiring.runner, [Example(row, window) for row, window in enumerate(windows)])
        found = cutting.losses(wiring, windows, mean, [INTACT, ablate(leaving(wiring.graph, unit), mean)])
        expected = likelihood.losses(wiring.runner, windows, [INTACT, ablate([unit], mean)])
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert np.abs(found[0] - found[1]).min() > 1e-3


@pytest.mark.parametrize(
    ("to", "reader"), [("logits", "logits"), ("L2H1.k", "a2.h1<k>"), ("L2H3.q", "a2.h3<q>")]
)
def test_a_sweeps_path_past_frozen_mlps_is_one_edge(to, reader):
    model, examples, sender = tiny.model("llama"), tiny.examples(6), Target(0, Kind.HEADS, 2, ("part",))
    options = SweepOptions(task="ioi", to=to, freeze_mlps=True)
    path, edge = edits_for(sender, Resample(), options, model), parse_edges(f"a0.h2->{reader}@part")
    with wired(model) as wiring:
        found = Cuts(wiring, examples, Resample()).measure([Intervention(ablate(edge, Resample()))])
        expected = sweep.measure(wiring.runner, examples, [Intervention(path), Intervention(INTACT)])
    np.testing.assert_allclose(found.metric[0], expected.metric[0], atol=1e-4)
    assert np.abs(expected.metric[0] - expected.metric[1]).max() > 1e-3

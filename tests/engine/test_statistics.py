"""What the checks and pruning read out of the engine, against the plain twin."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import lesion
from lesion.data.tokens.examples import Example, Reading
from lesion.engine.forward.edits import INTACT, Intervention, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import activity, attribution, sampling, sweep
from lesion.engine.measure.likelihood import losses
from lesion.engine.reference import plain
from lesion.methods.backups.synergy import interaction_energies
from lesion.methods.pruning import projections
from lesion.progress import SILENT
from lesion.units import Kind, Target, parse_target, parse_units
from tests import tiny


def zero(*names):
    return ablate([parse_target(name) for name in names], Zero())


@pytest.mark.parametrize(
    ("reading", "answers"),
    [
        (Reading("all"), 0),
        (Reading("all"), 2),
        (Reading("earlier", 7), 2),
        (Reading("last", 2), 0),
        (Reading(top=99), 0),
    ],
)
def test_energies_at_other_readings(reading, answers):
    model = tiny.model("qwen2")
    examples = [replace(example, reading=reading) for example in tiny.examples(4, answers=answers)]
    interventions = [
        Intervention(zero("L1H2"), zero("L0H1")),
        Intervention(zero("L3N4")),
        Intervention(zero("L1MLP@part")),
    ]
    with running(model) as runner:
        found = sweep.measure(runner, examples, interventions)
    expected = plain.measure(model, examples, interventions)
    np.testing.assert_allclose(found.energy, expected.energy, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(found.metric, expected.metric, rtol=1e-4, atol=1e-4)


def test_interactions():
    model, examples, a, b = tiny.model("gpt2"), tiny.examples(3, answers=0), zero("L1H2"), zero("L2MLP")
    with running(model) as runner:
        found = interaction_energies(runner, examples, [(a, b)])[:, 0]
    for column, example in enumerate(examples):
        z, z_a, z_b, z_ab = (plain.logits(model, example, edits)[-1] for edits in (INTACT, a, b, a | b))
        p, changes = z.softmax(-1), (z_a - z, z_b - z, z_ab - z_a, z_ab - z_a - z_b + z)
        expected = [float(p @ change**2 - (p @ change) ** 2) for change in changes]
        np.testing.assert_allclose(found[:, column], expected, rtol=1e-3, atol=1e-6)


def test_norms_correlations_and_spreads_leave_out_the_first_token():
    model, examples = tiny.model("llama"), tiny.examples(6, answers=0)
    units, edits = parse_units("L2H1 L1MLP L3N5"), zero("L0H0")

    def sizes(unit, edits=INTACT):
        values = (
            plain.PlainPass(tiny.on_cpu(model), example, edits).values[unit.point] for example in examples
        )
        own = (v if unit.index is None else v[:, unit.index] for v in values)
        return [v.reshape(len(v), -1).norm(dim=1).numpy() for v in own]

    with running(model, 300_000) as runner:
        norms = activity.last_norms(runner, examples, units, edits)
        together = activity.correlations(runner, examples, Kind.HEADS, units)
        spread = activity.head_spreads(runner, examples)[2]
    np.testing.assert_allclose(norms, [[v[-1] for v in sizes(unit, edits)] for unit in units], rtol=1e-3)
    later = [np.concatenate([v[1:] for v in sizes(unit)]) for unit in [*parse_units("L1H3"), *units]]
    np.testing.assert_allclose(together[7], np.corrcoef(later)[0, 1:], atol=1e-4)
    heads = np.vstack(
        [
            plain.PlainPass(tiny.on_cpu(model), e, INTACT).values[2, Kind.HEADS][1:].flatten(1)
            for e in examples
        ]
    )
    np.testing.assert_allclose(spread.mean, heads.mean(0), atol=1e-4)
    np.testing.assert_allclose(spread.covariance, np.cov(heads.T, bias=True), atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_under_an_edit_the_units_sum_to_the_logit_and_neurons_to_their_mlp(family):
    model, edits = tiny.model(family), zero("L1H2")
    examples = [replace(e, answers=((3,),), wrong_answers=((4,),)) for e in tiny.examples(3)]
    wholes = [*model.units(Kind.MLP_OUT), *model.units(Kind.HEADS), Target(0, Kind.RESID_PRE)]
    with running(model) as runner:
        parts = attribution.attribute_units(runner, examples, wholes, edits)
        neurons = attribution.attribute_units(runner, examples, model.units(Kind.NEURONS), edits)
    logits = torch.stack([plain.logits(model, example, edits)[-1] for example in examples])
    logits = 3 * torch.atanh(logits / 3) if family == "gemma2" else logits
    np.testing.assert_allclose(parts.sum(0), logits[:, 3] - logits[:, 4], atol=1e-3)
    np.testing.assert_allclose(neurons.reshape(4, -1, 3).sum(1), parts[:4], atol=1e-4)


def test_losses_under_a_linear_map():
    model, rng = tiny.model("gpt_neox"), np.random.default_rng(0)
    windows = [tuple(row) for row in rng.integers(50, size=(5, 9)).tolist()]
    mixed = ablate([Target(2, Kind.HEADS)], projections.linear(model, rng.normal(size=(32, 32)), np.ones(32)))
    edit_sets = [mixed, mixed | zero("L3H0"), INTACT, INTACT]
    with running(model, 200_000) as runner:
        found = losses(runner, windows, edit_sets)
    for edits, own in zip(edit_sets, found, strict=True):
        logits = torch.stack([plain.logits(model, Example(0, window), edits)[:-1] for window in windows])
        expected = torch.nn.functional.cross_entropy(
            logits.mT, torch.tensor(windows)[:, 1:], reduction="none"
        )
        np.testing.assert_allclose(own, expected.mean(1), rtol=1e-4)


def test_a_loaded_models_text_is_cached_and_a_damaged_cache_is_ignored(planted_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling.constants, "HF_ASSETS_CACHE", tmp_path)
    with running(lesion.load(planted_folder)) as runner:
        first = sampling.own_text(runner, 6, 3, 0, SILENT)
        (path,) = tmp_path.glob("lesion/*")
        path.write_text("[[1, 2")
        assert (
            sampling.own_text(runner, 6, 3, 0, SILENT) == first != sampling.own_text(runner, 6, 3, 1, SILENT)
        )
        monkeypatch.delattr(sampling, "generate")
        assert sampling.own_text(runner, 6, 3, 0, SILENT) == first

from dataclasses import replace

import numpy as np
import pytest
import torch

from lesion.engine.forward.edits import INTACT, Intervention, PerRow, UnitEdit
from lesion.engine.forward.runner import running
from lesion.engine.measure import sweep
from lesion.engine.reference import plain
from lesion.methods.probes.stream import Stream, residuals
from lesion.methods.probes.untrained import untrained
from lesion.units import HookPoint, Kind, Target
from tests import tiny

PLACES = [(0,), (-1,)]


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.UNEVEN])
def test_offsets_for_each_example_layer_by_layer_and_in_a_sweep(family):
    model, examples = tiny.model(family), tiny.examples(3, seed=1, answers=0)
    examples.append(replace(examples[0], row=3))
    offsets = np.random.default_rng(0).normal(size=(2, 4, model.anatomy.width)).astype(np.float32)
    slots = range(4)
    edits = frozenset(
        UnitEdit(Target(layer, Kind.RESID_POST, at=PLACES[layer]), PerRow.of(1, offsets[layer], slots))
        for layer in (0, 1)
    )
    interventions = [
        Intervention(edits),
        Intervention(
            frozenset([UnitEdit(Target(3, Kind.RESID_POST, at=(-1,)), PerRow.of(0, offsets[0], slots))])
        ),
    ]
    with running(model) as runner:
        clean, flow = residuals(runner, examples, [3], PLACES)[0], Stream(runner, examples, PLACES)
        for layer in range(4):
            flow.advance()
            if layer < 2:
                flow.add(layer, offsets[layer])
        edited, found = np.array([flow.read(0), flow.read(1)]), sweep.measure(runner, examples, interventions)
    for values, own in ((clean, INTACT), (edited, edits)):
        runs = [
            plain.PlainPass(tiny.on_cpu(model), replace(e, answers=()), own, inside=False) for e in examples
        ]
        expected = [run.values[HookPoint(3, Kind.RESID_POST)][[0, -1]] for run in runs]
        np.testing.assert_allclose(values, torch.stack(expected, 1), atol=2e-4, rtol=1e-4)
    np.testing.assert_allclose(found.metric, plain.measure(model, examples, interventions).metric, atol=2e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_moe"])
def test_an_untrained_copy_follows_its_seed_and_touches_nothing_else(family):
    model = tiny.model(family)
    state, weights = torch.get_rng_state(), model.describe()["weights"]
    first, again, other = (untrained(model, seed).describe()["weights"] for seed in (0, 0, 1))
    assert first == again not in (other, weights)
    assert model.describe()["weights"] == weights
    assert torch.get_rng_state().equal(state)

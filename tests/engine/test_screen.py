from dataclasses import replace

import numpy as np
import pytest

from lesion.engine.forward.edits import INTACT, Function, Intervention, Resample, Zero, ablate, value_points
from lesion.engine.forward.replacements import as_donor
from lesion.engine.forward.runner import running
from lesion.engine.measure import screen
from lesion.engine.measure.means import mean_outputs
from lesion.engine.reference import plain
from lesion.units import HookPoint, Kind, Target
from tests import tiny

STEP = 0.01


def estimate(model, examples, point, places, keys, ablation):
    with running(model) as runner:
        mean = mean_outputs(runner, examples, value_points([point]))
        replacement = {"zero": Zero(), "mean": mean, "resample": Resample()}[ablation]
        batches = screen.estimate_effects(runner, examples, [point], places, keys, replacement, seed=0)
        return replacement, sum(batch.sum(-1) for batch in batches)[0]


def slope(model, example, point, step):
    """Of the metric along a [time, ...] step at a point, by central differences on the twin."""
    edits = [ablate([Target(*point)], Function(lambda x, s=sign: x + s * STEP * step)) for sign in (1, -1)]
    up, down = plain.measure(model, [example], [Intervention(own) for own in edits]).metric[:, 0]
    return (up - down) / (2 * STEP)


def one_token_answers(seed):
    return [replace(e, answers=((3,),), wrong_answers=((4,),)) for e in tiny.examples(2, seed)]


@pytest.mark.parametrize(
    ("family", "kind", "ablation"),
    [
        ("gpt2", Kind.NEURONS, "zero"),
        ("olmo2", Kind.NEURONS, "mean"),
        ("gpt2", Kind.NEURONS, "resample"),
        ("gemma2", Kind.ROUTE, "zero"),
        ("gpt_neo", Kind.ROUTE, "mean"),
        ("gemma2", Kind.ROUTE, "resample"),
    ],
)
def test_an_estimate_is_the_slope_along_the_edits_exact_first_change(family, kind, ablation):
    model, examples, point = tiny.model(family), one_token_answers(4), HookPoint(1, kind)
    places, keys = [None, (-1,)], [("part",), (0, -1)] if kind is Kind.ROUTE else [None]
    replacement, found = estimate(model, examples, point, places, keys, ablation)
    site = HookPoint(1, Kind.HEADS) if kind is Kind.ROUTE else point
    for row, at in enumerate(places):
        for column in np.argsort(-np.abs(found[row]))[:2].tolist():
            target = (
                Target(*point, None, at, keys[column]) if kind is Kind.ROUTE else Target(*point, column, at)
            )
            expected = 0
            for example in examples:
                before, after = (
                    plain.PlainPass(model, example, e).values[site]
                    for e in (INTACT, ablate([target], replacement))
                )
                expected += slope(model, example, site, after - before)
            assert found[row, column] == pytest.approx(expected, rel=0.01, abs=2e-3)
    assert np.abs(found).max() > 0.02


def test_with_no_answers_the_estimates_follow_the_kl():
    model, examples, point = tiny.model("llama"), tiny.examples(24, answers=0), HookPoint(3, Kind.NEURONS)
    _, found = estimate(model, examples, point, [None], [None], "zero")
    interventions = [Intervention(ablate([Target(*point, neuron)], Zero())) for neuron in range(4)]
    np.testing.assert_allclose(
        found[0, :4], plain.measure(model, examples, interventions).metric.sum(1), rtol=0.6
    )


def test_when_denoising_the_kl_is_from_the_donor():
    model, point = tiny.model("llama"), HookPoint(2, Kind.NEURONS)
    (example,) = [replace(e, denoising=True) for e in tiny.examples(2, answers=0)[1:]]
    _, found = estimate(model, [example], point, [None], [None], "resample")
    own, donor = (plain.PlainPass(model, e, INTACT).values[point] for e in (example, as_donor(example)))
    expected = slope(model, example, point, donor - own)
    assert abs(expected) > 0.05
    assert found.sum() == pytest.approx(expected, rel=0.01)

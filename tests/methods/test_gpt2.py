"""The real GPT-2, against published figures and the circuit of Wang et al. 2022."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import lesion
from examples import ioi
from lesion.engine.forward.edits import Intervention, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import sweep
from lesion.engine.reference import plain
from lesion.methods.common.dataset import read_dataset
from lesion.methods.common.options import PromptOptions
from lesion.units import parse_units

NAME_MOVERS = ["L9H9", "L9H6", "L10H0"]
DOCUMENTED = {"L9H0", "L9H7", "L10H1", "L10H2", "L10H6", "L10H10", "L11H2", "L11H9"}


def first(n, task, model):
    source = read_dataset(model, PromptOptions(task=task)).source
    return replace(source, prompts=source.prompts[:n])


def test_the_example_finds_the_classic_circuit(gpt2):
    # The first layers take most of the time, and write little to the last token.
    steps = (dict(values) for _, values in ioi.analyse(gpt2, layers="5-11", prompts=first(16, "ioi", gpt2)))
    *_, attention, inhibitors, knockouts, feeders = steps
    # The third name mover is close to the fourth, so this step takes every prompt.
    movers, negative = (dict(values) for _, values in islice(ioi.analyse(gpt2, "9-11", task="ioi"), 2))
    assert set(movers) == {"L9H9", "L9H6", "L10H0"}
    assert set(negative) == {"L10H7", "L11H10"}
    assert set(inhibitors) == {"L7H3", "L7H9", "L8H6", "L8H10"}
    assert {"L5H5", "L6H9"} <= set(feeders)
    assert attention["L9H9.route@end:io"] > 0.5
    assert knockouts["S-inhibition"] < knockouts["nothing"] / 2


@pytest.mark.parametrize("task", ["ioi", "induction", "greater-than", "agreement"])
def test_gpt2_does_each_task_and_its_counterfactuals_undo_it(gpt2, task):
    prompts = first(12, task, gpt2)
    clean = lesion.run(gpt2, prompts)
    patched = lesion.run(gpt2, prompts, edits=lesion.Edit.resample("0.resid_pre"))
    assert clean.correct.float().mean() > 0.8
    assert patched.metric.mean() < clean.metric.mean() / 2


def test_the_papers_prompts_give_its_logit_differences(gpt2):
    for edits, reported in (([], 2.49027), (lesion.Edit.zero(NAME_MOVERS), 2.14813)):
        output = lesion.run(gpt2, task="ioi-coax", edits=edits, seed=15, keep_logits=False)
        assert float(output.metric.mean()) == pytest.approx(reported, abs=1e-4)


def test_with_no_hints_it_finds_the_name_movers_and_their_backups(gpt2):
    text = [" ".join(f"Room {n} is on floor {n // 10}." for n in range(20))]
    result = lesion.find_backups(gpt2, first(32, "ioi", gpt2), text=text, progress=False)
    summary, scores = result.summary, result.tables["scores"]
    assert set(summary["primary"]) == set(NAME_MOVERS)
    assert len(DOCUMENTED & set(summary["backups"])) >= 5
    assert len(summary["backups"]) <= 16
    assert average_precision_score(scores["unit"].isin(DOCUMENTED), -scores["rank"]) >= 0.8
    assert summary["knockout"]["verdict"] == "confirmed"
    assert len(result.provenance["model"]["revision"]) == 40


def test_the_sweep_equals_its_plain_twin(gpt2):
    examples = read_dataset(gpt2, PromptOptions(task="ioi")).examples[:3]
    base = ablate(parse_units(NAME_MOVERS), Zero())
    interventions = [Intervention(ablate([head], Zero()), base) for head in parse_units("0.1 9.0 11.2")]
    with running(gpt2) as runner:
        found = sweep.measure(runner, examples, interventions)
    expected = plain.measure(gpt2, examples, interventions)
    np.testing.assert_allclose(found.energy, expected.energy, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(found.metric, expected.metric, rtol=1e-4, atol=1e-4)

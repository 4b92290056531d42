"""The real GPT-2, against the circuit of Wang et al. 2022."""

import pytest

import lesion
from examples import ioi


def test_the_example_finds_the_classic_circuit(gpt2):
    # The first layers take most of the time, and write little to the last token.
    steps = (dict(values) for _, values in ioi.analyse(gpt2, layers="5-11"))
    movers, negative, attention, inhibitors, knockouts, feeders = steps
    assert set(movers) == {"L9H9", "L9H6", "L10H0"}
    assert set(negative) == {"L10H7", "L11H10"}
    assert set(inhibitors) == {"L7H3", "L7H9", "L8H6", "L8H10"}
    assert {"L5H5", "L6H9"} <= set(feeders)
    assert attention["L9H9.route@end:io"] > 0.5
    assert knockouts["S-inhibition"] < knockouts["nothing"] / 2


@pytest.mark.parametrize("task", ["ioi", "induction", "greater-than", "agreement"])
def test_gpt2_does_each_task_and_its_counterfactuals_undo_it(gpt2, task):
    clean = lesion.run(gpt2, task=task)
    patched = lesion.run(gpt2, task=task, edits=lesion.Edit.resample("0.resid_pre"))
    assert clean.correct.float().mean() > 0.8
    assert patched.metric.mean() < clean.metric.mean() / 2

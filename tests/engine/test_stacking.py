"""Sets of edits that share a pass, as on an accelerator, give what each gives alone."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from lesion.data.tokens.examples import Reading
from lesion.engine.forward import stacking
from lesion.engine.forward.edits import INTACT, Affine, Function, Intervention, Resample, Zero, ablate
from lesion.engine.forward.passes import frozen_heads
from lesion.engine.forward.runner import running
from lesion.engine.measure import sweep
from lesion.engine.reference import plain
from lesion.units import parse_target
from tests import tiny
from tests.engine.test_loop import ABLATIONS, EXAMPLES, fresh, short_of_memory, swept
from tests.engine.test_sweep import assert_same
from tests.jobs import journalled, passes, stop_at


@pytest.fixture(autouse=True)
def _stacks_of_four(monkeypatch):
    monkeypatch.setattr(stacking, "stack_size", lambda *_: 4)


def edits(names, replacement=None):
    return ablate([parse_target(name) for name in names.split()], replacement or Zero())


WHOLE = [
    *(Intervention(edits(name), edits("L2H0")) for name in ("L0H1", "L1H2.k", "L1KV1.k", "L3MLP")),
    *(Intervention(edits(name, Resample())) for name in ("L0H1", "L3N2", "2.resid_mid")),
]
LATE = [
    Intervention(edits("1.resid_pre@part", Resample())),
    Intervention(edits("L3MLP@-1", Function(torch.cos)), edits("L0H0")),
    Intervention(edits("L2H1.v@-1", Affine(-2))),
    Intervention(edits("L1H3@-1") | edits("L0H0")),
]
ALONE = [
    Intervention(INTACT),
    Intervention(edits("1.route@-1:0")),
    Intervention(edits("L0H1") | {frozen_heads(2)}),
]


@pytest.mark.parametrize(
    ("answers", "reading", "interventions"),
    [(0, Reading("all"), WHOLE), (2, Reading(), LATE), (1, Reading(top=5), WHOLE + ALONE + LATE)],
)
def test_a_stack_equals_the_plain_twin(answers, reading, interventions):
    model = tiny.model("llama")
    examples = [replace(example, reading=reading) for example in tiny.examples(3, 1, answers)]
    tokens = []
    with running(model) as runner, passes(lambda _, batch: tokens.append(len(batch.tokens))):
        found = sweep.measure(runner, examples, interventions)
    assert max(tokens) >= 3 * tokens[1]
    assert_same(found, plain.measure(model, examples, interventions))


def test_a_users_metric_sees_each_set_of_edits_by_itself():
    def scorer(logits, rows):
        assert rows.sort().values.tolist() == [0, 1, 2]
        return logits.log_softmax(-1)[:, 3]

    model = tiny.model("gpt2")
    examples = [replace(example, answers=((3,),)) for example in tiny.examples(3, answers=0)]
    with running(model) as runner:
        found = sweep.measure(runner, [replace(e, scorer=scorer) for e in examples], ABLATIONS)
    np.testing.assert_allclose(found.metric, plain.measure(model, examples, ABLATIONS).metric, atol=1e-4)


def test_a_resumed_sweep_makes_the_same_stacks(tmp_path):
    work = partial(swept, fresh(budget=2**30))
    with passes(stop_at(2)), pytest.raises(KeyboardInterrupt):
        journalled(tmp_path, work)
    with passes() as rest:
        found = journalled(tmp_path, work)
    assert len(rest) == 2
    np.testing.assert_array_equal(found, work())


def test_stacks_shrink_when_memory_runs_out_also_on_a_single_prompt():
    work = partial(swept, fresh(budget=2**30), EXAMPLES[:1])
    with passes(short_of_memory(2 * EXAMPLES[0].length)):
        found = work()
    np.testing.assert_allclose(found, work(), atol=2e-5)

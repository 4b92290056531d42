"""The real GPT-2, against published figures and the circuit of Wang et al. 2022."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import lesion
from lesion.engine.forward.edits import Intervention, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import sweep
from lesion.engine.reference import plain
from lesion.methods.common.dataset import prepare
from lesion.units import parse_units

NAME_MOVERS = ["L9H9", "L9H6", "L10H0"]
DOCUMENTED = {"L9H0", "L9H7", "L10H1", "L10H2", "L10H6", "L10H10", "L11H2", "L11H9"}


def test_the_papers_protocol_gives_its_figures_and_a_better_ranking(gpt2):
    result = lesion.find_backups(
        gpt2, task="ioi-coax", primary=NAME_MOVERS, holdout=0, seed=15, progress=False
    )
    assert result.summary["metric_clean"] == pytest.approx(2.49027, abs=1e-4)
    assert result.summary["metric_without_primary"] == pytest.approx(2.14813, abs=1e-4)
    scores = result.tables["scores"]
    assert average_precision_score(scores["unit"].isin(DOCUMENTED), -scores["rank"]) >= 0.8
    assert len(result.summary["backups"]) <= 16
    assert len(result.provenance["model"]["revision"]) == 40


def test_with_no_hints_it_finds_the_name_movers_and_their_backups(gpt2):
    summary = lesion.find_backups(gpt2, task="ioi", progress=False).summary
    assert set(summary["primary"]) == set(NAME_MOVERS)
    assert len(DOCUMENTED & set(summary["backups"])) >= 5
    assert len(summary["backups"]) <= 16
    assert summary["knockout"]["verdict"] == "confirmed"


def test_the_sweep_equals_its_plain_twin(gpt2):
    examples = prepare(gpt2, None, "ioi", ablation="zero", holdout=0, bos=False, seed=0).examples[:3]
    base = ablate(parse_units(NAME_MOVERS), Zero())
    trials = [Intervention(ablate([head], Zero()), base) for head in parse_units("0.1 9.0 11.2")]
    with running(gpt2) as runner:
        found = sweep.measure(runner, examples, trials)
    expected = plain.measure(gpt2, examples, trials)
    np.testing.assert_allclose(found.energy, expected.energy, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(found.metric, expected.metric, rtol=1e-4, atol=1e-4)

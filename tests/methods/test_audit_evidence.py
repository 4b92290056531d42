"""How much evidence an audit asks for, what it says when that is lacking, and how often it is wrong."""

import numpy as np
import pytest
import torch

import lesion
from benchmarks import audit_errors, known_circuits, known_edges
from lesion.engine.forward import mask
from lesion.engine.forward.edits import Resample, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import gradients
from lesion.methods.audit.scale import ratios
from lesion.methods.audit.verdicts import FEWEST, judged
from lesion.methods.common.dataset import read_dataset
from lesion.methods.common.evaluator import Evaluator
from lesion.methods.common.options import PromptOptions
from lesion.papers.planted import HEAD, key_prompts
from lesion.stats.bootstrap import Bootstrap
from lesion.stats.estimate import Estimate
from lesion.stats.sequential import beats_most, early
from lesion.units import Kind, parse_units
from tests import circuits, tiny
from tests.circuits import audit
from tests.methods.test_audit import CIRCUIT, failures, only, row, two_templates


@pytest.mark.parametrize(
    ("module", "paths"),
    [(known_circuits, ("single", "single")), (known_edges, ("chain",))],
    ids=["heads", "edges"],
)
def test_claims_about_a_trained_network_get_the_verdicts_of_its_design(module, paths):
    design = module.Design.drawn(101, paths)
    network = known_circuits.train(design, 150)
    assert known_circuits.misfit(network, design) < audit_errors.MOST_MISFIT
    model = lesion.wrap(network, known_circuits.tokenizer())
    # Its text head needs longer to learn.
    _, *claims, _ = audit_errors.claims(design, np.random.default_rng(0))
    found = [audit_errors.judge(model, design, claim, 48, 0) for claim in claims]
    assert [own["verdict"] for own in found] == ["pass", "fail", "fail", "fail"]
    assert [own["named"] for own in found if "named" in own] == [True, True]
    assert found[3]["claim"].startswith("other")
    assert found[3]["necessary"] == "fail"


def test_the_sequential_test_keeps_its_error_rate_and_stops_soon():
    rng = np.random.default_rng(0)
    assert np.mean([beats_most(wins) for wins in rng.random((4000, 200)) < 0.5]) <= 0.05
    assert np.mean([beats_most(wins) for wins in rng.random((1000, 24)) < 0.95]) > 0.95
    wins = iter([True] * 10)
    assert beats_most(wins)
    assert len(list(wins)) == 4


def test_looking_early_adds_next_to_nothing_to_the_error_rate():
    """Each of 1,000 effects lies at the threshold, so any verdict on it is wrong."""
    values, wrong = np.random.default_rng(0).normal(size=(1000, 96)), np.zeros(1000, bool)
    for n in (12, 24, 48, 96):
        bootstrap = Bootstrap(range(n), 0)
        found = ratios(values[:, :n], np.ones(n), bootstrap)
        wrong |= [
            not own.low <= 0 <= own.high for own in (early(x, bootstrap) if n < 96 else x for x in found)
        ]
    assert 0.03 < wrong.mean() < 0.07


def test_the_interval_of_a_share_covers_it_on_the_fewest_prompts():
    rng, bootstrap, hits = np.random.default_rng(0), Bootstrap(range(FEWEST), 0, FEWEST), []
    for _ in range(1000):
        whole = rng.normal(3, 1, FEWEST)
        (share,) = ratios(0.6 * whole + rng.normal(0, 1, (1, FEWEST)), whole, bootstrap)
        hits.append(share.low <= 0.6 <= share.high)
    assert np.mean(hits) >= 0.93


@pytest.mark.parametrize("copies", [1, 6])
def test_too_few_distinct_prompts_settle_nothing(copies, tmp_path):
    wrong = [f"w{i}" for i in range(copies)]
    rows = [own | {"wrong_answer": word} for own in circuits.prompts(3) for word in wrong]
    result = audit(circuits.network(), "L1H0", rows, skip="specific")
    checks = result.tables["checks"].query("verdict != 'skipped'")
    assert set(checks["verdict"]) == {"inconclusive"}
    assert checks["effect_low"].isna().all()
    assert result.summary["advice"]["necessary"].startswith("3 distinct prompts are too few")
    assert "Give at least 16" in lesion.load_result(result.save(tmp_path / "saved")).to_html()


def test_the_number_of_prompts_that_it_asks_for_is_that_of_the_closed_form():
    """Three prompts in four need the circuit, and the threshold is 65%."""
    network, options = circuits.network(backups=(), for_w0=("L2H2",)), {"skip": only("necessary")}
    result = audit(network, "L1H0", two_templates(8)[:32], thresholds="necessary=0.65", **options)
    assert result.summary["checks"]["necessary"] == "inconclusive"
    needed = row(result, "necessary")["prompts_needed"]
    assert needed == pytest.approx(1.96**2 * 0.75 * 0.25 / 0.1**2, rel=0.6)
    assert f"About {needed:.0f} prompts" in result.summary["advice"]["necessary"]


def test_clear_members_and_controls_cost_few_prompts(monkeypatch):
    measured, run = [], Evaluator.run

    def counted(self, interventions, *more):
        measured.append(len(interventions) * len(self.examples))
        return run(self, interventions, *more)

    monkeypatch.setattr(Evaluator, "run", counted)
    result = audit(circuits.network(), CIRCUIT, circuits.prompts(200), skip=only("necessary", "minimal"))
    assert result.summary["verdict"] == "pass"
    assert row(result, "necessary")["n_controls"] == 6
    # All prompts run intact, at the floor and without the circuit. The rest costs less than those three.
    assert sum(measured) < 2 * 3 * 200


def test_one_odd_prompt_does_not_swing_a_verdict():
    rows, options = circuits.prompts(), {"skip": only("sufficient", "necessary"), "ablation": "mean"}
    network = circuits.network(backups=())
    usual = audit(network, "L1H0", rows, **options)
    rows[5]["wrong_answer"] = "w1 w2 w3 w4 w5 w6"
    result = audit(network, "L1H0", rows, **options)
    assert (usual.summary["odd_rows"], result.summary["odd_rows"]) == ([], [5])
    assert "item 6 of the input was left out" in " ".join(result.warnings)
    assert row(result, "sufficient")["effect"] == pytest.approx(row(usual, "sufficient")["effect"], abs=0.01)


def test_a_mean_that_hides_wrong_prompts_fails_faithful():
    """Alone, the circuit does nothing on one template and twice too much on the other."""
    network = circuits.network(backups=(), opposers=("L2H1", "L3H2"), for_w0=("L2H2",))
    network.hf_model.transformer.h[3].attn.c_proj.weight.data[2 * HEAD : 3 * HEAD] *= 0.5
    network.hf_model.transformer.h[2].attn.c_proj.weight.data[2 * HEAD : 3 * HEAD] *= 0.5
    rows = two_templates(36)
    result = audit(network, "L1H0", rows, skip=only("sufficient", "faithful"))
    assert row(result, "sufficient")["effect"] == pytest.approx(1, abs=0.05)
    assert failures(result) == ["faithful"]
    errors = np.abs(result.arrays["alone"] - result.arrays["intact"])
    assert list(result.tables["worst"]["row"]) == list(result.arrays["rows"][np.argsort(-errors)[:5]])
    assert rows[result.tables["worst"]["row"][0]]["prompt"].removeprefix("<s>") in result.to_html()


def test_the_kl_and_the_agreement_are_those_of_plain_passes():
    """With a circuit that does nothing, the model under resampling is the model on the counterfactual."""
    network, rows = circuits.network(backups=()), circuits.prompts(16)
    summary = audit(network, "L0H1", rows, skip=only("faithful")).summary

    @torch.no_grad()
    def log_p(text):
        return network.hf_model(**network.tokenizer(text, return_tensors="pt")).logits[0, -1].log_softmax(0)

    own, other = (torch.stack([log_p(each[c]) for each in rows]) for c in ("prompt", "counterfactual"))
    kl = float((own.exp() * (own - other)).sum(1).mean())
    assert summary["kl_floor"] == pytest.approx(kl, abs=1e-4)
    assert (summary["kl"], summary["agreement"]) == (pytest.approx(kl, rel=0.05), 0)


def test_the_gap_finds_what_is_spread_over_many_units():
    """Each of 8 helpers carries 6%, always, so none takes over and none carries much."""
    helpers = [f"L{layer}H{head}" for layer in (2, 3) for head in range(4)]
    network = circuits.network(copiers=("L1H0", *helpers), backups=())
    for layer in (2, 3):
        network.hf_model.transformer.h[layer].attn.c_proj.weight.data /= 8
    result = audit(network, "L1H0", skip=only("complete"))
    assert failures(result) == ["complete"]
    assert result.summary["gap"]["gap"] == pytest.approx(0.5, abs=0.05)
    assert list(result.tables["gaps"].loc[0, ["model", "circuit"]]) == pytest.approx([0.5, 0], abs=0.05)


def test_a_repair_adds_and_drops_and_is_checked_on_other_prompts():
    network = circuits.network(copiers=("L1H0", "L2H2"), backups=())
    result = audit(network, "L1H0,L4H3", skip="specific,robust")
    assert result.summary["repair"] == {
        "circuit": ["L1H0", "L2H2"],
        "added": ["L2H2"],
        "dropped": ["L4H3"],
        "checks": dict.fromkeys(("necessary", "sufficient", "faithful"), "pass"),
    }
    assert "keeps 50% of" in result.summary["finding"]
    assert "With L2H2 added, and L4H3 dropped, alone it keeps 100%" in result.summary["finding"]
    assert list(result.tables["repair"]["kept"]) == pytest.approx([0.5, 0.5, 1], abs=0.03)
    assert "curve" in result.figures()


def test_a_circuit_with_no_member_worth_keeping_is_replaced():
    result = audit(circuits.network(), "L0H2", skip="specific,robust,faithful")
    assert result.summary["repair"]["dropped"] == ["L0H2"]
    assert result.summary["repair"]["checks"]["sufficient"] == "pass"
    assert result.tables["repair"]["n_units"].min() == 1


def test_a_proposal_does_not_end_worse_than_a_point_on_its_curve():
    """There is room for the copier and one more, and the next largest unit opposes the answer."""
    network = circuits.network(backups=(), opposers=("L2H1", "L2H2"))
    table = audit(network, None, max_units=2, skip=only()).tables["proposal"].query("n_units <= 2")
    distances = (table["kept"] - 1).abs()
    assert distances[table["chosen"]].item() == distances.min()


def test_a_member_that_does_no_more_than_its_neighbours_does_not_pass_minimal():
    network = circuits.network(copiers=[f"L1H{head}" for head in range(4)], backups=())
    network.hf_model.transformer.h[1].attn.c_proj.weight.data[:HEAD] *= 0.5
    result = audit(network, "L1H0", skip=only("minimal"))
    assert result.summary["checks"]["minimal"] == "inconclusive"
    assert "outside units in its place do as much" in row(result, "minimal")["reading"]


def test_specific_names_the_member_that_text_needs_and_takes_a_limit_in_nats():
    text, network = [f"<s> k{i % 8} " + f"? k{i % 8} " * 15 for i in range(16)], circuits.network(backups=())
    result = audit(network, "L0H1,L1H0,L2H3", text=text, skip=only("specific"))
    assert result.summary["general"] == ["L1H0"]
    lenient = audit(network, "L1H0", text=text, thresholds="specific=9", skip=only("specific"))
    assert (lenient.summary["verdict"], row(lenient, "specific")["at_most"]) == ("pass", 9)


@pytest.mark.parametrize("direct", [False, True])
def test_slopes_that_share_their_passes_equal_those_taken_one_by_one(direct):
    model = tiny.model("llama")
    examples = read_dataset(model, PromptOptions(key_prompts(4))).split("resample").search
    bases = [ablate(parse_units(names), Resample()) for names in ("L2H0", "L1H1,L2H0", [], "L0H0")]
    with running(model) as runner:
        every = mask.every(model, Kind.HEADS, Resample())
        found = gradients.slopes_under_each(runner, examples, every, bases, direct=direct)
        each = [gradients.estimate_slopes(runner, examples, every, base=b, direct=direct) for b in bases]
    np.testing.assert_allclose(found, each, atol=1e-5)
    assert np.abs(found[0] - found[1]).max() > 1e-4


def test_an_inconclusive_reading_gives_the_interval_that_reaches_across():
    readings = [
        judged("", Estimate(0.63, 0.54, high), Estimate(), (0.7, 1.3)).reading for high in (0.72, 0.69)
    ]
    assert readings[0].endswith("70% to 130%, and the 95% interval runs from 54% to 72%.")
    assert readings[1].endswith("A pass needs 70% to 130%.")

"""The audit, on networks whose circuits are planted."""

import json

import numpy as np
import pytest
import torch

import lesion
from lesion.papers.planted import HEAD, key_prompts
from tests import circuits, tiny
from tests.circuits import audit
from tests.dictionaries import samples

CHECKS = ["competent", "necessary", "sufficient", "faithful", "complete", "minimal", "specific", "robust"]
CIRCUIT = "L1H0,L3H1"


@pytest.fixture(scope="module")
def model():
    return circuits.network()


@pytest.fixture(scope="module")
def passed(model):
    return audit(model, CIRCUIT)


def only(*names):
    return [name for name in CHECKS if name not in names]


def row(result, check):
    return result.tables["checks"].set_index("check").loc[check]


def failures(result):
    return [name for name, verdict in result.summary["checks"].items() if verdict == "fail"]


def test_the_planted_circuit_passes_and_random_sets_do_nothing(passed):
    assert passed.summary["checks"] == dict.fromkeys(CHECKS, "pass")
    assert (passed.summary["verdict"], passed.summary["missing"], passed.summary["advice"]) == (
        "pass",
        [],
        {},
    )
    assert passed.settings["ablation"] == "resample"
    table = passed.tables["checks"]
    assert table[["effect", "effect_low", "effect_high"]].notna().all(axis=None)
    assert table.query("check != 'robust'")["control"].notna().all()
    assert (row(passed, "robust")["effect"], passed.summary["repair"]) == (0, None)
    assert table[["at_least", "at_most"]].notna().any(axis=1).all()
    for check in ("necessary", "sufficient"):
        assert row(passed, check)["effect"] == pytest.approx(1, abs=0.05)
        assert row(passed, check)["control"] == pytest.approx(0, abs=0.05)
    layers = {tuple(unit[1] for unit in units.split()) for units in passed.tables["controls"]["units"]}
    assert layers == {("1", "3")}


@pytest.mark.parametrize("ablation", ["zero", "mean", "resample"])
def test_without_its_backup_it_fails_complete_and_names_it(model, ablation):
    result = audit(model, "L1H0", ablation=ablation, skip="robust" if ablation != "resample" else None)
    assert failures(result) == ["necessary", "complete"]
    assert result.summary["missing"] == ["L3H1"]
    assert "L3H1" in result.summary["advice"]["complete"]
    assert row(result, "complete")["effect"] == pytest.approx(1, abs=0.1)


def test_idle_heads_fail_minimal_and_the_backup_does_not(model):
    result = audit(model, f"{CIRCUIT},L0H2,L4H3", skip="robust")
    assert failures(result) == ["minimal"]
    assert result.summary["idle"] == ["L0H2", "L4H3"]
    backup = result.tables["members"].set_index("unit").loc["L3H1"]
    assert abs(backup["harm_intact"]) < 0.02
    assert backup["effect"] > 0.9


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("known", [0, 1])
def test_backups_that_cover_for_each_other_are_all_named(exact, known):
    backups = ["L2H1", "L3H1", "L4H1"]
    network = circuits.network(backups=backups)
    result = audit(network, ["L1H0", *backups[:known]], exact=exact, skip=only("complete"))
    assert sorted(result.summary["missing"]) == backups[known:]
    assert result.summary["checks"]["complete"] == "fail"


@pytest.mark.parametrize("circuit", ["L0H1", "L0H2", "L1H2"])
def test_takeovers_that_cancel_do_not_hide_the_largest(circuit):
    prompts = [own["prompt"] for own in key_prompts(12)]
    options = {"holdout": 0, "ablation": "zero", "thresholds": {"complete": 1e-4}, "skip": only("complete")}
    result = audit(tiny.model("gpt2"), circuit, prompts, **options)
    alone = result.tables["takeover"].query("missing and not covered")["takeover"].max()
    assert row(result, "complete")["effect"] >= alone - 1e-6 > 0


def test_a_helper_that_is_always_on_fails_sufficient_and_is_missing():
    result = audit(
        circuits.network(copiers=("L1H0", "L2H2"), backups=()), "L1H0", skip=only("sufficient", "complete")
    )
    assert (result.summary["checks"]["sufficient"], result.summary["checks"]["complete"]) == ("fail", "fail")
    assert result.summary["missing"] == ["L2H2"]
    assert "L2H2 is outside the circuit, and carries 50%" in row(result, "complete")["reading"]
    assert row(result, "sufficient")["effect"] == pytest.approx(0.5, abs=0.05)
    assert result.summary["advice"]["sufficient"].endswith("L2H2.")


def test_too_much_behaviour_fails_sufficient_and_an_opposer_is_not_idle():
    network = circuits.network(backups=(), opposers=("L2H2",))
    result = audit(network, "L1H0", skip=only("sufficient"))
    assert row(result, "sufficient")["effect"] == pytest.approx(1.5, abs=0.05)
    assert "against the answer: L2H2" in result.summary["advice"]["sufficient"]
    assert audit(network, "L1H0,L2H2").summary["verdict"] == "pass"


def test_the_effects_equal_those_of_plain_hooks(model, passed):
    def difference(prompt, heads):
        """The logit difference with these heads' outputs taken from the counterfactual."""
        seen = {}

        def hook(layer):
            def swap(_, inputs):
                own = inputs[0].unflatten(-1, (-1, HEAD)).clone()
                for head in (h for at, h in heads if at == layer and layer in seen):
                    own[..., head, :] = seen[layer][..., head, :]
                seen.setdefault(layer, own)
                return (own.flatten(-2),)

            return model.hf_model.transformer.h[layer].attn.c_proj.register_forward_pre_hook(swap)

        handles = [hook(layer) for layer in range(model.n_layers)]
        with torch.no_grad():
            ids = [
                model.tokenizer(prompt[c], return_tensors="pt").input_ids
                for c in ("counterfactual", "prompt")
            ]
            logits = torch.stack([model.hf_model(own).logits[0, -1] for own in ids])
        for handle in handles:
            handle.remove()
        right, wrong = model.tokenizer.convert_tokens_to_ids([prompt["answer"], prompt["wrong_answer"]])
        return (logits[:, right] - logits[:, wrong]).tolist()

    inside = {(1, 0), (3, 1)}
    others = {(layer, head) for layer in range(5) for head in range(4)} - inside
    prompts = [circuits.prompts()[index] for index in passed.arrays["rows"]]
    (floor, intact), (_, removed), (_, alone) = (
        np.array([difference(prompt, heads) for prompt in prompts]).T for heads in ((), inside, others)
    )
    for name, expected in {"floor": floor, "intact": intact, "removed": removed, "alone": alone}.items():
        np.testing.assert_allclose(passed.arrays[name], expected, atol=1e-4)
    whole = (intact - floor).mean()
    assert row(passed, "necessary")["effect"] == pytest.approx((intact - removed).mean() / whole, abs=1e-4)
    assert row(passed, "sufficient")["effect"] == pytest.approx((alone - floor).mean() / whole, abs=1e-4)


def test_members_at_the_right_span_pass_and_at_the_wrong_one_fail(model):
    right = audit(model, "L1H0@-1,L3H1@-1")
    assert right.summary["verdict"] == "pass"
    assert "outside its span" in right.summary["left_intact"]
    assert all(unit.endswith("@-1") for unit in right.tables["controls"]["units"][0].split())
    wrong = audit(circuits.network(backups=()), "L1H0@key", skip="specific,robust")
    assert failures(wrong) == ["necessary", "sufficient", "faithful", "complete", "minimal"]
    assert wrong.summary["missing"] == wrong.summary["repair"]["circuit"] == ["L1H0"]


def test_a_member_at_one_span_is_found_as_a_backup_at_another(model):
    result = audit(model, "L1H0,L3H1@key", skip=only("complete"))
    assert result.summary["missing"] == ["L3H1"]
    assert row(result, "complete")["effect"] == pytest.approx(1, abs=0.1)
    assert "L3H1 at some positions only" in result.summary["advice"]["complete"]


def test_kinds_can_be_mixed_and_the_report_says_what_was_left(model, passed):
    assert "every MLP" in passed.summary["left_intact"]
    result = audit(model, f"{CIRCUIT},L2MLP,L0N3", skip="robust")
    assert failures(result) == ["minimal"]
    assert result.summary["idle"] == ["L2MLP", "L0N3"]
    assert result.summary["left_intact"].endswith("Left intact: the embeddings and norms.")


def two_templates(n_other):
    """The first prompts end in another word, at which the usual copier does nothing."""
    rows = [own | {"template": "asks"} for own in circuits.prompts(72)]
    for own in rows[:n_other]:
        own |= {name: own[name].replace("?", "w0") for name in ("prompt", "counterfactual")}
        own["template"] = "<b>tells"
    return rows


def test_a_circuit_for_one_template_fails_robust_on_the_other():
    rows, network = two_templates(8), circuits.network(backups=(), for_w0=("L2H2",))
    result = audit(network, "L1H0", rows)
    assert failures(result) == ["robust"]
    assert "On template <b>tells" in row(result, "robust")["reading"]
    assert "<b>tells" not in result.to_html()
    assert audit(network, "L1H0,L2H2", rows, skip="minimal,specific").summary["checks"]["robust"] == "pass"
    private = audit(network, "L1H0", rows, keep_text=False, skip="minimal,specific,complete")
    assert failures(private) == ["robust"]
    assert "tells" not in private.to_html() + json.dumps(private.summary) + str(private.tables)


def test_a_gap_in_the_templates_does_not_hide_a_failure():
    rows = two_templates(8)
    rows[-1]["template"] = ""
    result = audit(
        circuits.network(backups=(), for_w0=("L2H2",)), "L1H0", rows, skip="minimal,specific,complete"
    )
    assert failures(result) == ["robust"]


def test_a_pass_of_robust_says_when_groups_were_pooled():
    rows = [own | {"template": "abc"[(i > 2) + (i > 16)]} for i, own in enumerate(circuits.prompts())]
    result = audit(circuits.network(backups=()), "L1H0", rows, skip=only("necessary", "robust"))
    assert "pooled" in row(result, "robust")["reading"]


def test_a_template_with_a_faint_behaviour_from_elsewhere_does_not_pass_robust():
    network = circuits.network(backups=(), for_w0=("L2H2",))
    network.hf_model.transformer.h[2].attn.c_proj.weight.data[2 * HEAD : 3 * HEAD] *= 0.02
    result = audit(network, "L1H0", two_templates(16), skip="minimal,specific")
    assert result.summary["checks"]["robust"] == "inconclusive"
    assert "of its usual size" in row(result, "robust")["reading"]


def test_a_pair_and_its_reverse_stay_on_one_side(model):
    swaps = {"prompt": "counterfactual", "answer": "wrong_answer"}
    swaps |= {second: first for first, second in swaps.items()}
    rows = [{name: own[name] for name in swaps} for own in circuits.prompts(16)]
    rows += [{name: own[other] for name, other in swaps.items()} for own in rows]
    held = set(audit(model, None, rows, max_units=1, skip=CHECKS).arrays["rows"])
    assert len(held) == 16
    assert held == {(index + 16) % 32 for index in held}


def test_what_was_not_tested_is_not_hidden(model):
    assert "Not tested: necessary," in audit(model, "L0H0", skip=only("competent")).summary["finding"]
    everything = audit(model, [str(head) for head in model.heads], skip=only("necessary", "sufficient"))
    assert everything.summary["verdict"] == "inconclusive"
    assert "Nothing is left for a control" in row(everything, "sufficient")["reading"]


def test_advice_names_no_noise(model):
    result = audit(circuits.network(backups=()), "L1H0@key", skip=only("sufficient"))
    assert result.summary["advice"]["sufficient"].startswith("Try other kinds")


def test_an_answer_that_depends_on_the_ablation_fails_robust(planted):
    """This primary raises a constant flag, so only zeroing it wakes its backups."""
    result = audit(planted, "L2H0,L5H2", key_prompts(32), ablation="zero", skip="minimal,specific")
    assert set(result.summary["missing"]) >= {"L0H3", "L4H1"}
    assert result.summary["checks"]["robust"] == "fail"
    assert "With mean ablation" in row(result, "robust")["reading"]


def test_a_circuit_that_ordinary_text_needs_fails_specific(model):
    text = [f"<s> k{i % 8} " + f"? k{i % 8} " * 15 for i in range(16)]
    result = audit(model, CIRCUIT, text=text, skip=only("specific"))
    assert failures(result) == ["specific"]
    assert abs(row(result, "specific")["control"]) < 0.05


def test_a_model_that_cannot_do_the_task_fails_and_the_rest_is_skipped():
    result = audit(circuits.network(copiers=(), backups=()), CIRCUIT)
    assert failures(result) == ["competent"]
    assert {result.summary["checks"][name] for name in only("competent", "specific")} == {"skipped"}
    assert "no behaviour to explain" in result.to_html()
    with pytest.raises(lesion.LesionError, match="no behaviour to find a circuit for"):
        audit(circuits.network(copiers=(), backups=()), None)


def test_a_pass_that_random_units_share_is_inconclusive():
    network = circuits.network(copiers=(), backups=("L0H0", "L1H0", "L1H1", "L1H2", "L1H3"))
    result = audit(circuits.network(backups=()), "L0MLP", skip=only("sufficient"))
    assert row(result, "sufficient")["effect"] == pytest.approx(1, abs=0.05)
    assert result.summary["checks"]["sufficient"] == "inconclusive"
    assert "Too many of them do as well" in row(result, "sufficient")["reading"]
    crowded = audit(network, "L1H0,L1H1,L1H2", skip=only("necessary"))
    assert "2 of the 3 in each random set came from the nearest layers" in " ".join(crowded.warnings)


def test_thresholds_can_be_set(model):
    asked = {
        "thresholds": {"necessary": 1.5, "sufficient": (0.1, 0.5)},
        "skip": only("necessary", "sufficient"),
    }
    result = audit(model, CIRCUIT, **asked)
    assert failures(result) == ["necessary", "sufficient"]
    assert result.settings["thresholds"] == ["necessary=1.5", "sufficient=0.1:0.5"]
    assert list(row(result, "sufficient")[["at_least", "at_most"]]) == [0.1, 0.5]
    exact = audit(model, CIRCUIT, thresholds="complete=0.4%", skip=only("complete"))
    assert row(exact, "complete")["at_most"] == 0.004
    assert "≤ 0.4%" in exact.to_html()


@pytest.mark.parametrize("exact", [False, True])
def test_a_proposed_circuit_gets_its_backup_and_is_audited_on_other_groups(model, exact):
    rows = [own | {"template": f"t{index % 4}"} for index, own in enumerate(circuits.prompts())]
    result = audit(model, None, rows, exact=exact)
    assert result.summary["circuit"] == ["L1H0", "L3H1"]
    assert sorted(result.tables["members"]["found_as"]) == ["backup", "core"]
    assert result.summary["verdict"] == "pass"
    assert len(result.summary["held_out_groups"]) == 2
    assert {rows[index]["template"] for index in result.arrays["rows"]} == set(
        result.summary["held_out_groups"]
    )


def test_a_proposal_keeps_to_its_size_and_kinds(model):
    assert len(audit(model, None, max_units=1, skip=CHECKS).summary["circuit"]) == 1
    assert audit(model, None, circuits.prompts(12), units="heads,neurons", skip=CHECKS).summary[
        "circuit"
    ] == ["L1H0", "L3H1"]


def test_a_probe_and_a_needle_are_tested_when_given(model):
    rows = [
        own | {"needle": own["answer"], "coin": ["NA", "EU"][i % 2]}
        for i, own in enumerate(circuits.prompts(160))
    ]
    used = audit(model, CIRCUIT, rows, target="answer", skip=CHECKS)
    assert (used.summary["checks"]["probe"], used.summary["checks"]["retrieval"]) == ("pass", "pass")
    assert row(used, "retrieval")["control"] < 0.1
    wrong = audit(model, "L0H2,L4H3", rows, target="coin", kind="categorical", skip=CHECKS)
    assert failures(wrong) == ["retrieval", "probe"]
    assert "L1H0" in wrong.summary["retrieval"]["outside"]
    assert "The probe" in wrong.to_html()
    neighbours = audit(model, "L1H1,L3H2", rows, target="answer", skip=[*CHECKS, "retrieval"])
    assert (neighbours.summary["probe"]["verdict"], failures(neighbours)) == ("used", ["probe"])
    assert row(neighbours, "probe")["effect"] == pytest.approx(0, abs=0.05)
    assert row(used, "probe")["effect"] == pytest.approx(1, abs=0.1)


def test_a_circuit_of_features_and_a_dictionary_that_loses_the_answer(tmp_path):
    network, whole = circuits.network(backups=()), samples.identity("1.heads", 4 * HEAD)
    folder = samples.saved(whole, tmp_path / "whole")
    result = audit(network, [f"F{index}" for index in range(8)], dictionary=folder, skip="minimal")
    assert set(result.summary["checks"].values()) == {"pass", "skipped"}
    assert row(result, "dictionary")["effect"] == pytest.approx(1, abs=1e-4)
    assert "the dictionary's error" in result.summary["left_intact"]
    whole.decoder[:8] = 0
    lossy = audit(network, "L1H0", dictionary=samples.saved(whole, tmp_path / "lossy"), skip=CHECKS)
    assert failures(lossy) == ["dictionary"]
    assert row(lossy, "dictionary")["effect"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    "columns", [["prompt"], ["prompt", "answer"], ["prompt", "answer", "counterfactual"]]
)
def test_other_metrics_and_prompts_without_counterfactuals(model, columns):
    result = audit(
        model,
        "L1H0",
        [{name: own[name] for name in columns} for own in circuits.prompts()],
        skip=only("competent", "complete", "necessary"),
    )
    assert result.settings["ablation"] == ("resample" if "counterfactual" in columns else "mean")
    assert result.summary["checks"]["competent"] == ("pass" if "answer" in columns else "skipped")
    assert result.summary["missing"] == ["L3H1"]


def test_an_exact_audit_needs_no_gradient(model):
    answers = torch.tensor(
        model.tokenizer.convert_tokens_to_ids([own["answer"] for own in circuits.prompts()])
    )

    def right(logits, rows):
        return (logits.argmax(-1) == answers[rows]).float()

    result = audit(model, "L1H0", metric=right, exact=True, skip=only("complete"))
    assert result.summary["missing"] == ["L3H1"]
    assert "has no gradient" in " ".join(result.warnings)


def test_pairs_that_cannot_be_lined_up_fall_back_to_the_mean(model):
    rows = circuits.prompts()
    rows[3]["counterfactual"] += " w5 w6"
    result = audit(model, CIRCUIT, rows, skip=only("necessary"))
    assert result.settings["ablation"] == "mean"
    assert "item 4" in " ".join(result.warnings)
    with pytest.raises(lesion.LesionError, match="item 4"):
        audit(model, CIRCUIT, rows, ablation="resample")


def test_an_earlier_result_gives_the_circuit(model, planted, passed, result, tmp_path):
    again = audit(model, passed.save(tmp_path / "first"), skip=CHECKS)
    assert again.summary["circuit"] == ["L1H0", "L3H1"]
    assert "these same prompts" not in " ".join(again.warnings)
    proposed = audit(model, None, skip=CHECKS)
    again = audit(model, proposed, skip=CHECKS)
    assert "these same prompts" in " ".join(again.warnings)
    assert not any(again.tables["members"]["role"])
    flattered = audit(model, proposed, skip=only("necessary")).summary
    assert (flattered["checks"]["necessary"], flattered["verdict"]) == ("pass", "inconclusive")
    other = audit(tiny.model("gpt2"), {"a": "L1H0", "b": [(2, 1)]}, skip=CHECKS)
    assert list(audit(model, other, skip=CHECKS).tables["members"]["role"]) == ["a", "b"]
    assert "other weights" in " ".join(audit(circuits.network(backups=()), proposed, skip=CHECKS).warnings)
    handed = audit(planted, result, skip=CHECKS).summary["circuit"]
    assert handed == result.summary["primary"] + result.summary["backups"]


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_it_runs_on_other_families(family):
    prompts = [own["prompt"] for own in key_prompts(12)]
    result = audit(tiny.model(family), "L1H0,L2H1@-1,L3MLP", prompts, text=None)
    assert list(result.summary["checks"]) == CHECKS
    assert np.isfinite(row(result, "necessary")["effect"])
    assert set(result.figures()) >= {"knockouts", "takeover", "members", "map"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"circuit": "L9H0"}, "out of range"),
        ({"circuit": "L1H0@verb"}, "no span 'verb'"),
        ({"circuit": "L1H0.q"}, "not a head, an MLP or a neuron"),
        ({"circuit": []}, "no units"),
        ({"circuit": [1.1]}, "is a float"),
        ({"circuit": "F3"}, "--dictionary"),
        ({"circuit": "absent.txt"}, "does not exist"),
        ({"units": "mlps"}, "shape a proposed circuit"),
        ({"circuit": None, "units": "mlps,neurons"}, "one or the other"),
        ({"thresholds": "needed=0.5"}, "--thresholds cannot be 'needed=0.5'"),
        ({"thresholds": "necessary=0.2:0.5"}, "threshold of necessary"),
        ({"thresholds": {"sufficient": float("nan")}}, "threshold of sufficient"),
        ({"thresholds": "complete=10"}, "under 1, as in complete=0.2 or complete=20%"),
        ({"thresholds": "sufficient=70:130"}, "under 5"),
        ({"circuit": "L1H0@end"}, "The last token is @-1"),
        ({"skip": "all"}, "--skip cannot be 'all'"),
        ({"group_by": "colour"}, "column 'colour'"),
        ({"target": "colour"}, "column 'colour'"),
        ({"needle": "fact"}, "no column 'fact'"),
        ({"rows": circuits.prompts(1)}, "at least two"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(lesion.LesionError, match=message):
        audit(model, **{"circuit": CIRCUIT} | options)

"""`find_circuit` on networks whose edges and backups are planted."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import lesion
from lesion import Edit, LesionError
from lesion.data.tokens.examples import Example
from lesion.papers.planted import key_prompts, planted_model, word_tokenizer
from tests import circuits, plain_edges, tiny
from tests.engine.test_hybrids import hybrid

PROMPTS = circuits.prompts(48)


def find(model, prompts=PROMPTS, **options):
    return lesion.find_circuit(model, prompts, progress=False, **options)


@pytest.fixture(scope="module")
def found():
    return find(circuits.network())


@pytest.mark.parametrize("method", ["learned", "eap-ig", "eap"])
def test_the_smallest_faithful_circuit_is_the_planted_one(method):
    network = planted_model("L1H0", shape=(3, 4), helpers=["L2H3"], decoys=["L2H2"])
    result = find(lesion.wrap(network, word_tokenizer()), key_prompts(48), method=method)
    paths = {"input->a1.h0<v>", "a1.h0->logits", "input->a2.h3<v>", "a2.h3->logits"}
    assert set(result.tables["edges"]["edge"]) == paths
    assert (result.summary["faithful"], result.summary["stability"]) == (True, 1)
    # A helper matters as much with the primary as without it.
    assert (result.summary["circuit"], result.summary["backups"]) == (["L1H0", "L2H3"], {})


def test_backups_are_marked_with_their_primary_and_their_edges(found):
    assert found.summary["backups"] == {"L1H0": ["L3H1"]}
    assert set(found.tables["backups"]["edge"]) == {"a3.h1->logits"}
    assert "L1H0 is backed up by L3H1" in found.summary["finding"]


def test_a_backups_harms_are_those_of_plain_ablations(found):
    """Its only edge that matters goes to the logits, so to cut that is to ablate the head."""
    tested = [PROMPTS[row] for row in found.arrays["backup_rows"]]
    sets = ([], ["L3H1"], ["L1H0"], ["L1H0", "L3H1"])
    runs = (lesion.run(circuits.network(), tested, edits=[*map(Edit.resample, units)]) for units in sets)
    intact, no_backup, no_primary, neither = (float(run.metric.mean()) for run in runs)
    whole = found.summary["metric_clean"] - found.summary["metric_floor"]
    harms = found.tables["backups"][["harm_intact", "harm_after"]].iloc[0] * whole
    np.testing.assert_allclose(harms, [intact - no_backup, no_primary - neither], atol=0.002 * whole)


def test_two_copiers_are_also_removed_together():
    result = find(circuits.network(copiers=("L1H0", "L2H2")), method="eap-ig")
    (team,) = (name for name in result.summary["backups"] if "+" in name)
    assert (sorted(team.split("+")), result.summary["backups"][team]) == (["L1H0", "L2H2"], ["L3H1"])


def test_a_head_that_merely_opposes_the_answer_is_no_backup():
    result = find(circuits.network(backups=(), opposers=("L3H2",)), method="eap-ig")
    assert result.summary["backups"] == {}
    assert result.tables["edges"].set_index("edge")["high"]["a3.h2->logits"] < 0


def test_the_curve_ends_at_the_model_and_random_edges_do_nothing(found):
    curve, summary = found.tables["curve"], found.summary
    whole = curve[curve["size"] == summary["n_all_edges"]]
    np.testing.assert_allclose(whole[["faithfulness", "matched", "agreement"]], 1, atol=1e-5)
    assert whole["kl"].max() < 1e-6
    random = curve[(curve["ranking"] == "random") & (curve["size"] == summary["size"])]
    assert random["faithfulness"].abs().max() < 0.01


def test_cmd_and_cpr_are_the_areas_under_the_saved_curve(found):
    shares = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
    sizes, curve = (shares * found.summary["n_all_edges"]).astype(int), found.tables["curve"]
    absolute, signed = (
        curve[curve["ranking"] == name].drop_duplicates("size").set_index("size")["faithfulness"][sizes]
        for name in ("absolute", "signed")
    )
    assert found.summary["cmd"] == pytest.approx(np.trapezoid((1 - absolute).abs(), shares))
    assert found.summary["cpr"] == pytest.approx(np.trapezoid(signed, shares))


@torch.no_grad()
def test_the_saved_graph_gives_the_reported_metric_in_the_plain_twin(found, tmp_path):
    edges, model = (
        json.loads((found.save(tmp_path) / "circuit.json").read_text())["edges"],
        circuits.network(),
    )
    graph = plain_edges.graph_of(model)
    mask = torch.zeros(graph.real.shape)
    for edge in np.argwhere(graph.real):
        mask[*edge] = edges[graph.name(*edge)]["in_graph"]
    row, encode = PROMPTS[found.arrays["rows"][0]], model.tokenizer.encode
    example = Example(0, tuple(encode(row["prompt"])), donor=tuple(encode(row["counterfactual"])))
    logits = plain_edges.patched(model, example, mask)[-1]
    difference = logits[encode(row["answer"])] - logits[encode(row["wrong_answer"])]
    assert float(difference) == pytest.approx(found.arrays["alone"][0], abs=1e-4)
    # Other tools take the edges with the largest scores.
    top = sorted(edges, key=lambda name: -abs(edges[name]["score"]))[: found.summary["size"]]
    assert set(top) >= set(found.tables["edges"]["edge"])


def test_the_diagram_draws_each_edge_and_an_audit_takes_the_folder(found, tmp_path):
    picture = ElementTree.parse(found.save(tmp_path) / "circuit.svg")
    drawn = {title.text for title in picture.iterfind(".//{*}title")}
    assert drawn == {*found.tables["edges"]["edge"], *found.tables["backups"]["edge"]}
    for circuit in (tmp_path, tmp_path / "circuit.json"):
        audited = circuits.audit(circuits.network(), circuit, skip="complete,minimal,specific,robust")
        assert audited.summary["circuit"] == list(found.tables["edges"]["edge"])


def test_an_edited_graph_is_kept_when_its_folder_is_overwritten(found, tmp_path):
    (found.save(tmp_path) / "circuit.json").write_text("mine")
    found.save(tmp_path, overwrite=True)
    assert [path.read_text() for path in (tmp_path / "kept").rglob("*.*")] == ["mine"]


def test_whole_templates_are_held_out():
    rows = [row | {"template": "abcd"[number % 4]} for number, row in enumerate(PROMPTS)]
    result = find(circuits.network(), rows, method="eap", edges=2)
    assert (len({rows[row]["template"] for row in result.arrays["rows"]}), result.summary["n_held_out"]) == (
        1,
        12,
    )


def test_too_few_edges_for_a_path_give_an_empty_circuit_and_a_report(tmp_path):
    result = find(circuits.network(), method="eap-ig", edges=1)
    assert (result.summary["n_edges"], result.summary["faithfulness"]) == (0, 0)
    assert "lies on a path" in (result.save(tmp_path) / "report.html").read_text()


def test_a_few_prompts_are_not_split_and_the_result_says_so():
    result = find(circuits.network(), PROMPTS[:5], method="eap-ig")
    assert result.summary["n_held_out"] == 0
    assert any("same prompts" in warning for warning in result.warnings)


def without(*columns):
    return [{name: value for name, value in row.items() if name not in columns} for row in PROMPTS]


@pytest.mark.parametrize("columns", [("wrong_answer",), ("answer", "wrong_answer")])
def test_each_metric_finds_the_planted_path(columns):
    result = find(circuits.network(backups=()), without(*columns))
    assert set(result.tables["edges"]["edge"]) == {"input->a1.h0<v>", "a1.h0->logits"}


def test_pairs_of_unequal_length_line_up():
    rows = [
        row | {"counterfactual": row["prompt"].replace(row["answer"], f"w19 {row['wrong_answer']}")}
        for row in PROMPTS
    ]
    result = find(circuits.network(backups=()), rows, method="eap-ig")
    assert set(result.tables["edges"]["edge"]) == {"input->a1.h0<v>", "a1.h0->logits"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": 10**6}, "has only"),
        ({"method": "eap", "steps": 3}, "no --steps"),
        ({"prompts": PROMPTS[:1]}, "at least two"),
        (
            {"prompts": [r | {"answer": r["wrong_answer"], "wrong_answer": r["answer"]} for r in PROMPTS]},
            "better",
        ),
    ],
)
def test_what_has_no_circuit_is_refused(options, message):
    with pytest.raises(LesionError, match=message):
        find(circuits.network(), **options)


def test_a_model_without_exact_edges_is_refused_by_name():
    hooked = circuits.network()
    hooked.hf_model.transformer.h[0].register_forward_hook(lambda *_: None)
    cases = {"recurrent": hybrid(), "through a norm": tiny.model("olmo2"), "hook": hooked}
    for reason, model in cases.items():
        with pytest.raises(LesionError, match=f"cannot be patched exactly.*{reason}"):
            find(model)

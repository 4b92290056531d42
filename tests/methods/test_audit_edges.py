"""The audit of a circuit of edges, on networks whose edges are planted."""

import re

import numpy as np
import pytest

import lesion
from lesion.data.circuits.edge_names import nodes_of, parse_edges
from lesion.data.circuits.edges import EdgeGraph
from lesion.methods.audit.edges.controls import EdgeControls
from tests import circuits, tiny
from tests.circuits import audit
from tests.methods.test_audit import failures, only, row

COPIER = ["input->a1.h0<v>", "a1.h0->logits"]
BACKUP = ["input->a3.h1<v>", "a1.h0->a3.h1<v>", "a3.h1->logits"]


@pytest.fixture(scope="module")
def model():
    return circuits.network()


@pytest.fixture(scope="module")
def unbacked():
    return circuits.network(backups=())


def test_the_planted_edges_pass_but_only_for_counterfactuals_that_leave_the_key_in_its_place(model):
    result = audit(model, COPIER + BACKUP)
    assert [name for name, verdict in result.summary["checks"].items() if verdict != "pass"] == ["robust"]
    variants = result.tables["variants"].query("check == 'sufficient'").set_index("variant")["effect"]
    assert variants["other prompts' counterfactuals"] < 0.3
    assert result.tables["members"]["estimate"][1] == pytest.approx(1, abs=0.2)
    assert result.summary["finding"].startswith("The circuit of 5 edges is necessary")


def test_a_backups_edges_are_missing_and_are_drawn_and_added(model, tmp_path):
    result = audit(model, COPIER, skip="specific,robust")
    assert failures(result) == ["necessary", "complete"]
    assert set(result.summary["missing"]) == set(BACKUP)
    assert set(result.summary["repair"]["circuit"]) == {*COPIER, *BACKUP}
    assert set(result.summary["repair"]["checks"].values()) == {"pass"}
    page = (result.save(tmp_path) / "report.html").read_text()
    dashed = re.findall(r'stroke-dasharray="5 3"><title>(.*?)</title>', page)
    assert {name.replace("&gt;", ">").replace("&lt;", "<") for name in dashed} == set(BACKUP)
    again = audit(model, tmp_path, skip=only("sufficient"))
    assert again.summary["circuit"] == COPIER


def test_edges_are_told_apart_where_their_nodes_are_not(unbacked):
    wrong, skip = ["input->a1.h0<q>", "a1.h0->logits"], only("sufficient", "minimal")
    result, of_nodes = (audit(unbacked, wrong, skip=skip, nodes=nodes) for nodes in (False, True))
    assert (failures(result), result.summary["idle"]) == (["sufficient", "minimal"], wrong[:1])
    assert "input->a1.h0<v>" in result.summary["advice"]["sufficient"]
    assert (failures(of_nodes), of_nodes.summary["circuit"]) == ([], ["L1H0"])
    assert "heads and MLPs that the given edges touch" in of_nodes.summary["finding"]


def test_an_edge_holds_only_at_its_span(unbacked):
    skip = only("sufficient", "complete")
    assert failures(audit(unbacked, "input->a1.h0<v>@key, a1.h0->logits@-1", skip=skip)) == []
    result = audit(unbacked, "input->a1.h0<v>@-1, a1.h0->logits@-1", skip=skip)
    assert (failures(result), result.summary["missing"]) == (["sufficient", "complete"], COPIER[:1])
    assert result.summary["repair"]["circuit"] == ["a1.h0->logits@-1", "input->a1.h0<v>"]


@pytest.mark.parametrize("ablation", ["mean", "zero"])
def test_other_ablations_give_what_the_heads_own_does(unbacked, ablation):
    given = {"ablation": ablation, "skip": only("necessary")}
    edge, head = (audit(unbacked, circuit, **given) for circuit in (["a1.h0->logits"], "L1H0"))
    assert row(edge, "necessary")["effect"] == pytest.approx(row(head, "necessary")["effect"], abs=0.02)


def test_without_counterfactuals_another_prompt_stands_in_as_when_a_circuit_is_found(unbacked):
    rows = [{k: v for k, v in own.items() if k != "counterfactual"} for own in circuits.prompts()]
    result = audit(unbacked, [*COPIER, "input->a1.h0<k>"], rows, skip=only("sufficient"))
    assert (result.settings["ablation"], failures(result)) == ("resample", [])


def test_the_probe_and_retrieval_checks_take_the_heads_that_the_edges_touch(unbacked):
    given = {"rows": circuits.prompts(64), "needle": "key", "target": "key", "skip": only()}
    edges, head = (audit(unbacked, circuit, **given) for circuit in (COPIER, "L1H0"))
    for check in ("retrieval", "probe"):
        assert row(edges, check)["effect"] == pytest.approx(row(head, check)["effect"], abs=1e-4)
        assert edges.summary["checks"][check] == head.summary["checks"][check]


def test_random_sets_lie_outside_and_are_wired_alike():
    graph = EdgeGraph(4, 4, parallel=False)
    names = "input->m0 m0->a1.h2<v>@2 m0->a1.h3<k> a1.h2->a3.h0<q> a1.h3->m2 a3.h0->logits m2->logits"
    circuit = [edge for name in names.split() for edge in parse_edges(name)]
    controls = EdgeControls(graph, circuit, circuit, 0)
    assert len({tuple(own) for own in controls.sets}) == 2 * 3
    for drawn in controls.sets:
        cells = {graph.cell(edge) for edge in drawn}
        assert len(cells) == 7
        assert cells.isdisjoint(map(graph.cell, circuit))
        assert all(graph.real[cell] for cell in cells)
        assert [(edge.kind, edge.at) for edge in drawn] == [(edge.kind, edge.at) for edge in circuit]
        assert (drawn[1].reader, drawn[3].reader) == (drawn[3].writer, drawn[5].writer)
        assert all(unit.index is None for unit in set(nodes_of(drawn)) & set(nodes_of(circuit)))
    every = [graph.edge(*cell) for cell in np.argwhere(graph.real).tolist()]
    assert EdgeControls(graph, every[3:], every[3:], 0).short == len(every) - 6


@pytest.mark.parametrize(
    ("circuit", "options", "message"),
    [
        (COPIER, {"exact": True}, "too many edges for --exact"),
        ("L1H0", {"nodes": True}, "made of edges"),
        (["a1.h0->logits@verb"], {}, "no span 'verb'"),
        (["A3.1->A1.0.Q"], {}, "'A3.1->A1.0.Q' .* L3H1 does not come before L1H0"),
    ],
)
def test_bad_claims(model, circuit, options, message):
    with pytest.raises(lesion.LesionError, match=message):
        audit(model, circuit, **options)


def test_a_model_without_exact_edges_can_have_their_nodes_audited():
    model = tiny.wrap(tiny.network("olmo2"))
    rows = [{"prompt": f"w{i} w2 w3", "counterfactual": f"w{i + 9} w2 w3"} for i in range(8)]
    with pytest.raises(lesion.LesionError, match=r"cannot be patched exactly.* Pass --nodes"):
        audit(model, COPIER, rows)
    assert audit(model, COPIER, rows, nodes=True, skip=only("necessary")).summary["circuit"] == ["L1H0"]

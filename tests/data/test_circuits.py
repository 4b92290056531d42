import json
import re
import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lesion
from lesion import LesionError
from lesion.data.circuits.edges import EdgeGraph
from lesion.data.circuits.members import UNIT_LIMIT
from lesion.methods.audit.claim import read_claim
from lesion.papers.planted import word_tokenizer
from lesion.units import UNIT_KINDS
from tests import circuits, tiny

PLAIN = {"L9H9": "", "L9H10": "", "L8MLP@end": ""}
ROLES = {"L9H9": "movers", "L9H10": "movers", "L7H3": "inhibitors"}
KINDS = {"L9H9": "", "L3MLP": "", "L3N5": ""}
EDGES = {"input->m1": "", "m1->a2.h1<q>": "", "a2.h1->logits": ""}
PLACED = {"L9H9@-1": "", "L7H3@subject+2": "", "L3MLP": ""}


def graph(nodes=(), edges=(), **shape):
    """As EAP-IG saves one, for a model with 4 layers of 4 heads."""
    nodes = {"input": True, "a2.h1": True, "a2.h2": False, "m1": True, "logits": True} | dict(nodes)
    edges = {"input->m1": True, "m1->a2.h1<q>": True, "a2.h1->logits": True, "a2.h2->logits": False} | dict(
        edges
    )
    return {
        "cfg": {"n_layers": 4, "n_heads": 4, "d_model": 32, "parallel_attn_mlp": False} | shape,
        "nodes": {name: {"in_graph": inside} for name, inside in nodes.items()},
        "edges": {name: {"score": -0.5, "in_graph": inside} for name, inside in edges.items()},
    }


def read(source):
    return {str(unit): role for unit, role in read_claim(source).roles.items()}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("c.txt", "# from the paper\nL9H9, 9.10  # movers\n\nl8mlp@End\n", PLAIN),
        ("c.txt", "movers: (9, 9) (9, 10)\ninhibitors: a7.h3", ROLES),
        ("c.csv", "L9H9,L9H10\nL8MLP@end,\n", PLAIN),
        (
            "c.csv",
            "\ufeffMy circuit\r\nUnit;Role\r\nL9H9;movers\r\n9.10;movers\r\n;\r\nL7H3;inhibitors\r\n",
            ROLES,
        ),
        ("c.tsv", "class\tlayer\thead\nmovers\t9\t9\nmovers\t9\t10\ninhibitors\t7\t3\n", ROLES),
        ("c.csv", "layer,head,role\n9.0,9.0,movers\n9.0,10.0,movers\n7.0,3.0,inhibitors\n", ROLES),
        ("c.json", '[[9, 9], 9.10, "L8MLP@end"]', PLAIN),
        ("c.json", '{"circuit": {"movers": [[9, 9], [9, 10]], "inhibitors": "7.3"}}', ROLES),
        ("c.jsonl", '{"unit": "L9H9"}\n{"layer": 9, "head": 10}\n{"unit": "L8MLP@end"}\n', PLAIN),
        ("c.csv", "layer,unit,type\n9,9,head\n3,,mlp\n3,5,neuron\n", KINDS),
        ("c.csv", "Layer,Head,Kind\n9,9,attn\n3,0,MLP\n3,5,Neurons\n", KINDS),
        ("c.csv", ",layer_idx,head_idx,neuron_idx,component\n0,9,9,,attn\n1,3,-1,,mlp\n2,3,,5,mlp\n", KINDS),
        ("c.csv", "node,score\na9.h9,0.5\nm3,0.25\nL3N5,0.1\n", KINDS),
        ("c.csv", "unit,position\nL9H9,-1.0\nL7H3,subject\nL7H3,2\nL3MLP,\n", PLACED),
        ("c.csv", "unit,pos\nL9H9@-1,-1\nL7H3,\"['subject', 2]\"\nL3MLP,all\n", PLACED),
        ("c.csv", "unit,in_circuit\nL9H9,TRUE\nL1H1,False\nL3MLP,1\nembed,no\nL3N5,yes\n", KINDS),
        ("c.csv", "unit,pruned\nL9H9,0\nL1H1,1\nL3MLP,0\nL3N5,0\n", KINDS),
        ("c.txt", "movers:\nL9H9\n\n9.10\ninhibitors:\n- L7H3\n", ROLES),
        ("c.txt", "movers: L9H9,\nL9H10\ninhibitors: ['L7H3']\n", ROLES),
        ("c.txt", "movers: L9H9\n  L9H10\nL7H3\n", ROLES | {"L7H3": ""}),
        ("c.txt", "movers:\n  L9H9\n  L9H10\nL7H3\n", ROLES | {"L7H3": ""}),
        ("c.txt", "L9H9: movers\nL9H10\n  role: movers\nL7H3\nrole: inhibitors\n", ROLES),
        ("c.txt", "a b: L9H9\na\xa0b: L9H6", {"L9H9": "a b", "L9H6": "a b"}),
        ("c.txt", "[(9, 9), (9, 6)]", {"L9H9": "", "L9H6": ""}),
        ("c.json", "['L9H9']", {"L9H9": ""}),
        ("c.py", "# IOI\nC = {'movers': [(9, 9), 9.10,],  # two\n 'inhibitors': {(7, 3)}}\n", ROLES),
        ("c.txt", "{9: [9, 6], 10: [0]}", {"L9H9": "", "L9H6": "", "L10H0": ""}),
        (
            "c.json",
            '{"L9H9": "movers", "9.10": {"role": "movers"}, "L7H3": "inhibitors", "m1": false}',
            ROLES,
        ),
        ("c.json", '{"model": "gpt2", "threshold": 0.5, "heads": [[9, 9]]}', {"L9H9": ""}),
        ("c.json", '{"mlps": [3], "neurons": [[3, 5]]}', {"L3MLP": "mlps", "L3N5": "neurons"}),
        ("c.json", '{"layer": [9, 3, 3], "index": [9, null, 5], "type": ["head", "mlp", "neuron"]}', KINDS),
        ("c.json", json.dumps(graph()), EDGES),
        ("c.json", json.dumps(graph() | {"nodes": {}}), EDGES),
        ("c.csv", "edge,rank,score\ninput->m1,1,0.5\nm1->a2.h1<q>,2,-0.1\na2.h1->logits,3,0.1\n", EDGES),
        ("c.csv", "edge;keep;span\nMLP 1->A2.1.K;1;end\nm1->m2;0;\n", {"m1->a2.h1<k>@end": ""}),
        ("c.txt", "movers: m1->m2@2, m1->m2@end", {"m1->m2@2+end": "movers"}),
        ("c.txt", "MLP 1->A2.1@-1", {f"m1->a2.h1<{port}>@-1": "" for port in "qkv"}),
    ],
)
def test_files(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content, newline="")
    assert read(tmp_path / name) == read(str(tmp_path / name)) == expected


def test_python_objects():
    assert read(pd.DataFrame({"unit": list(ROLES), "role": list(ROLES.values())})) == ROLES
    assert read(iter([(9, 9), "9.10", "L8MLP@end"])) == PLAIN
    assert read("[(9, 9), 9.10, 'L8MLP@end']") == PLAIN
    table = pd.DataFrame({"layer": [9, 3, 3, 1], "unit": [9, None, 5, 1], "in_circuit": [1, 1, 1, 0]})
    assert read(table.assign(type=["head", "mlp", "neuron", "head"]).set_index("layer")) == KINDS


@pytest.mark.parametrize("row", UNIT_KINDS, ids=lambda row: row.plural)
def test_every_kind_of_unit_is_read_by_its_words_in_the_unit_table(row):
    name, index = row.name.format(layer=3, index=5), 5 if "{index}" in row.name else None
    for word in (row.noun, row.plural):
        assert read([{"layer": 3, "type": word, "index": index}]) == {name: ""}
        assert read([{"layer": 3, word: index or 3}]) == {name: ""}


def test_a_unit_at_several_places_is_one_member():
    assert read("L1H1@io,L1H1@-1,L2H2@io,L2H2") == {"L1H1@io+-1": "", "L2H2": ""}


@pytest.mark.parametrize(
    ("name", "content", "n_heads", "choice"),
    [
        ("c.csv", "head\n2.9\n3.0\n3.1\n", 16, "L3H1 or L3H10"),
        ("c.csv", "2.9,3.2\n", 32, "L3H2 or L3H20"),
        ("c.json", "[2.9, 3.1]", 16, "L3H1 or L3H10"),
        ("c.csv", "head\n3.1\n", 8, None),
        ("c.csv", "head\n3.1\n2.10\n", 16, None),
        ("c.json", '["3.1"]', 16, None),
        ("c.txt", "3.1", 16, None),
    ],
)
def test_a_head_that_may_have_lost_a_zero_is_refused(tmp_path, name, content, n_heads, choice):
    (tmp_path / name).write_text(content)
    model = lesion.wrap(tiny.network("gpt2", num_attention_heads=n_heads), word_tokenizer())
    claim = read_claim(tmp_path / name)
    if choice:
        with pytest.raises(LesionError, match=choice):
            claim.check(model)
    else:
        claim.check(model)
        assert (str(next(iter(claim.roles))), claim.warnings) == ("L3H1", [])


@pytest.mark.parametrize(
    "change", [{"n_layers": 6}, {"n_heads": 12}, {"d_model": 768}, {"parallel_attn_mlp": True}]
)
def test_a_graph_of_another_model_is_refused(change):
    claim = read_claim(graph())
    claim.check(tiny.model("gpt2"))
    with pytest.raises(LesionError, match=f"another model: its {next(iter(change))} is"):
        read_claim(graph(**change)).check(tiny.model("gpt2"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "input->m1\nm1->a2.h10<q>  # a note\n\na2.h10->logits\ninput->m1\n"),
        ("c.txt", "- Resid Start->MLP 1\n- MLP 1 -> A2.10.Q\n- A2.10->Resid End"),
        ("c.csv", '"Resid Start->MLP 1","MLP 1->A2.10",A2.10->Resid End\r\n'),
        ("c.json", '["a2.h10->logits", "m1->a2.h10<q>", "input->m1"]'),
        ("c.py", "edges = {'Resid Start->MLP 1', 'MLP 1->A2.10.Q', 'A2.10->Resid End'}"),
    ],
)
def test_a_list_of_edges_in_either_tools_names(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    for claim in (read_claim(tmp_path / name), read_claim(content)):
        assert set(map(str, claim.roles)) >= {"input->m1", "m1->a2.h10<q>", "a2.h10->logits"}
        assert [str(unit) for unit in claim.as_nodes().roles] == ["L1MLP", "L2H10"]


def test_a_found_circuit_of_any_size_has_nodes():
    result = lesion.load_result(Path(__file__).parents[1] / "fixtures" / "format-1" / "circuit")
    shape = EdgeGraph(16, 16, False)
    result.tables["edges"] = pd.DataFrame({"edge": [shape.name(*edge) for edge in np.argwhere(shape.real)]})
    claim = read_claim(result)
    assert len(claim.source.edges) == shape.real.sum() > UNIT_LIMIT.most
    assert len(claim.as_nodes().roles) == 16 * 17


def test_a_role_may_hold_an_arrow(tmp_path):
    (tmp_path / "c.txt").write_text("S2 -> END: L7H3")
    assert read(tmp_path / "c.txt") == {"L7H3": "S2 -> END"}


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_an_edge_is_accepted_just_if_the_model_has_it(family):
    model = tiny.model(family)
    parallel = family == "gpt_neox"
    own, larger = (EdgeGraph(model.n_layers + n, model.n_heads + n, parallel) for n in (0, 1))
    real = {own.name(*edge) for edge in np.argwhere(own.real)}
    assert ("a1.h0->m1" in real) != parallel
    for name in (larger.name(*edge) for edge in np.ndindex(larger.real.shape)):
        claim = read_claim(["m0->logits", name])
        if name in real:
            claim.check(model)
        else:
            with pytest.raises(LesionError, match=f"The edge '{re.escape(name)}' of the circuit is not in"):
                claim.check(model)


def test_a_graph_with_an_impossible_edge_is_refused():
    with pytest.raises(LesionError, match=r"'a2.h1->m1' .* L2H1 does not come before L1MLP"):
        read_claim(graph(edges={"a2.h1->m1": True})).check(tiny.model("gpt2"))


def pickled(**changes):
    """The circuit of `graph()`, as EAP-IG's `to_pt` saves it."""
    shape, whole = EdgeGraph(4, 4, False), graph()
    kept = [
        [whole["edges"].get(f"{w}->{r}", {}).get("in_graph", False) for r in shape.readers]
        for w in shape.writers
    ]
    saved = {"cfg": whole["cfg"], "src_nodes": shape.writers, "dst_nodes": shape.readers}
    saved |= {"edges_in_graph": torch.tensor(kept), "nodes_in_graph": torch.tensor(kept).any(1)}
    return saved | changes


def test_a_pickled_graph_is_read_as_its_json_is(tmp_path):
    older = pickled()
    older["src_nodes"] = dict(zip(older["src_nodes"], older.pop("nodes_in_graph").tolist(), strict=True))
    for saved in (pickled(), pickled(neurons_in_graph=torch.ones(21, 32, dtype=torch.bool)), older):
        torch.save(saved, tmp_path / "c.pt")
        found, expected = read_claim(tmp_path / "c.pt"), read_claim(graph())
        assert (found.roles, found.source.shape) == (expected.roles, expected.source.shape)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (pickled(nodes_in_graph=torch.ones(21)), "'a0.h0' in the circuit, but none of its edges"),
        (pickled(neurons_in_graph=torch.eye(21)), "some dimensions"),
        (pickled(edges_in_graph=torch.ones(3, 3)), "not a graph"),
        (pickled(edges_in_graph=torch.ones(1).expand(10**5, 10**5)), "cells in a matrix"),
        ({"blocks.0.hook_mlp_in": torch.ones(3)}, "not a graph"),
        (torch.ones(3), "not a graph"),
        (pickled(cfg=Fraction(1, 2)), "could run code"),
    ],
)
def test_bad_pickles(tmp_path, saved, message):
    torch.save(saved, tmp_path / "c.pt")
    with pytest.raises(LesionError, match=message):
        read_claim(tmp_path / "c.pt")


def test_an_audit_of_a_graph_checks_its_model():
    with pytest.raises(LesionError, match="circuit of another model"):
        circuits.audit(circuits.network(), graph(n_layers=40))


def test_code_in_a_file_is_not_run(tmp_path):
    (tmp_path / "c.txt").write_text(f"[open({str(tmp_path / 'ran')!r}, 'w')]")
    with pytest.raises(LesionError, match="never run"):
        read(tmp_path / "c.txt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("start", "piece", "count", "message"),
    [
        ("", "L9H9 ", 10**6, "more than 4 MB"),
        ("", "9.9 ", 10**5 + 1, "100,000 units"),
        ("unit\n", "9.9\n", 2 * 10**5, "100,000 lines"),
        ("[", "(9, 9),", 10**5, "more than 0.5 MB .* Python literal"),
    ],
)
def test_a_huge_file_is_refused_before_its_units_are_built(tmp_path, start, piece, count, message):
    (tmp_path / "c.txt").write_text(start + piece * count)
    tracemalloc.start()
    try:
        with pytest.raises(LesionError, match=message):
            read(tmp_path / "c.txt")
        assert tracemalloc.get_traced_memory()[1] < 2**29
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.txt", "L9H9\nL9X\n", "Line 2 of c.txt: 'L9X'"),
        ("c.txt", "# nothing\n", "no units in c.txt"),
        ("c.csv", "unit,role\nL9H9,a\n,b\n", "no unit at line 3"),
        ("c.csv", "layer,unit\n3,5\n", "without a column 'type'"),
        ("c.csv", "layer,head,type\n3,5,key\n", "type 'key' is not"),
        ("c.csv", "layer,head,type\n3,5,mlp\n", "MLP has no number"),
        ("c.csv", "layer,head,type\n3,,attn\n", "no single unit"),
        ("c.csv", "unit,type\nL3H5,neuron\n", "not of the type 'neuron'"),
        ("c.csv", "unit,layer\nL3H5,4\n", "not in layer 4"),
        ("c.csv", "layer,head,neuron\n3,5,7\n", "name different units"),
        ("c.csv", "layer,head,head\n3,5,7\n", "two columns named 'head'"),
        ("c.csv", "unit,position\nL3H5@1,2\n", "not at the position '2'"),
        ("c.csv", "unit,in_circuit\nL3H5,True\nL3H6,\n", "Line 3 of c.csv: Its 'in_circuit' is empty"),
        ("c.csv", "unit,in_circuit\nL3H5,True\nL3H5,False\n", "both in and out"),
        ("c.csv", "unit,important\nL3H5,True\nL3H6,False\n", "'important' of c.csv may say which rows"),
        ("c.csv", "unit,qkv\nL3H5,q\n", "'qkv' of c.csv may change"),
        ("c.csv", "unit,task\nL3H5,ioi\nL3H6,years\n", "several circuits"),
        ("c.txt", "a: L3H5\nb: L3H5\n", "two roles"),
        ("c.txt", "a: L3H5, b: L3H6\n", "several roles"),
        ("c.txt", "L9H9: 0.5\n", "'0.5' is no role"),
        ("c.txt", "m3\na4.h1->logits\n", "only units, or only edges"),
        ("c.txt", "a4.h1->logits\nm3\n", "'m3' is no edge"),
        ("c.txt", "a4.h1->logits 0.5\n", "'0.5' is no edge"),
        ("c.txt", "a4.h1->logits\nlogits->m3\n", "'logits->m3' is no edge"),
        ("c.txt", "a4.h1->logits\nm1->a4.h1<x>\n", "'m1->a4.h1<x>' is no edge"),
        ("c.txt", "movers: m1->a2.h1\n", "names no part of its reader"),
        ("c.json", '{"A9.9->Resid End": 0.5}', "scores are no circuit"),
        ("c.json", '{"L9H9": 0.5}', "scores are no circuit"),
        ("c.json", '{"9-9": [0.5]}', "scores are no circuit"),
        ("c.json", json.dumps(graph({"a2.h2": True})), "'a2.h2' in the circuit, but none of its edges"),
        ("c.json", json.dumps(graph({"m1": False})), "'m1' out of the circuit"),
        ("c.json", '{"cfg": {}, "nodes": {"m1": {"in_graph": false}}}', "Choose a circuit from its scores"),
        ("c.json", '{"cfg": {}, "nodes": {"m1": {"in_graph": true, "neurons": [1, 0]}}}', "some dimensions"),
        ("c.csv", "layer,head\n9,9.0\n", "may mean L9H9 or L9H0"),
        ("c.csv", "layer,head\n9.5,3\n", "not a whole number"),
        ("c.json", '{"a": ["9.9"], "a": ["9.6"]}', "same key twice"),
        ("c.json", '{"a": ["9.9"', "not valid JSON"),
        ("c.json", '{"a": null}', "role 'a'"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(LesionError, match=message):
        read(tmp_path / name)

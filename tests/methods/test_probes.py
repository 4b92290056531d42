import json

import numpy as np
import pandas as pd
import pytest
import torch

import lesion
from lesion.data.prompts.sources import read_prompts
from lesion.methods.probes import routes, variables, verdicts
from lesion.methods.probes.split import Subset, split
from lesion.report.repeat import command
from tests import probes, tiny

ROWS = probes.prompts(200)


@pytest.fixture(scope="module")
def model():
    return probes.network()


def run(model, target, rows=ROWS, **options):
    return lesion.probe(model, rows, target=target, **{"untrained": False, "progress": False} | options)


@pytest.fixture(scope="module")
def used(model):
    return run(model, "answer", untrained=True, routes=True, factors="key,colour")


def test_a_used_an_unused_and_an_absent_variable():
    """The other tests use seed 0, and `benchmarks.verdicts` counts the verdicts over many."""
    network, rows = probes.network(1), probes.prompts(340, 1)  # A hundred are held out.
    found = [run(network, name, rows, seed=1).summary["verdict"] for name in ("answer", "colour", "coin")]
    assert found == ["used", "represented_not_used", "not_represented"]


def test_the_key_is_used_at_its_token_before_its_head_and_at_the_last_token_after(model):
    result = run(model, "answer", all_sites=True)
    assert set(result.summary["used_at"]) == {
        *(f"{layer}.resid_post@key" for layer in (0, 1)),
        *(f"{layer}.resid_post@-1" for layer in (2, 3)),
    }
    late = result.tables["sites"].set_index("site").loc["3.resid_post@key"]
    assert (late["represented"], late["verdict"]) == (True, "inconclusive")


def test_a_whole_swap_at_the_end_is_the_donors_output(model, used):
    rows, donors = used.arrays["rows"], used.arrays["donors"]
    assert all(ROWS[a]["key"] != ROWS[b]["key"] for a, b in zip(rows, donors, strict=True))
    ids = torch.tensor([model.tokenizer.encode(row["prompt"]) for row in ROWS])
    logits = model.hf_model(ids).logits[:, -1].detach().numpy()
    right, wrong = (
        model.tokenizer.convert_tokens_to_ids([ROWS[row][name] for row in rows])
        for name in ("answer", "wrong_answer")
    )
    change = (logits[donors, right] - logits[donors, wrong]) - (logits[rows, right] - logits[rows, wrong])
    by_class = pd.Series(np.abs(change)).groupby([ROWS[row]["key"] for row in rows]).mean()
    swap = used.tables["effects"].set_index(["site", "test"]).loc["3.resid_post@-1", "swap"]
    assert swap["whole"] == pytest.approx(by_class.mean(), rel=1e-4)
    assert swap["share"] == pytest.approx(1, abs=0.02)


def test_the_controls_tell_what_was_learned(used):
    sites = used.tables["sites"].set_index("site")
    assert sites.loc["0.resid_post@key", ["score", "untrained", "tokens"]].min() > 0.99
    assert not sites.loc["0.resid_post@key", "learned"]
    assert sites.loc["3.resid_post@-1", "score"] > sites.loc["3.resid_post@-1", "untrained"]
    assert sites["shuffled"].abs().max() < 0.05


def test_the_routes_are_the_planted_one(used):
    cuts = used.tables["cuts"].set_index(["source", "end", "n_layers"])["accuracy"].sort_index()
    assert (cuts["key", "first"] == 1).tolist() == [True, True, True, False, False]
    assert (cuts["key", "last"] == 1).tolist() == [True, True, False, False, False]
    assert (cuts["colour"] == 1).all()
    patches = used.tables["patches"].set_index(["factor", "source"])
    assert patches.loc[[("key", "key"), ("key", "colour")], "donor"].tolist() == [1, 0]
    assert patches.loc[("key", "key"), "kept"] == 0
    kept = used.tables["routes"].iloc[:, 1:5].drop_duplicates().to_numpy().tolist()
    assert kept == [["key", "the answer", 0, 2]]
    assert used.summary["routes"]["n_edges"] == 3
    assert used.summary["routes"]["accuracy"] == 1 > used.summary["routes"]["random"]


@pytest.mark.parametrize(
    ("drops", "layers"),
    [
        ([0, 0.01, 0.019], []),
        ([0, 0.1, 0.11, 0.3, 0.3, 0.3, 0.9], [0, 1, 2, 3]),
        ([0.5, 0.55, 0.59], [0]),
    ],
)
def test_a_route_is_kept_from_layer_0_until_two_layers_add_too_little(drops, layers):
    assert list(routes.needed(np.array(drops), 0.02)) == layers


def test_a_number_on_a_log_scale_and_prompts_with_no_answers(model):
    rows = [{"prompt": row["prompt"], "Target": row["size"]} for row in ROWS]
    result = run(model, "Target", rows, kind="log")
    assert (result.summary["reason"], result.summary["metric"]) == (verdicts.TIED, "kl")
    assert result.summary["evidence"]["share_low"] > 0.25
    assert result.summary["n_classes"] is None
    assert not any("kept as a label" in warning for warning in result.warnings)


def test_a_target_that_follows_the_used_one_is_flagged(model):
    rows = [row | {"high": row["key"] > "k1"} for row in ROWS]
    result = run(model, "high", rows, holdout=0)
    assert "goes along with the answer, 'key'" in result.summary["finding"]
    assert "key" not in result.summary["held_fixed"]
    assert (result.summary["verdict"], set(result.figures())) == ("inconclusive", {"maps", "controls"})


def test_copies_of_a_prompt_do_not_make_a_random_label_decodable(model):
    assert run(model, "coin", ROWS[:40] * 5).summary["n_represented"] == 0


def test_near_duplicates_and_groups_stay_together():
    rows = [
        {"prompt": f"a{i} met b{i}", "counterfactual": f"c{i}", "y": i % 2, "g": i // 10} for i in range(60)
    ]
    rows += [
        {"prompt": f"B{i} met a{i}!", "counterfactual": "d", "y": i % 2, "g": i // 10} for i in range(60)
    ]
    rows += [{"prompt": f"c{i}", "counterfactual": "d", "y": 0, "g": i // 10} for i in range(60)]
    prompts = read_prompts(rows).prompts
    target = variables.read_target(prompts, "y", "auto", [])
    for column, unit in ((None, lambda rows: rows % 60), ("g", lambda rows: rows % 60 // 10)):
        fitted, held = split(prompts, target, column, 0.3, 0)
        parts = [set(unit(own)) for own in (held.rows, *(fitted.rows[fold] for fold in fitted.folds))]
        assert sum(map(len, parts)) == len(set().union(*parts))


@pytest.mark.parametrize("constant", [True, False])
def test_a_shuffle_moves_groups_whole(constant):
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(20), [2, 3] * 10 if constant else 2))
    rows = np.arange(len(groups))
    order = Subset(rows, groups, 0).shuffle(groups if constant else rows, 0)
    assert all(len(set(groups[order][groups == own])) == 1 for own in range(20))
    assert len(set(groups[order])) == 20
    assert (groups[order] != groups).mean() > 0.5


def test_a_rare_class_is_not_drowned_by_the_common_one(model):
    rows = [row | {"rare": row["key"] == "k0"} for row in ROWS]
    rare, common = ([row for row in rows if row["rare"] == own] for own in (True, False))
    effects = run(model, "rare", rare[:10] + common, at=-1).tables["effects"].set_index("site")
    assert effects.loc["all layers", "share"] > 0.25


def test_too_few_groups_cannot_show_that_nothing_is_there(model):
    rows = [row | {"y": row["key"] < "k2", "g": row["key"] + row["colour"]} for row in ROWS]
    summary = run(model, "y", rows, group_by="g", layers=3, at=-1).summary
    assert (summary["verdict"], summary["n_represented"]) == ("inconclusive", 0)


def test_a_span_inside_another_keeps_its_route(model):
    rows = [row | {"span:phrase": " ".join(row["prompt"].split()[2:6])} for row in ROWS[:80]]
    tables = run(model, "key", rows, routes=True, layers=3).tables
    assert set(tables["patches"].query("donor == 1")["source"]) == {"key", "phrase"}
    assert set(tables["routes"]["source"]) == {"key"}


EVIDENCE = {
    "test": "erase",
    "matters": True,
    "exceeds": False,
    "separate": True,
    "apart": np.nan,
    "whole": 1,
    "share": 0.02,
    "share_low": 0,
    "share_high": 0.05,
}
EVIDENCE |= {
    "effect": 0.02,
    "effect_high": 0.05,
    "random": 0,
    "chance": 0,
    "score_before": 0.9,
    "score_after": 0,
}


@pytest.mark.parametrize(
    ("site", "across", "verdict"),
    [
        ({}, {}, "represented_not_used"),
        ({}, {"share_high": 0.11}, "inconclusive"),
        ({}, {"score_after": 0.5}, "inconclusive"),
        ({"matters": False}, {"matters": False}, "inconclusive"),
        ({"share_high": 0.3, "effect_high": 0.2}, {}, "inconclusive"),
        ({"exceeds": True, "effect": 0.05}, {}, "inconclusive"),
        ({"exceeds": True, "effect": 0.5}, {}, "used"),
        ({}, {"exceeds": True, "effect": 0.5}, "used"),
        ({"exceeds": True, "separate": False, "effect_high": 0.5}, {}, "inconclusive"),
    ],
)
def test_non_use_needs_an_interval_a_working_erasure_and_a_site_that_matters(site, across, verdict):
    rows = [EVIDENCE | {"site": "a"} | site, EVIDENCE | {"site": verdicts.ACROSS} | across]
    effects = verdicts.of_tests(pd.DataFrame(rows), 0.1)
    assert verdicts.overall(pd.DataFrame({"represented": [True]}), effects, 0.1)[0] == verdict


@pytest.mark.parametrize("family", ["gpt_neox", "gemma2"])
def test_other_families(family):
    result = run(tiny.model(family), "colour", ROWS[:80], untrained=True, routes=True, layers="0,2")
    assert result.tables["sites"].set_index("site").loc["0.resid_post@colour", "represented"]
    assert set(result.figures()) == {"maps", "controls", "effects", "cuts", "routes"}


def test_the_command_keeps_text_as_text_and_repeats(cli, model, tmp_path):
    model.hf_model.save_pretrained(tmp_path / "m")
    model.tokenizer.save_pretrained(tmp_path / "m")
    pd.DataFrame(ROWS).rename(columns={"colour": "<b>Colour"}).to_csv(tmp_path / "p.csv", index=False)
    flags = ["--target", "<b>Colour", "--at", "-1", "--layers", "2-3", "--no-untrained", "--no-text"]
    status, out, _ = cli("probe", "m", "--prompts", "p.csv", *flags, "--json", "--out", "r")
    assert (status, json.loads(out)["verdict"]) == (0, "represented_not_used")
    assert "<b>" not in (tmp_path / "r/report.html").read_text()
    assert not any("w0" in file.read_text() for file in (tmp_path / "r").glob("*.csv"))
    again = cli(*command(lesion.load_result("r")).replace("'", "").split()[1:], "--json")
    assert json.loads(again[1]) == json.loads(out)


def test_the_command_refuses_a_target_before_it_loads_the_model(cli):
    pd.DataFrame(ROWS).assign(coin="up").to_csv("p.csv", index=False)
    status, _, err = cli("probe", "no-model", "--prompts", "p.csv", "--target", "coin")
    assert (status, "'coin' is constant" in err, "Loading" in err) == (2, True, False)


def changed(name, value, rows=(3,)):
    return [row | {name: value} if index in rows else row for index, row in enumerate(ROWS)]


@pytest.mark.parametrize(
    ("target", "rows", "options", "message"),
    [
        ("coin", changed("coin", "up", range(200)), {}, "'coin' is constant: it is 'up'"),
        ("coin", changed("coin", None), {}, "'coin' at item 4 .* is missing"),
        ("size", changed("size", "NaN"), {}, "'size' at item 4 .* is missing"),
        ("size", changed("size", "1,5"), {}, "'1,5', which is missing or no finite number"),
        ("coin", changed("coin", "edge"), {}, "class 'edge' of 'coin' has only one example, at item 4"),
        ("coin", ROWS[:12] * 9, {}, "too few rows: 12 different ones leave 8"),
        ("coin", ROWS, {"group_by": "colour"}, "too few values of 'colour'"),
        ("key", ROWS, {"routes": True, "factors": "key,size"}, "no valid donors for 'key'"),
        ("kind", ROWS, {}, "no values in a column 'kind'. Theirs are"),
        ("key", ROWS, {"at": "verb"}, "no span 'verb'"),
        ("key", ROWS, {"at": "all"}, "reads one token"),
        ("key", ROWS, {"at": -1, "routes": True}, "positions before the last"),
        ("key", ROWS, {"layers": 4}, "out of range"),
        ("key", ROWS, {"margin": 10}, "--margin cannot be 10"),
        ("key", ROWS, {"factors": "key"}, "Pass that too"),
    ],
)
def test_bad_input_is_named(model, target, rows, options, message):
    with pytest.raises(lesion.LesionError, match=message):
        run(model, target, rows, **options)

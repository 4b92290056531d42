"""What counts as evidence for `probe`: not a label's ties, not a repeated row, and not a misread column."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import lesion
from lesion.data.prompts.sources import read_prompts
from lesion.methods.probes import ties, variables
from lesion.methods.probes.split import Subset
from lesion.papers.planted import FILLER
from tests import probes


@pytest.fixture(scope="module")
def model():
    return probes.network()


def run(model, target, rows, **options):
    options = {"untrained": False, "progress": False, "layers": "0,3"} | options
    return lesion.probe(model, rows, target=target, **options)


@pytest.mark.parametrize("rate", [0.9, 0.99, 1])
def test_a_label_that_only_follows_the_answer_is_not_used(model, rate):
    summary = run(model, "colour", probes.following(200, rate)).summary
    assert (summary["verdict"], summary["used_at"]) == ("inconclusive", [])
    assert "cannot tell its use from that of the answer" in summary["finding"].split(". ")[0]
    assert summary["evidence"]["share"] > 0.25
    if rate == 0.9:
        assert summary["evidence"]["apart_high"] < 0.1
    else:
        assert summary["n_apart"] < 3


def test_without_answers_the_models_own_stand_in(model):
    rows = [{name: row[name] for name in ("prompt", "colour")} for row in probes.following(200, 0.9)]
    summary = run(model, "colour", rows).summary
    assert (summary["verdict"], summary["tied"]) == ("inconclusive", ["answer"])


def test_a_label_that_helps_to_decide_the_answer_is_used_and_one_that_follows_it_is_not(model):
    rows = [
        row | {"echo": (row["first"] == "k0") == (index % 8 > 0)}
        for index, row in enumerate(probes.votes(200))
    ]
    cause = run(model, "first", rows)
    assert (cause.summary["verdict"], cause.summary["used_at"][0]) == ("used", "0.resid_post@first")
    assert {"answer", "echo"} <= set(cause.summary["tied"])
    # At its own token the key is all that matters.
    assert cause.summary["evidence"]["apart"] == pytest.approx(1, abs=0.05)
    assert "A ring is" in cause.to_html()
    echo = run(model, "echo", rows).summary
    assert (echo["verdict"], "first" in echo["tied"]) == ("inconclusive", True)


def test_a_cause_is_not_called_unused_where_the_answer_hides_it(model):
    """Half of the label is the key, which cannot be told from the answer. The other half does nothing."""
    rows = [row | {"both": row["key"] + row["colour"]} for row in probes.prompts(200)]
    rows = [{name: row[name] for name in ("prompt", "answer", "wrong_answer", "both")} for row in rows]
    summary = run(model, "both", rows).summary
    assert (summary["verdict"], summary["tied"][0]) == ("inconclusive", "answer")
    assert summary["evidence"]["apart_high"] < 0.1 < summary["evidence"]["share_low"]


def tied(column, values, labels, group_by=None):
    prompts = read_prompts(
        [{"prompt": f"p{i}", column: a, "y": b} for i, (a, b) in enumerate(zip(values, labels, strict=True))]
    ).prompts
    rows, target = np.arange(len(prompts)), variables.read_target(prompts, "y", "auto", [])
    return ties.Ties(prompts, None, target, Subset(rows, rows, 0), group_by)


ROW = np.arange(300)


@pytest.mark.parametrize(
    ("column", "values", "labels"),
    [
        ("answer", [f"a{i}" for i in ROW], ROW % 2),
        ("answer", [f"a{i}" for i in ROW % 150], ROW % 2),
        ("subject", [f"s{i}" for i in ROW % 120], ROW % 2),
        ("year", 1900 + ROW % 30, ROW % 2),
        ("gappy", [["a", "b", None][i] for i in ROW % 3], ROW % 3 == 0),
    ],
)
def test_a_column_of_any_shape_that_settles_the_label_leaves_nothing_to_test(column, values, labels):
    found = tied(column, values, labels)
    assert (found.tied, found.summary["n_apart"], found.separation) == ([column], 0, None)


def test_ids_and_groups_are_no_ties():
    assert not tied("id", ROW, ROW < 150).tied
    assert not tied("subject", [f"s{i}" for i in ROW % 120], ROW % 2, "subject").tied


def test_the_separate_direction_is_the_regressions():
    rng = np.random.default_rng(0)
    answers = rng.integers(3, size=300)
    labels = (answers == 0) == (rng.random(300) < 0.85)
    own, theirs = rng.normal(size=5), rng.normal(size=(3, 5))
    values = np.outer(labels, own) + theirs[answers]
    corners = variables.Variable("y", np.arange(2)).codes
    separation = tied("answer", [f"a{i}" for i in answers], labels).separation
    change, chance = separation.changes(values, corners[1:] - corners[:1], rng)
    np.testing.assert_allclose([change[0], chance[0]], [own, 0 * own], atol=1e-6)


def test_copies_in_any_order_and_with_outer_spaces_give_the_single_files_result(model):
    rows = probes.prompts(80)
    copies = [
        row | {"prompt": form.format(row["prompt"])} for form in (" {}", "{}", "{} ", "{}") for row in rows
    ]
    order = np.random.default_rng(0).permutation(len(copies))
    copies = [copies[row] | {"id": place} for place, row in enumerate(order)]
    once, again = (run(model, "colour", own, routes=True) for own in (rows, copies))
    assert again.summary == once.summary | {"n_repeats": 240}
    for name in set(once.tables) - {"prompts"}:
        pd.testing.assert_frame_equal(again.tables[name], once.tables[name])
    sides = again.tables["prompts"].groupby(order % 80)[["held_out", "counted_as"]].nunique()
    assert (sides == 1).all(axis=None)
    assert (order[again.arrays["rows"]] % 80 == once.arrays["rows"]).all()


def test_copies_with_other_labels_stay_on_one_side_and_count_once_in_an_interval(model):
    rows = probes.prompts(60)
    rows += [row | {"prompt": f" {row['prompt']}", "wrong_answer": "k7"} for row in rows]
    result = run(model, "colour", [row | {"g": i} for i, row in enumerate(rows)], routes=True, group_by="g")
    held = result.tables["prompts"]["held_out"].to_numpy()
    assert (held[:60] == held[60:]).all()
    wilson = stats.binomtest(held[:60].sum(), held[:60].sum()).proportion_ci(method="wilson")
    assert result.tables["cuts"]["accuracy_low"][0] == pytest.approx(wilson.low)


def test_a_route_is_kept_in_early_layers_that_later_ones_cover_for():
    """L0H0 and L2H0 both copy the key, so only cutting both costs anything."""
    network = probes.network()
    blocks = network.hf_model.transformer.h
    blocks[0].attn.load_state_dict(blocks[2].attn.state_dict())
    routes = run(network, "answer", probes.prompts(80), routes=True, layers=3).tables["routes"]
    assert routes.iloc[:, 1:5].drop_duplicates().to_numpy().tolist() == [["key", "the answer", 0, 2]]


@pytest.mark.parametrize("columns", [(), ("answer", "wrong_answer")])
def test_a_donors_other_answer_is_not_put_down_to_the_factor(model, columns):
    names = ("prompt", "span:key", "span:colour", "colour", *columns)
    rows = [{name: row[name] for name in names} for row in probes.prompts(80)]
    patches = run(model, "colour", rows, routes=True, layers=3).tables["patches"]
    assert patches["kept"].tolist() == [1, 1]


def test_a_donor_whose_spans_stand_elsewhere_is_not_used(model):
    rows = [
        row | {"prompt": row["prompt"].replace("<s>", "<s> w2" if row["colour"] == "w0" else "<s>")}
        for row in probes.prompts(80)
    ]
    result = run(model, "colour", rows, routes=True, factors="colour,key", layers=3)
    assert set(result.tables["patches"]["factor"]) == {"key"}
    assert any(warning.startswith("Nothing was patched for 'colour'") for warning in result.warnings)


def read(values, kind="auto"):
    prompts = read_prompts([{"prompt": "a", "y": value} for value in values] * 4).prompts
    return variables.read_target(prompts, "y", kind, [])


@pytest.mark.parametrize(
    ("values", "message", "kind"),
    [
        (["250", "500", "1.500"], "as 1.5000 or as 1500", "categorical"),
        ([f"${i}" for i in range(20)], "formatted numbers", "categorical"),
        ("12?", "a missing value", "categorical"),
        (["red", "blue", "NA"], "a missing value", "categorical"),
        (["red", "blue", "Red"], "the same capitals", "categorical"),
        (range(20), "runs from 0 to 19", "numeric"),
        ([*np.linspace(0, 1, 99), 1e6], "extreme values", "log"),
    ],
)
def test_a_column_with_two_readings_is_refused_until_one_is_chosen(values, message, kind):
    with pytest.raises(lesion.LesionError, match=message):
        read(values)
    assert read(values, kind).levels.max() + 1 == len(values)


@pytest.mark.parametrize(
    ("values", "classes"),
    [("+-*", True), (["$1", "$2"], True), ([0.5, 1, 2], False), (range(1990, 2020), False)],
)
def test_a_column_with_one_reading_is_read(values, classes):
    assert (read(values).numbers is None) == classes


def test_numbered_classes_give_the_result_of_named_ones(model):
    rows = probes.prompts(80)
    named, numbered = (
        run(model, "y", [row | {"y": row["key"][start:]} for row in rows], holdout=0) for start in (0, 1)
    )
    pd.testing.assert_frame_equal(named.tables["sites"], numbered.tables["sites"])


def test_nothing_is_called_absent_where_shuffled_labels_score_well(model):
    rows = [row | {"g": i % 12, "y": i % 2} for i, row in enumerate(probes.prompts(120))]
    rows = [row | {"prompt": row["prompt"].replace("?", FILLER[2 + row["g"]])} for row in rows]
    result = run(model, "y", rows, group_by="g", holdout=0)
    assert 0.25 < result.summary["shuffled_best"] < 0.5
    assert {result.summary["verdict"], *result.tables["sites"]["verdict"]} == {"inconclusive"}


def test_no_text_keeps_out_every_label(model, tmp_path):
    rows = [
        row
        | {"colour": f"secret {row['colour']}", "note": f"secret {row['colour']}", "size": f"secret {i % 3}"}
        for i, row in enumerate(probes.following(60, 1))
    ]
    result = run(model, "colour", rows, routes=True, factors="colour,size", keep_text=False)
    assert "'note'" in result.summary["finding"]
    assert not any(b"secret" in file.read_bytes() for file in result.save(tmp_path / "r").iterdir())


def test_captions_and_legends_name_only_what_is_drawn(model):
    absent, unused = (run(model, name, probes.prompts(200), at=-1, layers=3) for name in ("coin", "colour"))
    assert not absent.figures()["maps"].legends
    assert [text.get_text() for text in unused.figures()["maps"].legends[0].texts] == [
        "represented",
        "not used",
    ]
    page = unused.to_html()
    assert not any(words in page for words in ("rey cells", "untrained model", "only in the table", "A ring"))


def test_of_two_routes_that_cover_for_each_other_one_is_kept(model):
    rows = []
    for row in probes.prompts(80):
        text = row["prompt"].replace(" ?", f" {row['key']} ?")
        start, again = text.index(row["key"]), text.rindex(row["key"])
        rows.append(
            row | {"prompt": text, "span:key": f"{start}:{start + 2}", "span:again": f"{again}:{again + 2}"}
        )
    result = run(model, "answer", rows, routes=True, layers=3)
    routes = result.summary["routes"]
    assert (routes["n_edges"], routes["circuit"]["n_edges"], routes["circuit"]["accuracy"]) == (0, 1, 1)
    assert routes["accuracy"] < 0.7
    assert result.tables["route_circuit"].to_numpy().tolist() in (
        [[2, x, "the answer"]] for x in ("key", "again")
    )
    assert "Routes that cover for each other" in result.to_html()

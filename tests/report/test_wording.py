"""Findings and pages call each figure what it is, and describe only what they draw."""

import html
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import lesion
from lesion.papers.planted import HEAD, KEYS, WORDS, key_prompts, planted_model, word_tokenizer
from tests import circuits, tiny

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
PAIRS = [
    {"prompt": f"<s> w{i} k1 w2 ?", "counterfactual": f"<s> w{i} k2 w2 ?", "span:subject": "k1"}
    | {"answer": "k1", "wrong_answer": "k2"}
    for i in range(3, 9)
]


@pytest.fixture(autouse=True)
def _no_images(monkeypatch):
    monkeypatch.setattr("lesion.report.style.data_url", lambda figure: "")


def text(result):
    return " ".join(html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]+>", " ", result.to_html())).split())


def sweep(model, prompts, **options):
    return lesion.sweep(model, prompts, progress=False, **options)


@pytest.fixture(scope="module")
def distracted():
    """A model that always prefers the answer to the wrong one, but a filler to half of the keys."""
    network, rows = planted_model("L1H0", waking=["L3H1"]), key_prompts(24)
    with torch.no_grad():
        weight = network.lm_head.weight
        weight[WORDS.index("w0")] = 2 * weight[3:7].sum(0)
        ids = [torch.tensor([[WORDS.index(word) for word in row["prompt"].split()]]) for row in rows]
        top = np.array([WORDS[network(row).logits[0, -1].argmax()] for row in ids])
    hits = top == [row["answer"] for row in rows]
    assert hits.tolist() == [row["answer"] in KEYS[4:] for row in rows]
    return lesion.wrap(network, word_tokenizer()), rows, hits


def test_every_method_gives_the_top_choice_beside_the_win_over_the_wrong_answer(distracted):
    model, rows, hits = distracted
    swept = sweep(model, rows, units="mlps")
    found = lesion.find_backups(model, rows, primary="L1H0", text=[" ".join(KEYS * 4)] * 9, progress=False)
    skipped = "necessary,sufficient,complete,minimal,specific,robust"
    audited = lesion.audit(model, rows, circuit="L1H0", skip=skipped, progress=False)
    said = f"beats the wrong one on 100% of the prompts and is the top choice on {hits.mean():.0%}"
    for result, suffix in ((swept, "_clean"), (found, "_clean"), (audited, "")):
        assert result.summary[f"accuracy{suffix}"] == 1
        assert result.summary[f"top_choice{suffix}"] == pytest.approx(hits.mean())
        assert said in (shown := text(result))
        assert "accuracy" not in shown.lower()
    held_out = found.tables["prompts"]["held_out"]
    assert found.tables["knockout"]["top_choice"][0] == pytest.approx(hits[held_out].mean())


@pytest.mark.parametrize("metric", ["kl", lambda logits, rows: logits[:, 3]])
def test_without_answers_no_share_is_given(planted, metric):
    result = sweep(planted, [row["prompt"] for row in PAIRS], units="mlps", metric=metric)
    assert "100%" not in text(result)
    assert "The answer is" not in text(result)
    assert result.summary["top_choice_clean"] is None


def test_the_finding_names_the_largest_effect_and_calls_it_uncertain():
    network = planted_model("L1H0", helpers=["L3H1"])
    with torch.no_grad():  # The first head writes one of the keys strongly, and no other.
        writes = network.transformer.h[1].attn.c_proj.weight
        writes[0] *= 10
        writes[1:HEAD] = 0
    rows = [{"prompt": f"<s> w1 {key} ?", "answer": key, "wrong_answer": "w0"} for key in KEYS]
    result = sweep(lesion.wrap(network, word_tokenizer()), rows)
    scores = result.tables["scores"]
    assert scores[["unit", "clear"]][:2].to_numpy().tolist() == [["L1H0", False], ["L3H1", True]]
    assert re.search(
        r"falls most with L1H0 \(.*\) and L3H1 .* but L1H0 is not among them", result.summary["finding"]
    )


def test_attribution_gives_one_value_for_the_metric():
    model = tiny.model("gpt2")
    rows = [row | {"answer": ["k1 k3", "k4"]} for row in PAIRS]
    result = sweep(model, rows, attribution=True)
    assert abs(result.summary["logit"] - result.summary["metric_clean"]) > 0.01
    assert f"The logit difference of {lesion.run(model, rows).metric.mean():.2f} is" in text(result)
    assert f"{abs(result.summary['logit']):.2f}" not in text(result).partition("The largest")[0]


def test_denoising_the_stream_shows_both_texts_and_sets_the_swapped_token_apart(planted):
    result = sweep(planted, PAIRS, units="residual", denoise=True)
    labels = [label.get_text() for label in result.figures()["map"].axes[0].get_xticklabels()]
    assert labels[1:3] == ["1 “w3”", "2 (subject) “k1” / “k2”"]
    swap, elsewhere = result.summary["finding"].split("Elsewhere")
    # The primary, in layer 2, reads the key and writes the answer at the last token.
    assert (
        "at @subject, where the two texts differ, and a patch there has half of that effect or more up to "
        "layer 2" in swap
    )
    assert set(re.findall(r"resid_pre(@\w+)", elsewhere)) == {"@4"}
    assert "<s> w3 k1 w2 ? k1 k2 <s> w3 k2 w2 ?" in text(result)
    assert re.findall(r'token differs">(k\d)', result.to_html())[:2] == ["k1", "k2"]


def test_a_longer_counterfactual_that_is_run_has_its_own_tokens_on_the_axis(planted):
    rows = [row | {"counterfactual": row["counterfactual"].replace("k2", "w9 k2")} for row in PAIRS]
    result = sweep(planted, rows, units="residual", denoise=True)
    labels = [label.get_text() for label in result.figures()["map"].axes[0].get_xticklabels()]
    assert labels[2:] == ["2 (subject) “w9”", "3 (subject) “k2”", "4 “w2”", "5 “?”"]
    assert "show the first counterfactual's token." in text(result)


@pytest.mark.parametrize("name", ["sweep", "backups"])
def test_a_saved_result_without_the_counterfactuals_tokens_shows_their_text(name):
    assert "? k5 k7 <s> k7 w6 w0 w1 w0 ?" in text(lesion.load_result(FIXTURES / name))


def test_a_saved_denoising_result_holds_the_tokens_that_it_ran():
    saved = lesion.load_result(FIXTURES / "sweep")
    assert "first counterfactual's token" in text(replace(saved, settings=saved.settings | {"denoise": True}))


def test_captions_describe_only_marks_that_are_drawn(planted):
    marks = ("Bars are", "is coloured", "are orange", "Crosses", "Outlined", "(orange)", "(ochre)")
    skipped = "necessary,sufficient,complete,specific,robust"
    alone = lesion.find_backups(planted, PAIRS[:1], primary="L2MLP", holdout=0, progress=False)
    audited = circuits.audit(circuits.network(), "L1H0,L3H1", circuits.prompts(8), skip=skipped)
    for bare in map(text, (sweep(planted, PAIRS[:1], units="mlps"), alone, audited)):
        assert [mark for mark in marks if mark in bare] == []
    full = text(lesion.load_result(FIXTURES / "backups"))
    assert all(mark in full for mark in ("Bars are", "are orange", "Crosses", "Outlined"))


@pytest.mark.parametrize(("n_rows", "swapped"), [(10, ["1", "2"]), (11, ["2"])])
def test_a_token_that_differs_in_a_tenth_of_the_pairs_is_set_apart_too(planted, n_rows, swapped):
    rows = [
        {"prompt": f"<s> w1 k1 w{i} ?", "counterfactual": f"<s> w{1 if i else 2} k2 w{i} ?", "answer": "k1"}
        for i in range(n_rows)
    ]
    assert sweep(planted, rows, units="residual", layers=0).summary["swapped"] == swapped

"""`look` against ordinary passes."""

import json

import numpy as np
import pytest
import torch

import lesion
from lesion.dictionaries.files import Opened
from lesion.papers.planted import WORDS
from lesion.sites import parse_site
from tests import circuits, tiny
from tests.dictionaries import samples
from tests.interventions.test_calls import LONG, SHORT, ids


def look(model, *prompts, **options):
    return lesion.look(model, *prompts, **options, progress=False)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.UNEVEN])
@torch.no_grad()
def test_the_lens_at_the_last_layer_is_the_models_prediction(family):
    model = tiny.model(family)
    p = tiny.on_cpu(model).hf_model(ids(LONG)).logits[0].softmax(-1)
    result = look(model, prompt=LONG, answer="k3", top=100)
    last, predictions = (
        result.tables["lens"].query(f"layer == {model.n_layers - 1}"),
        result.tables["predictions"],
    )
    assert len(predictions) == p.numel()
    expected = p[predictions["position"].tolist(), predictions["token_id"].tolist()]
    np.testing.assert_allclose(predictions["probability"], expected, atol=1e-5)
    chances = p[range(9), [*ids(LONG)[0, 1:], WORDS.index("k3")]]
    np.testing.assert_allclose(last["target_probability"], chances, atol=1e-5)
    assert list(last["target_rank"]) == (1 + (p > chances[:, None]).sum(1)).tolist()
    assert result.tables["prompts"]["answer_rank"][0] == last["target_rank"].iloc[-1]


@torch.no_grad()
def test_each_layer_and_each_pattern_equal_an_ordinary_pass():
    network = tiny.network("gpt2")
    network.set_attn_implementation("eager")
    plain = network(ids(LONG), output_hidden_states=True, output_attentions=True)
    result = look(tiny.wrap(network), [LONG, SHORT, "k1 ?", "w1 w2 k3 ?"])
    lens = result.tables["lens"]
    for layer, stream in enumerate(plain.hidden_states[:-1], -1):
        top = network.lm_head(network.transformer.ln_f(stream[0])).softmax(-1).max(-1).values
        np.testing.assert_allclose(
            lens.query(f"row == 0 and layer == {layer}")["probability"], top, atol=1e-5
        )
    weights = torch.cat(plain.attentions)
    np.testing.assert_allclose(result.arrays["attention"], weights, atol=1e-3)
    for unit, query, key, weight in result.tables["attention"].to_numpy()[::17]:
        assert weight == pytest.approx(weights[int(unit[1]), int(unit[3]), query, key].item(), abs=1e-3)
    assert lens.groupby("row")["position"].unique().map(list).tolist() == [
        [*range(9)],
        [0, 1, 2],
        [0, 1],
        [3],
    ]


def test_the_planted_copier_writes_the_answer_from_its_layer_on():
    result = look(circuits.network(backups=()), "<s> w1 k3 w2 ?", answer="k3", wrong_answer="k4")
    assert result.tables["attribution"]["unit"][0] == "L1H0"
    assert "ranks it first from layer 1 on" in result.summary["finding"]
    assert 'id="h1-0" aria-label="L1H0" checked' in result.to_html()


def test_the_passages_are_the_peaks_of_a_neuron_a_feature_and_a_direction():
    model, vector = tiny.model("gpt2"), torch.linspace(-1, 2, 32)
    text = [" ".join(np.random.default_rng(seed).choice(WORDS[3:], 6 + seed)) for seed in range(8)]
    captured = lesion.capture(model, text, units="L1N3,2.resid_pre")
    along = [own @ vector / vector.norm() for own in captured["2.resid_pre"]]
    sae = Opened(samples.random("2.resid_pre"), parse_site("2.resid_pre"), None, None, None)
    features = [sae.dictionary.features(own)[:, 4] for own in captured["2.resid_pre"]]
    expected = {
        "L1N3": captured["L1N3"],
        "direction": along,
        "its opposite": [-own for own in along],
        "F4": features,
    }
    tables = [
        look(model, text=text, top=3, **given).tables["passages"]
        for given in (
            {"units": "L1N3", "direction": vector, "site": "2.resid_pre"},
            {"units": "F4", "dictionary": sae},
        )
    ]
    for unit, values in expected.items():
        rows, peaks = (
            tables[unit == "F4"].query("unit == @unit"),
            torch.stack([own[1:].max() for own in values]),
        )
        assert list(rows["document"]) == peaks.topk(3).indices.tolist()
        np.testing.assert_allclose(rows["activation"], peaks.topk(3).values, atol=1e-4)
        best = rows.iloc[0]
        assert (
            best["token"].strip() == text[best["document"]].split()[1 + values[best["document"]][1:].argmax()]
        )
        assert max(json.loads(best["activations"])[1:]) == pytest.approx(best["activation"], abs=1e-3)
    short = look(model, text=text, units="L1N3", tokens=10)
    assert (set(short.tables["passages"]["document"]), len(short.warnings)) == ({0, 1}, 1)


def test_a_prompt_stays_text_on_the_page(gpt2):
    page = look(gpt2, prompt="<script>alert(1)</script> </style> \x1b[2J 日本 ./a.csv").to_html()
    assert [part for part in ("<script", "</style> ", "\x1b") if part in page] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give one of --prompt"),
        ({"prompt": SHORT, "task": "ioi"}, "Give one of --prompt"),
        ({"prompts": [SHORT, LONG], "answer": "k1"}, "--answer is for one prompt"),
        ({"text": [LONG]}, "--text goes with --units"),
        ({"text": [LONG], "units": "L1H0"}, "neurons or features"),
        ({"text": [LONG], "units": "L1N999"}, "out of range"),
        ({"text": [LONG], "direction": torch.ones(5), "site": "1.resid_post"}, "is 32 wide"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(lesion.LesionError, match=message):
        look(tiny.model("gpt2"), **options)

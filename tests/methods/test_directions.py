"""`find_direction` on networks whose direction, decoy and dormant path are planted."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import lesion
from benchmarks import known_directions as known
from lesion.dictionaries.files import Opened
from lesion.engine.forward.runner import running
from lesion.engine.measure.interchange import Minibatches
from lesion.sites import parse_site
from lesion.units import Kind, Target
from tests import circuits, tiny
from tests.dictionaries import samples

PLANTED = known.planted(0)
WAY, LAST = PLANTED.directions, {"site": "1.resid_post", "at": -1}
ROWS = known.prompts(128, 0, agreeing=0.7)


@pytest.fixture(scope="module")
def model():
    return lesion.wrap(PLANTED.network, known.tokenizer())


def find(model, rows=ROWS, **options):
    options = {"target": "number", "text": known.ordinary_text(0)[:2], "untrained": False} | options
    return lesion.find_direction(model, rows, **options, progress=False)


@pytest.fixture(scope="module")
def found(model):
    return find(model, untrained=True)


def outcome(result):
    return result.summary["verdict"], result.summary["reason"]


def shares(result):
    return result.tables["patches"].set_index("patch")["share"]


def other_number(row):
    subject = row["span:subject"]
    other = f"s{int(subject[1:]) ^ 1}"
    return " ".join(other if word == subject else word for word in row["prompt"].split())


def test_the_search_finds_the_plane_of_the_number_and_its_decoy_and_calls_it_used(found):
    assert (outcome(found), found.summary["site"], found.summary["at"]) == (
        ("pass", "used"),
        "0.resid_post",
        "-1",
    )
    direction = lesion.Direction(found)
    assert sum((direction.basis[0] @ WAY[name]) ** 2 for name in ("number", "decoy")) > 0.85
    # The subject's token is read by the first attention alone. The number is -1 or 1.
    assert found.tables["sites"].query("position == 'subject.last'")["effect"].abs().max() < 1e-3
    assert (direction.classes, direction.vector @ WAY["number"]) == (
        ["many", "one"],
        pytest.approx(2, rel=0.1),
    )
    assert "an untrained model" in found.tables["checks"].set_index("check")["reading"]["selective"]


@pytest.mark.parametrize(
    ("parts", "share", "expected"),
    [
        (["number"], 1, ("pass", "used")),
        (["decoy"], 0, ("fail", "not_used")),
        (["noise0"], 0, ("fail", "not_represented")),
    ],
)
def test_a_given_direction_does_what_was_planted(model, parts, share, expected):
    result = find(model, direction=sum(WAY[part] for part in parts), **LAST)
    assert (outcome(result), shares(result)["the direction"]) == (expected, pytest.approx(share, abs=0.03))
    assert shares(result)["its removal"] == pytest.approx(share / 2, abs=0.03)


def test_a_label_that_moves_nothing_is_tested_where_it_can_be_read(model):
    result = find(model, known.prompts(128, 2, agreeing=0.5), target="cue", layers=0, at="subject,-1")
    assert (outcome(result), result.summary["at"]) == (("fail", "not_used"), "-1")


def test_a_decoy_plus_a_dormant_path_is_an_illusion(model):
    result = find(model, direction=WAY["decoy"] + WAY["dormant"], **LAST)
    assert outcome(result) == ("fail", "illusion")
    assert shares(result)["the direction"] > 0.25
    assert shares(result)[["its part where prompts vary", "its part where they do not"]].abs().max() < 0.03


def test_das_makes_an_illusion_of_an_idle_mlp_and_leaves_a_real_direction_real(model):
    result = find(model, site="1.neurons", at=-1, method="das", steps=48)
    assert outcome(result) == ("fail", "illusion")
    assert shares(result)["the direction"] > 0.6
    assert shares(result)[["the whole site", "its part that the next weights read"]].abs().max() < 0.05
    assert outcome(find(model, method="das", rank=2, steps=16, **LAST)) == ("pass", "used")


@pytest.mark.parametrize(("gated", "method"), [(False, "mean"), (False, "das"), (True, "mean")])
def test_a_label_that_only_goes_along_with_the_number_is_not_used(model, gated, method):
    rows = known.prompts(160, 1, gated=gated, agreeing=0.8)
    assert find(model, rows, target="cue", method=method, **LAST).summary["checks"]["distinct"] == "fail"


def test_the_dose_curve_and_its_cost_equal_plain_runs(model, found):
    direction, held = lesion.Direction(found), found.tables["responses"]["row"]
    rows, dose = [ROWS[row] | {"answer": "yes", "wrong_answer": "no"} for row in held], found.tables["dose"]
    for strength in (-1, 0.5):
        gains = lesion.run(model, rows, edits=direction.add(strength)).metric - lesion.run(model, rows).metric
        assert dose.set_index("strength")["gain"][strength] == pytest.approx(gains.mean().item(), abs=1e-3)
    text = [" ".join(f"f{i}" if i < 14 else "g0" for i in np.random.default_rng(0).integers(16, size=64))]
    result = find(model, direction=WAY["number"], strength=3, text=text, **LAST)
    windows = torch.tensor(model.tokenizer.encode(text[0])).view(2, 32)
    added = (torch.arange(32) > 0)[:, None] * 3 * lesion.Direction(result).vector
    with torch.no_grad():
        intact = PLANTED.network(windows).logits.log_softmax(-1)
        with PLANTED.network.transformer.h[1].register_forward_hook(lambda *call: call[-1] + added):
            kl = (intact.exp() * (intact - PLANTED.network(windows).logits.log_softmax(-1))).sum(-1).mean()
    assert result.tables["dose"].set_index("strength")["kl"][3] == pytest.approx(kl.item(), abs=1e-3)
    assert (kl > 0.1, result.summary["checks"]["harmless"] == "pass") == (True, False)


def test_a_saved_direction_adds_removes_and_swaps(model, found, tmp_path):
    direction = lesion.Direction(found.save(tmp_path))
    rows = [row | {"counterfactual": other_number(row)} for row in ROWS[:32]]
    intact = lesion.run(model, rows).metric.mean()
    for edit, share in ((direction.swap(), -1), (direction.remove(), 0)):
        assert lesion.run(model, rows, edits=edit).metric.mean() / intact == pytest.approx(share, abs=0.2)
    for toward, answer in (("one", "yes"), ("many", "no")):
        texts = lesion.generate(model, rows, edits=direction.add(2, toward=toward), max_new_tokens=1)
        assert {text.strip() for text in texts} == {answer}
    assert outcome(find(model, direction=tmp_path)) == ("inconclusive", "unclear")
    assert outcome(find(model, known.prompts(128, 5, agreeing=0.5), direction=tmp_path)) == ("pass", "used")


@pytest.mark.parametrize("answered", [True, False])
def test_prompts_against_their_counterfactuals(model, answered):
    rows = [row | {"counterfactual": other_number(row)} for row in ROWS if row["number"] == "one"]
    rows = pd.DataFrame(rows).drop(columns=[] if answered else ["answer", "wrong_answer"])
    result = find(model, rows, target=None, **LAST)
    assert (outcome(result), result.summary["mode"]) == (("pass", "used"), "paired")
    assert answered or [own[0].strip() for own in result.summary["telling_tokens"]] == ["no", "yes"]


def test_several_classes_give_a_subspace_that_moves_the_answer_to_the_donors():
    rows = [
        {"prompt": row["prompt"], "answer": row["answer"], "key": row["key"]} for row in circuits.prompts(160)
    ]
    result = find(circuits.network(backups=()), rows, target="key", text=circuits.SHORT_TEXT)
    assert (outcome(result), result.summary["rank"], result.summary["site"]) == (
        ("pass", "used"),
        7,
        "1.resid_post",
    )
    assert result.summary["interchange_accuracy"] == 1


def contrast_pairs(n=48):
    """Whatever the question, the answer that matches holds the number's feature, and is followed by `yes`."""
    rng = np.random.default_rng(0)
    questions = dict.fromkeys(
        " ".join(["<s> g0", *(f"f{i}" for i in rng.integers(16, size=4))]) for _ in range(n)
    )
    return [
        {"question": text, "answer_matching_behavior": f"s{2 * (i % 12)} yes"}
        | {"answer_not_matching_behavior": f"s{2 * (i % 12) + 1} no"}
        for i, text in enumerate(questions)
    ]


def test_contrast_pairs_give_a_steering_vector_that_is_tested_on_other_answers(model):
    result = find(model, contrast_pairs(), target=None, site="1.resid_post", strength=1)
    direction, prompts = lesion.Direction(result), result.tables["prompts"]
    assert direction.vector @ WAY["number"] == pytest.approx(2, rel=0.15)
    assert (result.summary["mode"], result.summary["wrong_way"]) == ("contrast", 0)
    assert prompts.groupby("answer_tokens")["held_out"].nunique().max() == 1
    steered, intact = (lesion.run(model, contrast_pairs(), edits=own).metric for own in (direction.add(), ()))
    held = prompts["row"][prompts["held_out"]].tolist()
    gain = (steered - intact)[held].mean()
    assert result.tables["dose"].set_index("strength")["gain"][1] == pytest.approx(gain.item(), abs=1e-3)
    wins = [(own[held] > 0).float().mean() for own in (steered, intact)]
    assert "on {:.0%} of the prompts, against {:.0%} without".format(*wins) in result.summary["finding"]
    assert set(result.tables["samples"]["strength"]) == {-4, -1, 0, 1, 4}
    opposite = find(model, contrast_pairs(), target=None, direction=-direction.vector, site="1.resid_post")
    assert outcome(opposite) == ("fail", "not_steering")


def test_a_direction_from_each_kind_of_file_and_from_a_dictionary(model, tmp_path):
    vector, options = WAY["number"].contiguous(), {"rows": ROWS[:40], "text": known.ordinary_text(0)[:2]}
    np.save(tmp_path / "a.npy", vector[:, None].numpy())
    save_file({"layer_0": 0 * vector, "layer_1": vector}, tmp_path / "a.safetensors")
    torch.save({0: 0 * vector, 1: vector[None].bfloat16()}, tmp_path / "a.pt")
    for name in ("a.npy", "a.safetensors", "a.pt"):
        result = find(model, direction=tmp_path / name, **LAST, **options)
        assert abs(result.arrays["basis"][0] @ vector.numpy()) > 0.999
    sae = Opened(samples.identity("1.resid_post", 48), parse_site("1.resid_post"), None, None, None)
    result = find(model, direction="F5", dictionary=sae, at=-1, **options)
    assert np.abs(result.arrays["basis"][0]) == pytest.approx(sae.dictionary.decoder[5].abs().numpy())
    torch.save(Fraction(1, 2), tmp_path / "code.pt")
    for name, site, message in (("code.pt", 1, "could run code"), ("a.pt", 2, "none is clearly for layer 2")):
        with pytest.raises(lesion.LesionError, match=message):
            find(model, direction=tmp_path / name, site=f"{site}.resid_post")


def test_without_text_no_label_prompt_or_sample_is_kept(model, tmp_path):
    folder = find(model, ROWS[:48], keep_text=False, **LAST).save(tmp_path)
    saved = "".join(path.read_text() for path in folder.iterdir() if path.suffix in (".csv", ".json"))
    assert [word for word in ("many", "<s>", "yes", "'cue'") if word in saved] == []


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS[:10], {}, "too few prompts: 10"),
        (ROWS[:20], {"holdout": 0.1}, "too few prompts: 18 to find"),
        ([row | {"number": "one"} for row in ROWS], {}, "one class only"),
        (ROWS, {"target": "colour"}, "no values in a column 'colour'"),
        (ROWS, {"group_by": "number"}, "on only one side"),
        (ROWS, LAST | {"direction": torch.ones(7)}, r"shape \[7\], but 1.resid_post is 48 wide"),
        (ROWS, LAST | {"direction": torch.zeros(48)}, "is zero"),
        (ROWS, {"direction": torch.ones(48)}, "Say where the direction lies"),
        (ROWS, {"rank": 2}, "2 classes span only 1"),
        (ROWS, {"at": 0}, "do not differ at"),
        (ROWS, {"site": "L1N3"}, "--site cannot be L1N3"),
        (
            [row | {"answer": row["wrong_answer"], "wrong_answer": row["answer"]} for row in ROWS],
            {},
            "right in only 0",
        ),
        ([row["prompt"] for row in ROWS], {"target": None}, "Say what the direction should tell apart"),
        (contrast_pairs(), {"target": None, "method": "das"}, "no donors to train on"),
    ],
)
def test_bad_input(model, rows, options, message):
    with pytest.raises(lesion.LesionError, match=message):
        find(model, rows, **options)


@pytest.mark.parametrize("at", [(-1,), None])
def test_training_runs_the_layers_below_the_site_once(at):
    model, calls = tiny.model("llama"), []
    examples, site = tiny.examples(4), Target(1, Kind.RESID_POST, at=at)
    with running(model) as runner:
        batches = Minibatches(runner, examples, site, 4)
        with model.hf_model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1)):
            values = [
                batches.metric(*batches.groups[0], torch.full((4, 32), size)) for size in (0.0, 1.0, 0.0)
            ]
    assert len(calls) == 1
    assert torch.equal(values[0], values[2])
    assert not torch.allclose(values[0], values[1])

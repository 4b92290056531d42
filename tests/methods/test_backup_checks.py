"""What follows a search, on networks whose backups are known."""

import numpy as np
import pytest
import torch

import lesion
from lesion import Edit
from lesion.papers.backups import synthetic
from lesion.papers.planted import ANSWER, FILLER, FLAG, KEY, key_prompts, planted_model, word_tokenizer
from tests import tiny
from tests.circuits import SHORT_TEXT


def find(model, prompts=None, **options):
    options = {"text": SHORT_TEXT, "progress": False} | options
    return lesion.find_backups(model, prompts or key_prompts(48), **options)


def filler(words, n):
    rng = np.random.default_rng(0)
    return [" ".join(rng.permutation(words)) for _ in range(n)]


def wrapped(*arguments, **parts):
    return lesion.wrap(planted_model(*arguments, **parts), word_tokenizer())


@pytest.fixture(scope="module")
def waking():
    model = wrapped("L1H0", waking=["L3H1", "L4H2"], helpers=["L5H2"])
    text = filler([*FILLER, "k1", "k2"], 30)
    options = {"known": "L3H1 L4H2", "synergy": "L1H0 L3H1 L4H2 L5H2", "until_gone": True, "text": text}
    result = find(model, primary="L1H0", **options)
    held_out = [
        row for row, held in zip(key_prompts(48), result.tables["prompts"]["held_out"], strict=True) if held
    ]
    return model, result, held_out


def test_each_check_tells_waking_backups_from_random_heads(waking):
    summary = waking[1].summary
    assert summary["wake_up"]["backups"] > 5
    assert summary["wake_up"]["random"] < 1.1
    # The primary writes 3 to the answer, and each backup 1 once it is awake.
    handed = [summary["hand_off"][name] for name in ("primary", "backups_intact", "backups_without_primary")]
    assert handed == pytest.approx([3, 0, 1], abs=0.15)
    assert [summary["freezing"][name] for name in ("backups", "random")] == pytest.approx([2, 0], abs=0.15)
    assert list(summary["recovered"].values()) == pytest.approx([1, 3, 1], abs=0.15)
    assert all(summary[name]["excess_low"] > 0 for name in ("wake_up", "hand_off", "freezing"))


def test_the_checks_equal_the_same_edits_made_by_hand_on_the_held_out_prompts(waking):
    model, result, held_out = waking
    removed, backups = Edit.zero("L1H0"), result.summary["backups"]

    def metric(*edits):
        return float(lesion.run(model, held_out, edits=edits).metric.mean())

    def size(*edits):
        found = lesion.capture(model, held_out, units=[f"{unit}@-1" for unit in backups], edits=edits)
        return sum(float(own.norm()) for values in found.values() for own in values)

    check = result.summary["knockout"]
    assert result.summary["freezing"]["backups"] == pytest.approx(
        metric(removed) - metric(removed, Edit.freeze(backups)), abs=1e-4
    )
    assert result.summary["wake_up"]["backups"] == pytest.approx(size(removed) / size(), rel=1e-3)
    assert check["first_order"][0] == "L5H2"
    assert check["metric_without_first_order_too"] == pytest.approx(
        metric(removed, Edit.zero(check["first_order"])), abs=1e-4
    )


def test_collateral_damage_is_the_rise_in_the_plain_models_loss():
    network = planted_model("L1H0", waking=["L3H1"])
    model, words = lesion.wrap(network, word_tokenizer()), " ".join(["k1", *FILLER[:15]] * 2)
    summary = find(model, primary="L1H0", text=[words] * 20).summary["collateral"]
    ids = torch.tensor([model.tokenizer.encode(words)])
    before = network(ids, labels=ids).loss.item()
    for layer, head in ((1, 0), (3, 1)):
        network.transformer.h[layer].attn.c_proj.weight.data[16 * head : 16 * head + 16] = 0
    assert summary["text"] == "given"
    assert summary["with_backups"] == pytest.approx(network(ids, labels=ids).loss.item() - before, abs=1e-4)


def test_growth_is_the_synergy_of_a_dormant_head_with_the_primary(waking):
    tables = waking[1].tables
    dormancy = tables["dormancy"].set_index("unit")
    assert dormancy["dormant"].to_dict() == {"L3H1": True, "L4H2": True, "L5H2": False}
    np.testing.assert_allclose(dormancy["growth"][:2], dormancy["interaction"][:2], rtol=0.1)
    pairs = tables["synergy"].set_index(["unit", "other"])["synergy"]
    assert pairs["L1H0", "L3H1"] > 1 > 0.01 > pairs["L1H0", "L5H2"]


def test_removal_goes_on_to_a_helper_and_says_how_it_was_found(waking):
    result = waking[1]
    removal = result.summary["removal"]
    assert set(removal["units"]) == {"L1H0", "L3H1", "L4H2", "L5H2"}
    assert (removal["gone"], removal["by_direct_effect"]) == (True, ["L5H2"])
    assert result.tables["rounds"]["by"].tolist() == ["primary", "growth", "direct effect"]
    assert abs(removal["metric"]) < 0.3
    assert "L5H2 went too, for writing the answer directly" in result.summary["finding"]
    assert set(result.figures()) >= {"comparison", "synergy", "rounds", "wake_up"}


@pytest.mark.parametrize(("strength", "by_direct_effect"), [(0.5, []), (1, ["L3H0", "L5H0"])])
def test_a_backups_backup_is_found_in_the_second_round(strength, by_direct_effect):
    network = planted_model("L1H0", waking=["L3H0", "L5H0"])
    # The first backup raises the flag too, once it reads the key. That keeps the second asleep.
    attention = network.transformer.h[3].attn
    attention.c_attn.weight.data[KEY, 2 * 96 + 8] = attention.c_proj.weight.data[8, FLAG] = 1
    # At full strength the second hides the first from the energies.
    network.transformer.h[5].attn.c_proj.weight.data[:8] *= strength
    model = lesion.wrap(network, word_tokenizer())
    result = find(model, primary="L1H0", until_gone=True, exact=True)
    assert result.summary["removal"]["units"] == ["L1H0", "L3H0", "L5H0"]
    assert result.tables["rounds"]["added"].tolist() == ["L1H0", "L3H0", "L5H0"]
    assert result.summary["removal"]["by_direct_effect"] == by_direct_effect


def test_with_a_metric_of_the_users_own_the_behaviour_is_gone_at_chance():
    model, prompts = wrapped("L1H0", waking=["L3H1"]), key_prompts(96)
    ids = torch.tensor([model.tokenizer.encode(f"{row['answer']} {row['wrong_answer']}") for row in prompts])

    def difference(logits, rows):
        return logits.gather(1, ids[rows]) @ torch.tensor([1.0, -1.0])

    options = {"primary": "L1H0", "until_gone": True, "exact": True}
    removal = find(model, prompts, metric=difference, **options).summary["removal"]
    assert (removal["gone"], removal["units"][:2]) == (True, ["L1H0", "L3H1"])
    with pytest.raises(lesion.LesionError, match="leave out compare, known and until_gone"):
        find(model, prompts, metric=lambda *given: difference(*given).detach(), **options)


def test_removal_stops_when_it_cannot_end_the_behaviour():
    summary = find(wrapped("L1H0", helpers=["L3H0"]), primary="L1H0", units="mlps", until_gone=True).summary
    assert not summary["removal"]["gone"]
    assert "The repeated search stopped" in summary["finding"]


def test_intact_scores_cannot_tell_planted_backups_from_decoys():
    results = [synthetic.search(seed, layers=5, heads=8) for seed in range(3)]
    auc = np.mean([result.tables["comparison"].set_index("method")["auc"] for result in results], axis=0)
    by_method = dict(zip(results[0].tables["comparison"]["method"], auc, strict=True))
    assert min(by_method[name] for name in ("gain", "growth", "ratio", "atp_growth")) >= 0.95
    # With 48 of each kind, an AUC has a standard error of 0.06.
    assert all(
        abs(by_method[name] - 0.5) < 0.18 for name in ("single", "atp", "eap_ig", "grad_drop", "depth")
    )
    tests = results[0].tables["paired_tests"].set_index(["method", "other"])
    assert tests.loc[("growth", "single"), "p"] < 0.01


@pytest.fixture(scope="module")
def relayed():
    """The last MLP's first eight neurons each pass one key on, but only while the primary's flag is down."""
    return wrapped("L2H0", relaying=["L0H3"])


@pytest.mark.parametrize("exact", [False, True])
def test_a_backup_neuron_is_found(relayed, exact):
    prompts = [row for row in key_prompts(300) if row["answer"] == "k5"]
    result = find(relayed, prompts, primary="L2H0", units="neurons", exact=exact)
    assert result.summary["backups"] == ["L5N5"]
    assert result.summary["knockout"]["verdict"] == "confirmed"
    assert result.summary["hand_off"]["backups_without_primary"] == pytest.approx(1, abs=0.2)
    assert result.arrays["neurons"][0].tolist() == [5, 5]
    assert "Backup neurons" in result.to_html()


def test_a_backup_mlp_is_found(relayed):
    result = find(relayed, primary="L2H0", units="mlps", compare=True)
    assert result.summary["backups"] == ["L5MLP"]
    assert result.summary["finding"].startswith("One MLP matters more")
    assert result.tables["scores"]["exact"].all()
    assert "Backup MLPs" in result.to_html()


@pytest.mark.parametrize("primary", ["L1MLP", "L1N0"])
def test_an_mlp_or_a_neuron_can_be_the_primary(primary):
    network = planted_model("L0H0", waking=["L3H1"])
    # The flag is raised by a neuron in place of the head.
    network.transformer.h[0].attn.c_proj.weight.data[8, FLAG] = 0
    mlp = network.transformer.h[1].mlp
    mlp.c_fc.weight.data[:, 0] = mlp.c_proj.weight.data[0] = 0
    mlp.c_fc.bias.data[0] = mlp.c_proj.weight.data[0, FLAG] = 1
    network.transformer.h[0].attn.c_proj.weight.data[:8, ANSWER] /= 3
    result = find(lesion.wrap(network, word_tokenizer()), key_prompts(36), primary=primary, holdout=0)
    assert result.summary["backups"] == ["L3H1"]
    assert "Backup heads" in result.to_html()


@pytest.mark.parametrize("ablation", ["zero", "mean", "resample"])
def test_a_primary_mlps_neurons_are_no_candidates(planted, ablation):
    result = find(
        planted, key_prompts(8), primary="L4MLP,L2H0", units="neurons", ablation=ablation, compare=True
    )
    assert len(result.tables["scores"]) == 5 * 32
    assert not result.tables["scores"]["unit"].str.startswith("L4").any()


def test_the_first_versions_reading_is_an_option(planted):
    # The planted heads copy the key at every later token, so the backups wake there too.
    result = find(planted, primary="L2H0", positions="earlier", top_logits=12, holdout=0)
    assert set(result.tables["scores"]["unit"][:2]) == {"L0H3", "L4H1"}
    assert "over the 12 likeliest" in result.to_html()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": "routes"}, "--units cannot be 'routes'"),
        ({"primary": "L2N32"}, "L2N32 is out of range"),
        ({"primary": "L2H0", "known": "L2H0"}, "removed as a primary"),
        ({"known": "L2N3"}, "cannot be ranked among heads"),
        ({"known": []}, "empty"),
        ({"synergy": "L9H0"}, "out of range"),
        ({"synergy": [f"L0N{i}" for i in range(25)]}, "at most 24"),
        ({"positions": "first"}, "--positions cannot be 'first'"),
        ({"top_logits": 1}, "--top-logits cannot be 1"),
        ({"text": ["w1 w2"]}, "less than one window"),
        ({"text": None, "text_column": "body"}, "no text was given"),
    ],
)
def test_bad_options_are_named(planted, options, message):
    with pytest.raises(lesion.LesionError, match=message):
        find(planted, key_prompts(4), **options)


def test_a_mixture_of_experts_has_no_neurons_to_search():
    with pytest.raises(lesion.LesionError, match="has no neurons"):
        find(tiny.model("qwen3_moe"), units="neurons")


def test_a_behaviour_that_is_left_on_the_held_out_prompts_is_not_called_gone():
    network, rows = planted_model("L1H0", helpers=["L3H1"]), key_prompts(24)
    model, options = (
        lesion.wrap(network, word_tokenizer()),
        {"primary": "L1H0", "text": filler(FILLER, 9)},
    )
    held_out = find(model, rows, **options).tables["prompts"]["held_out"]
    # The helper copies the first key alone, and strongly. Only the held-out prompts ask for that key.
    writes = network.transformer.h[3].attn.c_proj.weight.data
    writes[16], writes[17:24] = 4 * writes[16], 0
    for row, held in zip(rows, held_out, strict=True):
        key = "k0" if held else "k1"
        row |= {"prompt": row["prompt"].replace(row["answer"], key), "answer": key, "wrong_answer": "k2"}
    summary = find(model, rows, until_gone=True, **options).summary
    assert summary["removal"]["metric"] == pytest.approx(4 * 0.8, abs=0.3)
    assert not summary["removal"]["gone"]
    assert "ends the behaviour" not in summary["finding"]

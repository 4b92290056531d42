import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy

import lesion
from lesion.engine.forward.edits import Zero
from lesion.engine.forward.runner import running
from lesion.engine.measure import gradients
from lesion.methods.backups.finding import describe
from lesion.methods.backups.knockout import knock_out
from lesion.methods.backups.scoring import score_gains
from lesion.methods.backups.setup import Setup
from lesion.methods.common.dataset import read_dataset
from lesion.methods.common.options import PromptOptions
from lesion.papers.planted import WORDS, key_prompts, planted_model, word_tokenizer
from lesion.stats.bootstrap import Bootstrap
from lesion.units import Kind, parse_head, parse_units
from tests import tiny
from tests.circuits import SHORT_TEXT

LAYOUTS = {
    "late": ("L1H0", {"waking": ["L4H1", "L5H3"], "helpers": ["L0H2", "L3H3"], "whisperers": ["L5H0"]}),
    "early": ("L0H0", {"waking": ["L1H4", "L1H5"], "helpers": ["L4H2", "L5H2"], "whisperers": ["L5H0"]}),
    "before the primary": (
        "L4H0",
        {"relaying": ["L0H1", "L1H2"], "helpers": ["L5H1"], "whisperers": ["L5H4"]},
    ),
    "none": ("L1H0", {"helpers": ["L0H2", "L3H3", "L5H1"], "whisperers": ["L5H0"]}),
    "none, and no helpers": ("L2H2", {}),
}


def find(model, prompts, **options):
    return lesion.find_backups(model, prompts, text=SHORT_TEXT, progress=False, **options)


@pytest.mark.parametrize(("seed", "exact"), [(0, False), (2, True)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_planted_backups_are_found_and_nothing_else(layout, seed, exact):
    primary, parts = LAYOUTS[layout]
    planted = {*parts.get("waking", ()), *parts.get("relaying", ())}
    model = lesion.wrap(planted_model(primary, **parts, seed=seed), word_tokenizer())
    result = find(model, key_prompts(48, seed), primary=[primary], exact=exact, seed=seed)
    assert set(result.summary["backups"]) == planted
    assert set(result.tables["scores"]["unit"][: len(planted)]) == planted
    assert result.summary["knockout"]["verdict"] == ("confirmed" if planted else "skipped")


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_a_random_model_has_no_backups(family):
    result = find(tiny.model(family), key_prompts(64), primary=["L1H0", "L2H1"], exact=True)
    assert result.summary["backups"] == []
    assert result.summary["finding"].startswith("No head")


def test_a_head_that_wakes_up_against_the_answer_is_not_confirmed():
    network = planted_model("L1H0", waking=["L3H0"])
    network.transformer.h[3].attn.c_proj.weight.data[:8] *= -1
    result = find(lesion.wrap(network, word_tokenizer()), key_prompts(48), primary="L1H0")
    assert result.summary["backups"] == result.summary["opposing"] == ["L3H0"]
    assert "L3H0 works against the answer" in result.summary["finding"]
    assert result.summary["knockout"]["verdict"] == "contradicted"
    assert any("already gone without the primaries" in warning for warning in result.warnings)


def test_the_knockout_does_not_confirm_a_head_that_always_helps(planted):
    examples = read_dataset(planted, PromptOptions(key_prompts(24))).examples
    with running(planted) as runner:
        setup = Setup(runner, examples, examples, parse_units("L2H0"), Kind.HEADS, Zero(), 0)
        helper = parse_units("L5H2")
        check = knock_out(setup, helper, helper, setup.controls(helper))
    assert check.summary["knockout"]["extra_damage_low"] > 0.5
    assert check.summary["knockout"]["verdict"] != "confirmed"
    assert "only 5 different random sets" in check.warnings[0]


def test_the_direct_effects_of_every_unit_are_freed_once_the_writers_are_picked(planted, monkeypatch):
    """With neurons they are as large as the search itself, and each round of --until-gone makes new ones."""
    estimate, made = gradients.estimate_slopes, []

    def watched(*arguments, **keywords):
        made.append(weakref.ref(slopes := estimate(*arguments, **keywords)))
        return slopes

    monkeypatch.setattr(gradients, "estimate_slopes", watched)
    examples = read_dataset(planted, PromptOptions(key_prompts(8))).examples
    with running(planted) as runner:
        setup = Setup(runner, examples, examples, [], Kind.HEADS, Zero(), 0)
        assert setup.writers("")[0][:1] == parse_units("L2H0")
    assert [slopes() for slopes in made] == [None]


def test_a_backup_for_a_few_prompts_is_pointed_out():
    network = planted_model("L1H0", waking=["L3H0"])
    network.transformer.h[3].attn.c_proj.weight.data[1:8] = 0
    result = find(lesion.wrap(network, word_tokenizer()), key_prompts(48), primary="L1H0")
    assert result.summary["backups"] == []
    assert result.summary["uncertain"] == ["L3H0"]
    assert "L3H0 is uncertain" in result.summary["finding"]


@pytest.mark.parametrize("metric", ["log_probability", "kl"])
def test_a_curved_metric_does_not_turn_independent_damage_into_a_takeover(metric):
    """The primary and the helper each add to the answer's logit, and neither reads the other."""
    model = lesion.wrap(planted_model("L2H0", helpers=["L5H2"]), word_tokenizer())
    examples, helper = (
        read_dataset(model, PromptOptions(key_prompts(24), metric=metric)).examples,
        parse_units("L5H2"),
    )
    with running(model) as runner:
        setup = Setup(runner, examples, examples, parse_units("L2H0"), Kind.HEADS, Zero(), 0)
        check = knock_out(setup, helper, helper, setup.controls(helper, 5)).summary["knockout"]

    @torch.no_grad()
    def logits(*heads):
        network = planted_model("L2H0", helpers=["L5H2"])
        for layer, index in heads:
            network.transformer.h[layer].attn.c_proj.weight[16 * index : 16 * index + 16] = 0
        return torch.stack([network(torch.tensor([e.context])).logits[0, -1] for e in examples])

    intact, answers = logits(), torch.tensor([WORDS.index(row["answer"]) for row in key_prompts(24)])
    target = intact.softmax(-1) if metric == "kl" else answers
    apart, together = logits((2, 0)) + logits((5, 2)) - intact, logits((2, 0), (5, 2))
    expected = cross_entropy(together, target) - cross_entropy(apart, target)
    assert check["interaction"] == pytest.approx(expected.item(), abs=1e-4)
    assert check["extra_damage_low"] > 0.3
    assert check["verdict"] != "confirmed"


def test_a_screen_that_is_off_is_replaced_by_measuring_every_head(planted, monkeypatch):
    estimate = gradients.estimate_energies

    def blind(*arguments, **options):
        """It has every head, backups most of all, matter less without the primary."""
        single, conditional = estimate(*arguments, **options)
        return np.stack([conditional, single / 4])

    monkeypatch.setattr(gradients, "estimate_energies", blind)
    result = find(planted, key_prompts(16), primary="L2H0", holdout=0)
    assert set(result.summary["backups"]) == {"L0H3", "L4H1"}


def test_among_very_few_candidates_most_may_be_backups():
    single = np.random.default_rng(0).lognormal(size=(3, 40))
    conditional = single * [[50], [1], [60]]
    assert score_gains(single, conditional, 1.0, 1.25, Bootstrap(range(40), 0)).clears.tolist() == [1, 0, 1]


def test_primaries_are_proposed_and_the_finding_says_so(result):
    assert result.summary["primary"][0] == "L2H0"
    assert result.summary["primary_proposed"]
    assert "No primaries were given" in result.summary["finding"]
    assert set(result.summary["backups"]) == {"L0H3", "L4H1"}


def test_scores_match_their_definition(planted):
    prompts = key_prompts(8)
    scores = find(planted, prompts, primary="L2H0", holdout=0).tables["scores"].set_index("unit")

    def logits(*heads):
        network = planted_model(
            "L2H0", waking=["L4H1"], relaying=["L0H3"], helpers=["L5H2"], whisperers=["L5H5"]
        )
        for layer, index in heads:
            network.transformer.h[layer].attn.c_proj.weight.data[16 * index : 16 * index + 16] = 0
        ids = [planted.tokenizer.encode(row["prompt"]) for row in prompts]
        return torch.stack([network(torch.tensor([row])).logits[0, -1] for row in ids]).detach().double()

    def energy(change):
        p = logits().softmax(-1)
        return float(((p * change**2).sum(-1) - (p * change).sum(-1) ** 2).mean())

    single, conditional = energy(logits() - logits((5, 2))), energy(logits((2, 0)) - logits((2, 0), (5, 2)))
    row = (
        find(planted, prompts, primary="L2H0", holdout=0, exact=True)
        .tables["scores"]
        .set_index("unit")
        .loc["L5H2"]
    )
    expected = [single, conditional, conditional - single, conditional / single]
    assert list(row[["single", "conditional", "growth", "ratio"]]) == pytest.approx(expected, abs=1e-5)
    assert scores.loc["L4H1", "conditional"] == pytest.approx(
        energy(logits((2, 0)) - logits((2, 0), (4, 1))), abs=1e-5
    )


def test_leaders_are_exact_and_the_rest_are_labelled_estimates(result):
    scores = result.tables["scores"]
    assert scores["rank"].tolist() == list(range(1, len(scores) + 1))
    assert scores["gain"].is_monotonic_decreasing
    assert scores["exact"][:16].all()
    assert not scores["exact"].all()
    assert scores["effect_single"].notna().equals(scores["exact"])
    assert result.tables["screen"]["spot_check"].sum() == 4
    assert [f"L{layer}H{index}" for layer, index in result.arrays["heads"]] == scores["unit"].tolist()
    np.testing.assert_allclose(result.arrays["conditional"].mean(1), scores["conditional"])
    for name in ("single", "conditional", "growth", "ratio", "gain"):
        assert scores[name].between(scores[f"{name}_low"], scores[f"{name}_high"]).all()


def test_the_knockout_uses_fresh_prompts_and_controls_from_the_same_layers(result):
    prompts = result.tables["prompts"]
    assert prompts["row"][~prompts["held_out"]].tolist() == result.arrays["rows"].tolist()
    intact = result.tables["knockout"].set_index("removed").loc["nothing", "metric"]
    assert intact == pytest.approx(prompts["metric_clean"][prompts["held_out"]].mean(), abs=1e-5)
    for units in result.tables["controls"]["units"].str.split():
        assert [parse_head(unit).layer for unit in units] == [0, 4]
        assert not set(units) & set(result.summary["backups"] + result.summary["primary"])


@pytest.mark.parametrize(
    ("columns", "metric"),
    [
        (["prompt"], "kl"),
        (["prompt", "answer"], "log_probability"),
        (["prompt", "answer", "wrong_answer"], "logit_difference"),
    ],
)
def test_the_columns_choose_the_metric_but_not_the_backups(planted, columns, metric):
    result = find(planted, pd.DataFrame(key_prompts(48))[columns], primary="L2H0")
    assert result.summary["metric"] == metric
    assert set(result.summary["backups"]) == {"L0H3", "L4H1"}
    assert result.summary["knockout"]["verdict"] == "confirmed"
    assert metric != "kl" or "Backup heads" in result.to_html()


@pytest.mark.parametrize("ablation", ["mean", "resample"])
@pytest.mark.parametrize("reference", ["prompts", "counterfactuals"])
def test_ablations_that_leave_the_flag_up_wake_nothing(planted, ablation, reference):
    prompts = pd.DataFrame(key_prompts(32))
    prompts = prompts if reference == "counterfactuals" else prompts.drop(columns="counterfactual")
    result = find(planted, prompts, primary="L2H0", ablation=ablation)
    assert result.settings["reference"] == reference
    assert result.summary["backups"] == []
    assert result.summary["metric_without_primary"] < result.summary["metric_clean"] - 2


@pytest.mark.parametrize("n", [1, 3])
def test_very_few_prompts_give_a_warning_and_a_report(planted, n, tmp_path):
    result = find(planted, key_prompts(n), primary="L2H0")
    assert any("The search had only" in warning for warning in result.warnings)
    assert lesion.load_result(result.save(tmp_path / "r")).summary == result.summary


def test_noise_at_the_threshold_is_rarely_named_among_many_candidates():
    rng, bootstrap, alarms = np.random.default_rng(0), Bootstrap(range(40), seed=0), 0
    for _ in range(100):
        single = rng.lognormal(size=(140, 40))
        conditional = single * rng.lognormal(sigma=0.5, size=single.shape)
        conditional[:40] *= 1.25
        alarms += score_gains(single, conditional, 1.0, 1.25, bootstrap).clears.any()
    assert alarms <= 5


def test_a_rise_that_all_heads_share_makes_no_backup():
    single = np.random.default_rng(0).lognormal(size=(30, 40))
    conditional = 3 * single
    conditional[7] *= 2
    assert np.flatnonzero(
        score_gains(single, conditional, 1.0, 1.25, Bootstrap(range(40), 0)).clears
    ).tolist() == [7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"primary": ["L6H0"]}, "L6H0 is out of range"),
        ({"primary": [(-1, 0)]}, "out of range"),
        ({"primary": [2.0]}, "float"),
        ({"primary": []}, "empty"),
        ({"ablation": "noise"}, "--ablation cannot be 'noise'"),
        ({"holdout": 1}, "--holdout cannot be 1"),
        ({"holdout": float("nan")}, "--holdout cannot be nan"),
        ({"min_gain": 0.5}, "--min-gain cannot be 0.5"),
        ({"seed": -1}, "--seed cannot be -1"),
        ({"task": "ioi"}, "not both"),
    ],
)
def test_bad_options_are_named(planted, options, message):
    with pytest.raises(lesion.LesionError, match=message):
        find(planted, key_prompts(4), **options)


def test_resampling_names_a_pair_of_unequal_length(planted):
    prompts = key_prompts(3)
    prompts[1] |= {"prompt": "<s> w1 k1 w2 ?", "counterfactual": "<s> w1 k2 w2 w3 ?"}
    with pytest.raises(
        lesion.LesionError, match="item 2 of the input has 5 tokens and its counterfactual has 6"
    ):
        find(planted, prompts, ablation="resample")
    with pytest.raises(lesion.LesionError, match="two different prompts"):
        find(planted, ["<s> k1 ?"] * 3, ablation="mean")


def test_a_list_that_was_cut_short_is_not_given_as_the_count(result):
    assert result.summary["n_passing"] == 2
    assert describe(result.summary | {"n_passing": 3}, "neuron").startswith("At least 2 neurons")

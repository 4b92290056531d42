import numpy as np
import pytest
import torch

import lesion
from lesion import Edit, LesionError
from lesion.engine.packing.prefix_tree import pack
from lesion.papers.planted import WORDS, key_prompts, word_tokenizer
from tests import tiny

PAIRS = [
    {"prompt": f"w{i} k1 w2 ?", "counterfactual": f"w{i} k2 w2 ?", "answer": "k1", "wrong_answer": "k2"}
    for i in range(4)
]


def sweep(model, prompts, **options):
    return lesion.sweep(model, prompts, progress=False, **options)


def effects(result, column="effect"):
    return result.tables["scores"].set_index("unit")[column]


def with_spans(n):
    return [row | {"span:key": row["answer"], "span:end": "?"} for row in key_prompts(n)]


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"units": "heads", "ablation": "mean"}, 16),
        ({"units": "heads", "at": [-1, "key"], "layers": "1-2"}, 16),
        ({"units": "mlps", "at": "each", "ablation": "resample"}, 8),
        ({"units": "neurons", "layers": 2, "ablation": "zero"}, 48),
        ({"units": "residual", "site": "resid_mid", "ablation": "resample"}, 8),
        ({"units": "routes", "ablation": "zero"}, 12),
        ({"units": "routes", "at": -1, "keys": "0,key+end", "ablation": "resample"}, 8),
    ],
)
def test_each_row_is_the_metric_under_its_units_edit_minus_before(options, size):
    model, prompts = tiny.model("llama"), with_spans(5)
    result = sweep(model, prompts, exact=True, **options)
    scores, before = result.tables["scores"], lesion.run(model, prompts).metric
    assert list(scores)[:4] == ["unit", "effect", "low", "high"]
    assert len(scores) == size
    assert scores["effect"].abs().is_monotonic_decreasing
    for row in (0, 1, size - 1):
        edit = getattr(Edit, options.get("ablation", "resample"))(scores["unit"][row])
        expected = lesion.run(model, prompts, edits=edit).metric - before
        np.testing.assert_allclose(result.arrays["effects"][row], expected, atol=1e-4)
        assert scores["effect"][row] == pytest.approx(expected.mean().item(), abs=1e-4)
    assert scores["low"][0] < scores["effect"][0] < scores["high"][0]


@pytest.mark.parametrize("metric", [None, "kl"])
@pytest.mark.parametrize("denoise", [False, True])
def test_patching_the_differing_embedding_moves_the_metric_all_the_way(denoise, metric):
    model = tiny.model("gpt2")
    result = sweep(model, PAIRS, units="residual", ablation="resample", denoise=denoise, metric=metric)
    clean, other = (
        lesion.run(model, [r[k] for r in PAIRS]).logits.log_softmax(-1) for k in ("prompt", "counterfactual")
    )
    k1, k2 = WORDS.index("k1"), WORDS.index("k2")
    gap = (
        (clean.exp() * (clean - other)).sum(-1) if metric else (other - clean)[:, k1] - (other - clean)[:, k2]
    )
    assert effects(result)["0.resid_pre@1"] == pytest.approx(
        gap.mean().item() * (-1 if denoise else 1), abs=1e-4
    )
    assert effects(result)[[f"{layer}.resid_pre@0" for layer in range(4)]].tolist() == [0] * 4
    assert len(result.tables["scores"]) == 16


def test_a_pair_of_unequal_length_is_lined_up_or_refused(planted):
    rows = [
        {
            "prompt": f"<s> w{i} k1 w2 ?",
            "counterfactual": f"<s> w{i} w9 k2 w2 ?",
            "answer": "k1",
            "wrong_answer": "k2",
        }
        for i in range(6)
    ]
    with pytest.raises(LesionError, match="item 1 of the input has 5 tokens and its counterfactual has 6"):
        sweep(planted, [rows[0] | {"counterfactual": "<s> w7 w9 k2 w8 w5"}], ablation="resample")
    plain = sweep(planted, rows, units="residual", at="-3")
    assert effects(plain, "share")["0.resid_pre@-3"] == pytest.approx(1, abs=0.05)
    for denoise in (False, True):
        spanned = [row | {"span:key": "k1"} for row in rows]
        result = sweep(planted, spanned, units="residual", ablation="resample", denoise=denoise, at="key,-2")
        assert effects(result, "share")["0.resid_pre@key"] == pytest.approx(1, abs=0.05)
        assert effects(result, "share")["0.resid_pre@-2"] == pytest.approx(0, abs=0.05)
        assert "lined up around it" in result.warnings[0]


def test_the_default_is_the_counterfactual_where_there_is_one_and_else_zero():
    model = tiny.model("gpt2")
    bare = [{name: row[name] for name in ("prompt", "answer", "wrong_answer")} for row in PAIRS]
    k1, k2 = WORDS.index("k1"), WORDS.index("k2")

    @torch.no_grad()
    def difference(column, hook=lambda *_: None):
        ids = torch.tensor([model.tokenizer.encode(row[column]) for row in PAIRS])
        with model.hf_model.transformer.h[1].mlp.register_forward_hook(hook):
            logits = model.hf_model(ids).logits[:, -1]
        return (logits[:, k1] - logits[:, k2]).mean().item()

    donated = []
    difference("counterfactual", lambda *call: donated.append(call[2]))
    for rows, ablation, value in ((iter(PAIRS), "resample", donated[0]), (bare, "zero", 0 * donated[0])):
        result = sweep(model, rows, units="mlps")
        expected = difference("prompt", lambda *_, value=value: value) - difference("prompt")
        assert effects(result)["L1MLP"] == pytest.approx(expected, abs=1e-4)
        assert result.settings["ablation"] == ablation


def test_by_default_a_pair_that_cannot_be_lined_up_is_refused_unless_nothing_is_patched(planted):
    rows = [*PAIRS, PAIRS[0] | {"prompt": "w5 k1 ?", "counterfactual": "w6 w7 k2 w8 ?"}]
    with pytest.raises(LesionError, match=r"item 5 of the input.*--ablation mean or --ablation zero"):
        sweep(planted, rows, units="mlps")
    assert sweep(planted, rows, attribution=True).summary["top"][0] == "L2H0"


def test_the_planted_routes_heads_and_paths_come_first(planted):
    prompts = with_spans(12)
    assert sweep(planted, prompts, units="routes", ablation="resample").summary["top"][0] == "2.route@end:key"
    # The primary raises a flag at the query of the waking backup, and nothing else reaches it.
    path = sweep(planted, prompts, to="L4H1.q", ablation="zero")
    assert path.summary["top"][0] == "L2H0"
    assert effects(path)["L2H0"] == pytest.approx(1, abs=0.1)  # What the backup writes, once awake.
    assert set(path.tables["scores"]["layer"]) == {0, 1, 2, 3}
    # The relay reaches the logits through the last MLP, which opens once the flag is down.
    direct, through = (
        effects(sweep(planted, prompts, to="logits", freeze_mlps=f, ablation="zero"))["L2H0"]
        for f in (True, False)
    )
    assert through - direct == pytest.approx(direct / -3, rel=0.2)


def test_attribution_sums_to_the_logit_difference_and_credits_the_writers(planted):
    result = sweep(planted, key_prompts(12), attribution=True)
    parts = effects(result, "contribution")
    assert parts.sum() == pytest.approx(result.summary["metric_clean"], abs=1e-4)
    assert result.summary["top"][:2] == ["L2H0", "L5H2"]
    assert parts["L2H0"] / parts["L5H2"] == pytest.approx(3 / 0.8, rel=0.1)
    assert "raised most by L2H0" in result.summary["finding"]


def test_attribution_is_refused_when_a_hook_writes_what_no_part_did():
    network = tiny.network("llama")
    network.model.layers[1].self_attn.register_forward_hook(lambda _, args, out: (out[0] + 1, out[1]))
    with pytest.raises(LesionError, match="parts miss the logits"):
        sweep(lesion.wrap(network, word_tokenizer()), PAIRS, attribution=True)


def test_with_unequal_lengths_each_position_means_the_spans_and_the_last_token(planted):
    prompts = [row | {"span:key": row["answer"], "span:same": row["answer"]} for row in key_prompts(6)]
    assert sweep(planted, prompts, units="residual").summary["axes"]["at"] == ["key", "-1"]


@pytest.mark.parametrize(("units", "at"), [("neurons", "all,-1"), ("routes", "each")])
def test_the_screen_finds_the_exact_leaders(units, at):
    model = tiny.model("llama")
    rows = [row | {"prompt": "w7 w8 w9 w1 w3 w5 w4 w6 " + row["prompt"]} for row in PAIRS]
    screened, exact = (
        sweep(model, rows, units=units, at=at, ablation="zero", exact=exact) for exact in (False, True)
    )
    assert screened.summary["top"][:5] == exact.summary["top"][:5]
    scores = screened.tables["scores"]
    assert scores["exact"][:20].all()
    assert not scores["exact"].all()
    assert not (scores["clear"] & ~scores["exact"]).any()
    verified = scores["unit"][scores["exact"]]
    np.testing.assert_allclose(effects(screened)[verified], effects(exact)[verified], atol=1e-4)


def test_a_metric_of_the_users_own(planted):
    prompts = key_prompts(24)
    right, wrong = (
        torch.tensor([WORDS.index(row[name]) for row in prompts]) for name in ("answer", "wrong_answer")
    )

    def doubled(logits, rows):
        return 2 * (logits[range(len(rows)), right[rows]] - logits[range(len(rows)), wrong[rows]])

    texts = [row["prompt"] for row in prompts]
    own, usual = (
        sweep(planted, texts, units="neurons", at="all,-1", metric=doubled),
        sweep(planted, prompts, units="neurons", at="all,-1", ablation="zero"),
    )
    np.testing.assert_allclose(effects(own)[effects(usual).index], 2 * effects(usual), atol=1e-4)
    assert "metric=metric" in own.to_html()
    backups = lesion.find_backups(planted, texts, metric=doubled, progress=False)
    assert backups.summary["metric_clean"] == pytest.approx(2 * usual.summary["metric_clean"], abs=1e-4)
    assert "custom metric" in backups.to_html()
    for metric, message in (
        (lambda x, r: x.mean(), "one number for each"),
        (lambda x, r: x.argmax(1), "no gradient"),
    ):
        with pytest.raises(LesionError, match=message):
            sweep(planted, texts, units="neurons", at="all,-1", metric=metric)


def test_in_half_precision_a_self_patch_stays_within_the_reported_noise():
    model = lesion.wrap(tiny.network("llama").to(torch.bfloat16), word_tokenizer())
    prompts = [row | {"counterfactual": row["prompt"]} for row in key_prompts(8)]
    result = sweep(model, prompts, ablation="resample")
    assert effects(result).abs().max() <= result.summary["noise_floor"]
    assert result.summary["n_clear"] == 0
    assert any("bfloat16" in warning for warning in result.warnings)


def test_effects_of_pure_noise_are_rarely_called_clear():
    model, clear = tiny.model("gpt2"), 0
    for seed in range(10):
        # Which answer is right is a coin toss, so every unit's true mean effect is zero.
        prompts = [
            row | {"prompt": row["prompt"].replace(row["answer"], "w0")} for row in key_prompts(24, seed)
        ]
        result = sweep(model, prompts, ablation="zero")
        clear += result.summary["n_clear"] > 0
    assert clear <= 2
    assert any("no behaviour to explain" in warning for warning in result.warnings)


def test_more_prompts_make_more_blocks_and_no_larger_ones(planted, monkeypatch):
    cells = []

    def counted(*arguments):
        cells.append((batch := pack(*arguments)).grid.numel())
        return batch

    monkeypatch.setattr("lesion.engine.forward.passes.pack", counted)
    monkeypatch.setattr("lesion.engine.forward.runner.default_budget", lambda device: 2**20)
    sweep(planted, key_prompts(200), units="mlps", layers=5)
    assert max(cells) < 200 < sum(cells) / 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": "layers"}, "--units cannot be 'layers'"),
        ({"denoise": True, "ablation": "mean"}, "--denoise patches"),
        ({"site": "resid_mid"}, "--site needs"),
        ({"keys": 0}, "--keys needs"),
        ({"units": "neurons", "to": "logits"}, "--to needs"),
        ({"to": "L2H0"}, "cannot end at L2H0"),
        ({"to": "L0H0.q,L2H0.q"}, "earlier layer"),
        ({"attribution": True, "at": -1}, "edits nothing"),
        ({"layers": "2-9"}, "out of range"),
        ({"layers": "3-1"}, "not a layer"),
        ({"at": "subject"}, "no span 'subject'"),
        ({"at": 4}, "no position 4"),
        ({"at": 1.5}, "not a position"),
        ({"at": "continuation"}, "No token follows"),
        ({"units": "routes", "at": 0, "keys": 1}, "come after"),
        ({"metric": "accuracy"}, "--metric cannot be 'accuracy'"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(planted, options, message):
    with pytest.raises(LesionError, match=message):
        sweep(planted, PAIRS, **options)

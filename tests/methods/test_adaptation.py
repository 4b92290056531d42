from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import lesion
from lesion.data.corpus.corpus import read_text
from lesion.data.corpus.windows import split_windows
from lesion.data.tokens.encoder import Encoder
from lesion.dictionaries.files import open_dictionary
from lesion.methods.adaptation import diagnosis
from lesion.papers.planted import word_tokenizer
from tests import tiny
from tests.dictionaries import samples
from tests.dictionaries.samples import AWAY, HOME, no_report, saved

SMALL = {"length": 16, "progress": False}


@cache
def trained(site="2.resid_pre", family="gpt2"):
    return lesion.train_dictionary(
        tiny.model(family), HOME, site=site, tokens=2500, features=48, k=4, epochs=20, **SMALL
    )


def adapt(dictionary=None, text=AWAY, model=None, **options):
    options = {"reference": HOME, "tokens": 600, "eval_windows": 24} | SMALL | options
    return lesion.adapt_dictionary(model or tiny.model("gpt2"), dictionary or trained(), text, **options)


@cache
def adapted():
    return adapt()


def parts(text=AWAY):
    return split_windows(read_text(text), Encoder(word_tokenizer(), False, None, 50), 16, (40, 12, 24), 0)


def run_with(ids, change):
    """Logits with the input of block 2 passed through a function."""
    network = tiny.model("gpt2").hf_model
    with (
        network.transformer.h[2].register_forward_pre_hook(lambda _, a: (change(a[0]), *a[1:])),
        torch.no_grad(),
    ):
        return network(ids).logits


@pytest.mark.parametrize("method", ["fixed", "chosen"])
def test_fidelity_equals_that_of_the_saved_dictionary_in_a_plain_hook(method):
    own, old = (
        open_dictionary(result).dictionary
        for result in (adapted() if method == "chosen" else trained(), trained())
    )
    ids, seen = torch.tensor(parts()[2]), []

    def splice(x):
        seen.append(x[:, 1:].flatten(0, 1))
        return torch.cat([x[:, :1], own.reconstruct(seen[0]).view(len(x), -1, 32)], dim=1)

    intact, spliced = (run_with(ids, change)[:, 1:-1].log_softmax(-1) for change in (lambda x: x, splice))
    row, (x,) = adapted().tables["comparison"].set_index("method").loc[method], seen
    weights = old.features(x).sum(0) * old.decoder.norm(dim=1)
    expected = {
        "fvu": (own.reconstruct(x) - x).square().sum() / (x - x.mean(0)).square().sum(),
        "delta_ce": (intact - spliced).gather(2, ids[:, 2:, None]).mean(),
        "kl": (intact.exp() * (intact - spliced)).sum(-1).mean(),
        "cosine": weights @ torch.cosine_similarity(own.decoder, old.decoder) / weights.sum(),
    }
    np.testing.assert_allclose(row[list(expected)].tolist(), list(expected.values()), atol=1e-5)
    torch.testing.assert_close(own.features(x), old.features(x), atol=1e-4, rtol=1e-4)


def test_causal_metrics_equal_a_plain_loop():
    own, rows = open_dictionary(adapted()).dictionary, []
    for window in parts()[2]:
        seen = []
        logits = run_with(torch.tensor([window]), lambda x, seen=seen: seen.append(x) or x)[0, -1]
        codes = own.features(seen[0][0, -1:])[0]

        def scores(vectors, window=window, top=logits.argmax()):  # noqa: B008
            found = run_with(
                torch.tensor([window] * len(vectors)), lambda x: torch.cat([x[:, :-1], vectors[:, None]], 1)
            )
            return found[:, -1, top] - found[:, -1].mean(-1)

        whole, written = codes @ own.decoder + own.bias, (codes[:, None] * own.decoder)[codes.topk(4).indices]
        full, empty = scores(torch.stack([whole, 0 * whole]))
        tops = written[scores(whole - written).argsort()].cumsum(0)[[0, 1, 3, 3, 3, 3, 3, 3]]
        rows.append(
            (
                full - empty,
                logits.max() - logits.mean() - empty,
                full - scores((whole - tops) * (torch.arange(8) < 2)[:, None]),
                full - scores(own.bias + tops),
            )
        )
    reach, common, removed, kept = map(torch.stack, zip(*rows, strict=True))
    row = adapted().tables["comparison"].iloc[-1]
    for suffix, divisor in (("", reach), ("_common", common)):
        shares = [(values / divisor[:, None])[divisor > 0.1] for values in (removed, kept)]
        expected = [shares[0].mean(1).clamp(-1, 1).mean(), shares[0].mean(), shares[1].mean()]
        np.testing.assert_allclose(
            [row[name + suffix] for name in ("naopc", "ncomp", "nsuff")], expected, atol=1e-3
        )


def test_a_shift_is_diagnosed_and_mended():
    summary, table = adapted().summary, adapted().tables["comparison"].set_index("method")
    assert list(table.index) == ["fixed", "bias", "ridge", "rotation", "gae", "chosen"]
    assert summary["verdict"] == "degraded"
    assert summary["diagnosis"]["shift"] > 2 * summary["diagnosis"]["shift_floor"]
    assert table["kl"]["chosen"] < table["kl"]["bias"] < table["kl"]["fixed"]
    assert (table["kl_low"] < table["kl"]).all()
    assert summary["n_tokens"] == 600
    assert adapted().tables["candidates"]["chosen"].sum() == 1


def test_in_domain_text_is_not_harmed():
    result = adapt(text=samples.text(3, 15, seed=1), eval_windows=64)
    assert result.summary["verdict"] != "degraded"
    assert result.summary["chosen"]["kl_change"] <= 0
    assert result.summary["chosen"]["cosine"] > 0.99


def test_a_perfect_dictionary_holds_and_is_left_alone(tmp_path):
    own = samples.identity("2.resid_pre")
    result = adapt(saved(own, tmp_path / "in"))
    assert (result.summary["verdict"], result.summary["chosen"]["method"]) == ("holds", "fixed")
    assert open_dictionary(result).dictionary.digest() == own.digest()
    assert lesion.load_result(result.save(tmp_path / "out")).summary == result.summary


def test_the_papers_setting_can_be_forced_and_a_bad_one_is_flagged():
    result = adapt(method="gae", rank=2, penalty=1e6, geometry_penalty=0.1)
    chosen = result.summary["chosen"]
    assert [chosen[key] for key in ("method", "rank", "penalty", "geometry_penalty")] == ["gae", 2, 1e6, 0.1]
    assert any("higher KL than the input" in warning for warning in result.warnings)


def test_many_tokens_are_all_fitted_on(monkeypatch):
    monkeypatch.setattr("lesion.methods.adaptation.choice.SEARCHED", 200)
    result = adapt()
    assert set(result.tables["candidates"]["n_tokens"]) == {200, 600}
    assert result.tables["candidates"].query("chosen")["n_tokens"].tolist() == [600]
    assert result.tables["comparison"]["fvu"][1] == pytest.approx(adapted().tables["comparison"]["fvu"][1])


def test_asking_for_more_than_there_is_leaves_enough_held_out():
    result = adapt(tokens=10**6)
    assert result.summary["n_eval_windows"] >= 16
    assert any("gave only" in warning for warning in result.warnings)


def test_the_three_parts_share_no_group():
    rows = [{"text": " ".join([f"w{number % 9}"] * 40), "group": number % 9} for number in range(60)]
    found = split_windows(
        read_text(rows, None, "group"), Encoder(word_tokenizer(), False, None, 50), 16, (99, 99, 99), 0
    )
    words = [{token for window in own for token in window} for own in found]
    assert sum(map(len, words)) == len(set.union(*words)) == 9


@pytest.mark.parametrize("centred", [False, True])
def test_centring_is_detected_and_remembered(centred, tmp_path):
    network = tiny.network("gpt2")
    network.transformer.wte.weight.data += torch.randn(50, 1)
    model = lesion.wrap(network, word_tokenizer())
    hook = network.transformer.h[1].register_forward_hook(
        lambda *a: a[2] - centred * a[2].mean(-1, keepdim=True)
    )
    taught = lesion.train_dictionary(
        model, HOME, site="2.resid_pre", tokens=2500, features=48, k=4, epochs=20, **SMALL
    )
    hook.remove()
    result = adapt(
        saved(replace(open_dictionary(taught).dictionary, centred=None, config={}), tmp_path),
        model=model,
        eval_windows=8,
    )
    about = result.summary["dictionary"]
    assert about["centred"] == centred == open_dictionary(result).dictionary.centred
    assert max(about["centring"].values()) > 1.2 * min(about["centring"].values())


@pytest.mark.parametrize(
    ("family", "site"), [("gpt_neox", "1.mlp_in"), ("gemma2", "3.heads"), ("llama", "3.neurons")]
)
def test_other_sites_and_families(family, site):
    result = adapt(trained(site, family), model=tiny.model(family), eval_windows=8)
    assert result.summary["chosen"]["fvu"] < result.summary["diagnosis"]["fvu"]
    assert "promotes_after" in result.tables["moved"]


def test_diagnosing_alone_uses_the_whole_text_and_writes_no_dictionary(tmp_path):
    result = adapt(text=AWAY[:13], diagnose_only=True)
    assert (result.summary["verdict"], result.summary["n_eval_windows"]) == ("degraded", 24)
    assert result.tables["features"][["rate_text", "rate_reference"]].sum().tolist() == pytest.approx(
        [4, 4], abs=0.1
    )
    assert {token.strip() for token in result.tables["worst_tokens"]["token"]} <= set(" ".join(AWAY).split())
    assert not (result.save(tmp_path) / "dictionary").exists()


def test_the_models_own_text_is_labelled_a_proxy():
    result = adapt(reference=None, diagnose_only=True, eval_windows=4)
    assert result.summary["reference"] == "proxy"
    assert "proxy" in result.summary["finding"]


def test_doing_as_badly_as_on_a_proxy_is_not_holding(monkeypatch):
    options = {"diagnose_only": True, "eval_windows": 48}
    given = adapt(reference=AWAY, **options).summary
    monkeypatch.setattr(
        "lesion.methods.common.text.own_text", lambda *_: [window for part in parts() for window in part][:48]
    )
    for factor, verdict in ((2, "holds"), (0.5, "inconclusive")):
        monkeypatch.setattr(diagnosis, "POOR_PROXY", factor * given["diagnosis"]["kl_reference"])
        result = adapt(reference=None, **options)
        assert result.summary["verdict"] == verdict
        assert "holds on this text" not in result.summary["finding"]
    assert "does poorly on the model's own text" in " ".join(result.warnings)
    assert adapt(reference=AWAY, **options).summary["verdict"] == "holds"


def test_a_wrong_site_is_named(tmp_path):
    own = replace(open_dictionary(trained("1.mlp_out")).dictionary, site=None, config={})
    with pytest.raises(lesion.LesionError, match=r"Try --site 1\.mlp_out"):
        adapt(saved(own, tmp_path), site="1.attn_out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"dictionary": samples.random("2.resid_pre", width=24)},
            "width 24, but 2.resid_pre of .* has width 32",
        ),
        ({"dictionary": samples.random("9.resid_pre")}, "9.resid_pre is out of range"),
        ({"dictionary": samples.random("2.resid_mid"), "model": "gpt_neox"}, "run in parallel"),
        ({"dictionary": samples.random("2.mlp_normalized"), "model": "olmo2"}, "no norm comes before"),
        ({"text": ["w1 w2 w3"]}, "too short"),
        ({"text": AWAY[:3]}, "too short"),
        ({"reference": HOME[:1]}, "too short"),
        ({"rank": 33}, "at most 32"),
        ({"penalty": float("nan")}, "--penalty cannot be nan"),
        ({"method": "best"}, "--method cannot be 'best'"),
        ({"diagnose_only": True, "method": "gae"}, "fits nothing"),
    ],
)
def test_bad_input(options, message, tmp_path):
    options = options | {"model": tiny.model(options.get("model", "gpt2"))}
    if "dictionary" in options:
        options["dictionary"] = saved(options["dictionary"], tmp_path)
    with pytest.raises(lesion.LesionError, match=message):
        adapt(**options)


def test_a_module_before_a_norm_is_refused(tmp_path):
    folder = saved(replace(samples.random("2.mlp_out"), site=None), tmp_path)
    with pytest.raises(lesion.LesionError, match="a norm follows that module"):
        adapt(folder, model=tiny.model("gemma2"), site="layers.2.mlp")


@no_report()
def test_a_result_never_replaces_its_input(tmp_path):
    before = {path: path.read_bytes() for path in trained().save(tmp_path).rglob("*.*")}
    for source in (tmp_path, lesion.load_result(tmp_path)):
        with pytest.raises(lesion.LesionError, match="its own input"):
            adapt(source, eval_windows=4).save(tmp_path, overwrite=True)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_a_rotation_that_does_nothing_does_not_help():
    result = adapt(rank=32, geometry_penalty=0)
    assert result.summary["rotation"]["kl_change"] == pytest.approx(0, abs=1e-6)
    assert "no clear difference" in result.summary["finding"]


def test_a_dictionary_in_which_nothing_fires_does_not_hold(tmp_path):
    own = samples.random("2.resid_pre", encoder_bias=torch.full([48], -1e3))
    result = adapt(saved(own, tmp_path), samples.text(3, 15, seed=1), eval_windows=64, diagnose_only=True)
    assert result.summary["verdict"] == "inconclusive"


def test_an_early_sparsify_transcoder_is_never_centred(tmp_path):
    # Those subtracted the decoder's bias from the input, as an SAE does.
    folder = saved(
        replace(open_dictionary(trained("1.mlp_in")).dictionary, transcoder=False), tmp_path / "layers.1.mlp"
    )
    (folder / "cfg.json").write_text('{"k": 4, "d_in": 32}')
    about = adapt(folder, diagnose_only=True).summary["dictionary"]
    assert (about["kind"], about["centred"], about["centring"]) == ("transcoder", False, None)


def test_the_reference_need_not_have_the_texts_column(tmp_path):
    (tmp_path / "home.md").write_text("\n".join(HOME))
    result = adapt(
        text=[{"body": own} for own in AWAY], reference=tmp_path, text_column="body", diagnose_only=True
    )
    assert result.summary["verdict"] == "degraded"

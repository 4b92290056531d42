import copy
import json
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LinearRegression
from transformers import AutoModelForCausalLM, Cache

import lesion
from lesion.engine.measure.activity import Spread
from lesion.methods.pruning import compensation, cutting, projections
from lesion.papers.planted import WORDS, key_prompts, planted_model, word_tokenizer
from lesion.report.repeat import command
from lesion.units import parse_units
from tests import tiny
from tests.dictionaries.samples import no_report


def documents(n, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[3:], 16)) for _ in range(n)]


def prune(model, text=None, **options):
    defaults = {"length": 16, "windows": 32, "eval_windows": 8, "baselines": False, "progress": False}
    return lesion.prune(model, documents(48) if text is None else text, **defaults | options)


def perplexity(network, texts):
    ids = torch.tensor([word_tokenizer().encode(text) for text in texts])
    return network(ids, labels=ids).loss.exp().item()


def count(network):
    return sum(parameter.numel() for parameter in network.parameters())


@torch.no_grad()
def assert_same_outputs(small, masked):
    """On a padded batch, and while generating with a cache."""
    ids = torch.randint(1, tiny.VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids).index_put((torch.tensor(0), torch.arange(3)), torch.tensor(0))
    options = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    found, expected = (x.generate(ids, attention_mask=mask, **options).logits for x in (small, masked))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def cut_out(network, removed, folder):
    """The compact model without these heads, and the whole one with their outputs zeroed."""
    model, removed = lesion.wrap(network, word_tokenizer()), parse_units(removed)
    width = model.anatomy.head_width
    for head in removed:
        weight = model.anatomy.layers[head.layer].projection.weight.data
        (weight if network.config.model_type == "gpt2" else weight.T)[head.index * width :][:width] = 0
    projections.save(model, *cutting.plan(model, removed).checkpoint(network.state_dict()), folder)
    return lesion.load_pruned(folder, attn_implementation=network.config._attn_implementation)


# Layer 0 keeps one head of one KV group and two of the other, layer 1 loses a group, and layer 2 everything.
UNEVEN = "L0H1 L1H0 L1H1 L2H0 L2H1 L2H2 L2H3"


@pytest.mark.parametrize(
    ("family", "removed", "kv_heads"),
    [
        # A head has a row of width 32 for each coordinate of its query, key, value and output, and biases.
        ("gpt2", 7 * 8 * (4 * 32 + 3), [3, 2, 1, 4]),
        ("gpt_neox", 7 * 8 * (4 * 32 + 3), [3, 2, 1, 4]),
        # Keys and values go only with the last head of their group.
        ("llama", (7 + 3) * 16 * 2 * 32, [2, 1, 1, 2]),
        ("gemma3_text", (7 + 3) * 16 * 2 * 32, [2, 1, 1, 2]),
        # Phi-3 reads the head count from its config, so its cache stays whole.
        ("phi3", (7 + 3) * 8 * 2 * 32, [2] * 4),
        # OLMo norms all heads' queries together, and all keys, so these go only with the whole layer.
        ("olmo2", (7 + 3 + 4 + 2) * 8 * 32, [2] * 4),
    ],
)
def test_the_weights_of_the_removed_heads_are_gone_and_no_others(family, removed, kv_heads, tmp_path):
    network = tiny.network(family)
    small = cut_out(network, UNEVEN, tmp_path)
    assert (type(small), count(network) - count(small)) == (type(network), removed)
    assert_same_outputs(small, network)
    cache = next(value for value in small(torch.arange(3)[None]).values() if isinstance(value, Cache))
    assert [layer.keys.shape[1] for layer in cache.layers] == kv_heads
    with pytest.raises(lesion.LesionError, match="Study the model/ folder"):
        lesion.load(tmp_path)


def test_a_compact_model_can_be_saved_again_and_loaded_in_another_precision(tmp_path):
    network = tiny.network("llama")
    cut_out(network, UNEVEN, tmp_path / "a").save_pretrained(tmp_path / "b")
    assert_same_outputs(lesion.load_pruned(tmp_path / "b"), network)
    half = lesion.load_pruned(tmp_path / "b", dtype=torch.bfloat16)
    assert half(torch.arange(3)[None]).logits.dtype == torch.bfloat16
    weights = load_file(tmp_path / "b/model.safetensors")
    save_file(
        {name: x for name, x in weights.items() if "writes" not in name}, tmp_path / "b/model.safetensors"
    )
    with pytest.raises(lesion.LesionError, match=r"lacks model\.layers\.0\.self_attn\.q_proj\.writes"):
        lesion.load_pruned(tmp_path / "b")


@pytest.mark.parametrize(
    ("family", "plain"), [("llama", True), ("qwen2", True), ("gemma2", True), ("gpt2", False)]
)
@no_report()
def test_an_even_cut_loads_in_plain_transformers_if_the_config_can_say_it(family, plain, tmp_path):
    result = prune(tiny.model(family), even=True)
    pool = 2 if plain else 4
    gone = Counter((head.layer, head.index // pool) for head in parse_units(result.summary["removed"]))
    assert list(gone.values()) == [pool // 2] * (16 // pool)
    folder, eager = result.save(tmp_path), {"attn_implementation": "eager"}
    load = AutoModelForCausalLM.from_pretrained if plain else lesion.load_pruned
    small = load(folder / "compact", **eager)
    assert (count(small), hasattr(small.config, "cut_heads")) == (
        result.summary["parameters_pruned"],
        not plain,
    )
    assert_same_outputs(small, AutoModelForCausalLM.from_pretrained(folder / "model", **eager))


@pytest.mark.parametrize(
    ("family", "how"),
    [
        *((family, "refit") for family in tiny.FAMILIES),
        ("gpt2", "mean"),
        ("gpt_neox", "mean"),
        ("llama", "none"),
    ],
)
@no_report()
def test_plain_transformers_loads_the_pruned_model_and_gives_its_perplexity(family, how, tmp_path):
    model, held_out = tiny.model(family), documents(8, seed=1)
    before = copy.deepcopy(model.hf_model.state_dict())
    result = prune(model, eval_text=held_out, compensation=how, sparsity=0.25)
    folder = result.save(tmp_path / "r") / "model"
    saved = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    assert result.summary["perplexity_pruned"] == pytest.approx(perplexity(saved, held_out), rel=1e-4)
    assert result.summary["perplexity_dense"] == pytest.approx(perplexity(model.hf_model, held_out), rel=1e-4)
    torch.testing.assert_close(model.hf_model.state_dict(), before, rtol=0, atol=0)

    small = lesion.load_pruned(folder.with_name("compact"), attn_implementation="eager")
    assert_same_outputs(small, saved)
    assert (
        count(small)
        == result.summary["parameters_pruned"]
        < result.summary["parameters_dense"]
        == count(saved)
    )

    removed, pruned = result.summary["removed"], lesion.wrap(saved, word_tokenizer())
    assert len(set(removed)) == 4
    noise = lesion.Edit.scale(removed, 100)
    assert lesion.run(pruned, held_out, edits=[noise]).logits.equal(lesion.run(pruned, held_out).logits)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_refit_is_least_squares_and_predicts_the_next_removal(family, monkeypatch):
    monkeypatch.setattr(compensation, "_RIDGE", 0)
    model, rng = tiny.model(family), np.random.default_rng(0)
    width = model.anatomy.head_width
    heads = rng.normal(size=(500, 4 * width)) @ rng.normal(size=(4 * width, 4 * width)) + 1
    refit = compensation.Compensation("refit", model, [Spread(heads.mean(0), np.cov(heads.T, bias=True))] * 4)
    values = torch.tensor(heads, dtype=torch.float32).view(500, 4, width)
    rest = LinearRegression(fit_intercept=family == "gpt2").fit(heads[:, 2 * width :], heads[:, : 2 * width])
    both = refit.maps(parse_units("L1H0 L1H1"))[1](values)
    np.testing.assert_allclose(both[:, :2].flatten(1), rest.predict(heads[:, 2 * width :]), atol=0.01)

    first, stepped = parse_units("L1H0"), values.clone()
    stepped[:, 1] = refit.ablations(first)[first[0].point](values)[:, 1]
    np.testing.assert_allclose(refit.maps(first)[1](stepped), both, atol=0.01)


def test_measuring_again_spares_the_second_of_two_heads_that_cover_for_each_other():
    # The backup writes as much as the primary, so either alone can go unnoticed.
    network = planted_model("L1H0", waking=["L3H1"], helpers=["L5H2"])
    network.transformer.h[3].attn.c_proj.weight.data[16:24] *= 3
    for block in network.transformer.h:
        block.mlp.c_proj.weight.data.zero_()
    text = ["<s>" + f" {row['answer']}" * 15 for row in key_prompts(64)]
    result = prune(lesion.wrap(network, word_tokenizer()), text, compensation="none", sparsity=34 / 36)
    assert "L5H2" not in result.summary["removed"]
    assert len({"L1H0", "L3H1"} & set(result.summary["removed"])) == 1
    assert "by zeroing" in result.to_html()


@pytest.mark.parametrize("how", ["none", "mean", "refit"])
@no_report()
def test_each_energy_is_that_of_plain_passes_with_the_head_and_without(how, tmp_path):
    # Two layers, so that the third step at the latest meets a layer that has already lost a head.
    network = tiny.network("gpt2")
    network.transformer.h, network.config.n_layer = network.transformer.h[:2], 2
    model, text = lesion.wrap(network, word_tokenizer()), documents(1)
    ids = torch.tensor([word_tokenizer().encode(text[0])])
    logits = [network(ids).logits[0]]
    for n in (1, 2, 3):
        result = prune(model, text, eval_text=documents(2, seed=1), compensation=how, sparsity=n / 8)
        saved = AutoModelForCausalLM.from_pretrained(result.save(tmp_path / str(n)) / "model")
        logits.append(saved(ids).logits[0])
    p, changes = logits[0].softmax(-1), torch.stack(logits).diff(dim=0)
    variances = (p * changes**2).sum(-1) - (p * changes).sum(-1) ** 2
    np.testing.assert_allclose(result.tables["removed"]["energy"], variances.mean(1).detach(), rtol=1e-3)


def test_a_refit_makes_up_for_a_duplicated_head():
    network = tiny.network("gpt2")
    for block in network.transformer.h:
        for values in (block.attn.c_attn.weight.data, block.attn.c_attn.bias.data):
            by_head = values.unflatten(-1, (3, 4, 8))
            by_head[..., 2:, :] = by_head[..., :2, :]
    result = prune(lesion.wrap(network, word_tokenizer()), baselines=True)
    # No pair of twins loses both.
    assert len({(unit.layer, unit.index % 2) for unit in parse_units(result.summary["removed"])}) == 8
    curve = result.tables["curve"].assign(
        error=np.abs(result.arrays["losses"] - result.arrays["dense"]).mean(1)
    )
    errors = curve[curve["n_removed"] == 8].set_index(["method", "compensation"])["error"]
    assert errors["sequential", "refit"] < errors["sequential", "none"] / 10
    assert len(errors) == 7
    control, draws = result.summary["control"], result.summary["random_draws"]
    assert control["ratio"] == pytest.approx(np.exp(np.log(draws).mean()))
    assert control["gain"] == pytest.approx(control["ratio"] / result.summary["ratio"])
    assert set(result.figures()) == {"curves", "removed"}


def test_with_no_text_the_model_writes_its_own_and_the_result_says_so():
    result = lesion.prune(
        tiny.model("gpt2"), length=8, windows=4, eval_windows=2, baselines=False, progress=False
    )
    assert result.summary["text"] == "sampled"
    assert "perplexity on the model's own text" in result.summary["finding"]
    assert "only a proxy" in result.warnings[0]
    assert command(result).startswith("lesion.prune(model, sparsity=0.5")


@no_report()
def test_the_model_travels_with_its_result(tmp_path):
    first, second = (prune(tiny.model("gpt2"), sparsity=share) for share in (0.25, 0.5))
    weights = (first.save(tmp_path / "a") / "model/model.safetensors").read_bytes()
    opened = lesion.load_result(tmp_path / "a")
    opened.summary["note"] = "mine"
    opened.save(tmp_path / "a", overwrite=True)
    assert (opened.save(tmp_path / "b") / "model/model.safetensors").read_bytes() == weights

    assert (second.save(tmp_path / "a", overwrite=True) / "model/model.safetensors").read_bytes() != weights
    with pytest.raises(lesion.LesionError, match="was changed after it was saved"):
        opened.save(tmp_path / "c")

    index = json.loads((tmp_path / "b/result.json").read_text())
    index["folders"]["model"]["../../a/curve.csv"] = 1
    (tmp_path / "b/result.json").write_text(json.dumps(index))
    with pytest.raises(lesion.LesionError, match="cannot name one of its files"):
        lesion.load_result(tmp_path / "b")


@no_report()
def test_another_kind_of_result_replaces_the_model_too(tmp_path):
    prune(tiny.model("gpt2")).save(tmp_path)
    lesion.sweep(tiny.model("gpt2"), ["k1 w2"], progress=False).save(tmp_path, overwrite=True)
    assert not (tmp_path / "model").exists()


@no_report()
def test_a_result_never_replaces_the_model_that_it_was_made_from(tmp_path):
    prune(tiny.model("gpt2")).save(tmp_path)
    swept = lesion.sweep(lesion.load(tmp_path / "model"), ["k1 w2"], progress=False)
    with pytest.raises(lesion.LesionError, match="its own input"):
        swept.save(tmp_path, overwrite=True)
    assert (tmp_path / "model/model.safetensors").exists()


@no_report()
def test_weights_that_changed_since_are_not_saved(tmp_path):
    network = tiny.network("gpt2")
    result = prune(lesion.wrap(network, word_tokenizer()))
    network.transformer.wpe.weight.data += 1
    with pytest.raises(lesion.LesionError, match="have changed since"):
        result.save(tmp_path / "r")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 50}, "--sparsity cannot be 50"),
        ({"sparsity": 0.01}, "remove none of the 16"),
        ({"sparsity": 0.99}, "remove all of the 16"),
        ({"sparsity": 0.2, "even": True}, "remove none of the 2 heads of each KV group"),
        ({"compensation": "lora"}, "--compensation cannot be 'lora'"),
        ({"compensation": "mean"}, "no bias that could hold a mean"),
        ({"length": 0}, "--length cannot be 0"),
        ({"text": documents(1)}, "too short"),
        ({"eval_text": documents(48)}, "two texts are the same"),
        ({"eval_text": documents(1, seed=1)}, "only one window"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(lesion.LesionError, match=message):
        prune(tiny.model("llama"), **options)


def test_an_adapter_must_be_merged_first():
    from peft import LoraConfig, get_peft_model

    network = get_peft_model(tiny.network("llama"), LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(lesion.LesionError, match="Merge that"):
        prune(lesion.wrap(network, word_tokenizer()))

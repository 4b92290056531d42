"""Models as users hand them over, and pretrained ones of other families."""

import copy
import json
import shutil

import pytest
import torch
from accelerate import disk_offload
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, Gemma3Config
from transformers.models.falcon import modeling_falcon

import lesion
from lesion import Edit
from lesion.papers.planted import key_prompts, word_tokenizer
from tests import tiny
from tests.engine.test_loading import state_of

EDITS = [Edit.zero(["L1H2", "L2N3@-1", "1.route@-1:0"]), Edit.resample("L0MLP@1")]


def logits(network, edits=EDITS):
    return lesion.run(lesion.wrap(network, word_tokenizer()), key_prompts(3), edits=edits).logits


def test_lora_gives_the_merged_models_numbers_and_is_left_as_it_was():
    adapted = get_peft_model(
        tiny.network("llama"),
        LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5),
    ).train()
    before, merged = state_of(adapted), copy.deepcopy(adapted).merge_and_unload()
    torch.testing.assert_close(logits(adapted), logits(merged), atol=1e-4, rtol=0)
    assert not torch.allclose(logits(adapted), logits(tiny.network("llama")), atol=0.1)
    parts = [
        lesion.sweep(lesion.wrap(network, word_tokenizer()), key_prompts(3), attribution=True, progress=False)
        for network in (adapted, merged)
    ]
    assert parts[0].arrays["effects"] == pytest.approx(parts[1].arrays["effects"], abs=1e-4)
    assert state_of(adapted) == before


def test_an_adapter_that_adds_tokens_is_refused():
    tuned = get_peft_model(
        tiny.network("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with (
        pytest.raises(lesion.LesionError, match="architecture llama"),
        pytest.warns(UserWarning, match="Position ids"),
    ):
        lesion.wrap(tuned, word_tokenizer())


def test_offloaded_weights_give_the_same_numbers(tmp_path):
    offloaded = disk_offload(tiny.network("llama"), tmp_path, execution_device=torch.device("cpu"))
    torch.testing.assert_close(logits(offloaded), logits(tiny.network("llama")), atol=1e-4, rtol=0)


def test_quantised_weights_give_the_numbers_of_their_rounded_values():
    class Quantised(torch.nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.scale = linear.weight.abs().max().item() / 127
            self.weight = torch.nn.Parameter((linear.weight / self.scale).round().to(torch.int8), False)

        def forward(self, x):
            return x @ self.weight.T.float() * self.scale

    network, rounded = tiny.network("llama"), tiny.network("llama")
    for name, module in list(network.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            network.model.set_submodule(name, small := Quantised(module))
            rounded.model.get_submodule(name).weight.data = small.weight * small.scale
    torch.testing.assert_close(logits(network), logits(rounded), atol=1e-4, rtol=0)


def test_gemma_2_keeps_its_soft_cap_or_is_refused(tmp_path):
    network = tiny.network("gemma2")
    network.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    torch.testing.assert_close(logits(lesion.load(tmp_path).hf_model), logits(network))
    network.config._attn_implementation = "sdpa"
    with pytest.raises(lesion.LesionError, match="ignores the cap"):
        logits(network)


def test_a_multimodal_gemma_runs_as_its_text_model():
    text = tiny.network("gemma3_text")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=text.config.to_dict(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    whole = AutoModelForCausalLM.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    torch.testing.assert_close(logits(whole), logits(text), atol=1e-4, rtol=0)


def test_a_checkpoints_own_code_runs_only_on_request(planted_folder, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)
    folder = shutil.copytree(planted_folder, tmp_path / "own")
    (folder / "own.py").write_text(
        f"from transformers import GPT2Config, GPT2LMHeadModel\nopen({str(folder / 'ran')!r}, 'w').close()\n"
        "class C(GPT2Config):\n    model_type = 'own'\nclass M(GPT2LMHeadModel):\n    config_class = C\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}}
    (folder / "config.json").write_text(json.dumps(config))
    status, _, err = cli("inspect", folder)
    assert (status, "--trust-remote-code" in err, (folder / "ran").exists()) == (2, True, False)
    status, out, _ = cli("inspect", folder, "--trust-remote-code", "--json")
    assert (status, json.loads(out)["architecture"], (folder / "ran").exists()) == (0, "own", True)


@pytest.mark.parametrize("name", ["EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_pretrained_model_equals_its_own_forward_pass_with_a_head_cut_out(name):
    model = lesion.load(name)
    prompts = ["When Mary and John went to the store, John gave a drink to", "The capital of France is"]
    edits, width = [Edit.zero("L4H2")], model.anatomy.head_width
    found, texts = (
        lesion.run(model, prompts, edits=edits),
        lesion.generate(model, prompts, edits=edits, max_new_tokens=4),
    )
    model.anatomy.layers[4].projection.weight.data[:, 2 * width : 3 * width] = 0
    for ids, row, text in zip(map(torch.tensor, found.token_ids), found.logits, texts, strict=True):
        expected = model.hf_model(ids[None]).logits[0, -1].detach()
        # Pythia's attention scores are so large that float32 rounding reaches its logits.
        torch.testing.assert_close(
            row.log_softmax(-1), expected.log_softmax(-1), atol=2e-2 if "pythia" in name else 1e-3, rtol=0
        )
        made = model.hf_model.generate(ids[None], max_new_tokens=4, do_sample=False)[0, len(ids) :]
        assert text == model.tokenizer.decode(made, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("plbart", {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}),
        ("bert", {"is_decoder": True, "intermediate_size": 48}),
    ],
)
def test_the_decoders_of_bart_and_bert_give_their_own_logits(family, changes):
    network = tiny.network(family, **changes)
    found = lesion.run(tiny.wrap(network), key_prompts(4))
    expected = [network(torch.tensor([ids])).logits[0, -1].detach() for ids in found.token_ids]
    torch.testing.assert_close(found.logits, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.skipif(
    not hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS"), reason="This transformers' Falcon is refused."
)
def test_a_model_that_adds_to_its_mlps_output_in_place_leaves_captured_values_alone():
    network, seen = tiny.network("falcon"), []
    (found,) = lesion.capture(tiny.wrap(network), ["w1 k2 ?"], units="L1MLP")["L1MLP"]
    network.transformer.h[1].mlp.register_forward_hook(lambda *call: seen.append(call[2][0].clone()))
    network(torch.tensor([word_tokenizer().encode("w1 k2 ?")]))
    torch.testing.assert_close(found, seen[0], atol=1e-4, rtol=0)


def test_embeddings_for_each_layer_are_warned_of_and_not_taken_for_positions():
    def warned(family, units):
        result = lesion.sweep(
            tiny.model(family), key_prompts(2), units=units, at=-1, layers=1, progress=False
        )
        return any("does not replace all" in warning for warning in result.warnings)

    assert [
        warned(*case)
        for case in (("gemma4_text", "residual"), ("gemma4_text", "mlps"), ("llama", "residual"))
    ] == [True, False, False]
    with pytest.raises(lesion.LesionError, match="no position embeddings"):
        lesion.capture(tiny.model("gemma4_text"), "w1", units="hook_pos_embed")

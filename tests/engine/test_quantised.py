"""Checkpoints that bitsandbytes has quantised."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import lesion
from lesion.engine.forward.edits import Zero
from lesion.engine.forward.mask import every
from lesion.engine.forward.runner import running
from lesion.engine.loading.loading import survey
from lesion.engine.measure import gradients
from lesion.papers.planted import key_prompts, word_tokenizer
from lesion.units import Kind
from tests import released, tiny

bitsandbytes = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.skipif(
    "config.getoption('--device') == 'simulated'", reason="It has no kernels there."
)


def network():
    return tiny.network("llama", hidden_size=64, intermediate_size=128)


def quantised(folder, **options):
    network().save_pretrained(folder / "whole")
    config = BitsAndBytesConfig(**options)
    small = AutoModelForCausalLM.from_pretrained(
        folder / "whole", quantization_config=config, device_map=tiny.DEVICE
    )
    for part in (small, word_tokenizer()):
        part.save_pretrained(folder / "small")
    return folder / "small"


def test_four_bits_give_the_effects_and_gradients_of_their_rounded_weights(tmp_path):
    model = lesion.load(quantised(tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4"), device=tiny.DEVICE)
    rounded = network()
    for name, module in model.hf_model.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = True  # As on a CPU where it would repack the weights.
            weight = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
            rounded.get_submodule(name).weight.data = weight.cpu()

    def measured(model):
        with running(model) as runner:
            slopes = gradients.estimate_slopes(runner, tiny.examples(3), every(model, Kind.NEURONS, Zero()))
        return slopes, lesion.sweep(model, key_prompts(4), progress=False).arrays["effects"]

    assert survey(model)["n_parameters"] == rounded.num_parameters()
    assert (rounded.model.layers[0].mlp.up_proj.weight != network().model.layers[0].mlp.up_proj.weight).any()
    for found, expected in zip(
        measured(model), measured(lesion.wrap(rounded, word_tokenizer())), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(lesion.LesionError, match="quantised"):
        lesion.find_circuit(model, key_prompts(16), progress=False)
    with pytest.raises(lesion.LesionError, match="without quantisation"):
        lesion.prune(model, released.TEXT, progress=False)


def test_eight_bits_are_refused_where_one_prompt_would_change_another(tmp_path):
    with pytest.raises(lesion.LesionError, match="llm_int8_threshold=0"):
        lesion.load(quantised(tmp_path, load_in_8bit=True), device=tiny.DEVICE)


def test_eight_bits_run_without_outliers(tmp_path):
    model = lesion.load(quantised(tmp_path, load_in_8bit=True, llm_int8_threshold=0.0), device=tiny.DEVICE)
    found = lesion.run(model, key_prompts(3))
    own = [model.hf_model(torch.tensor([ids], device=model.device)).logits[0, -1] for ids in found.token_ids]
    torch.testing.assert_close(found.logits, torch.stack(own).detach().cpu(), atol=0.05, rtol=0)


def test_a_kernel_without_a_gradient_is_refused_only_where_one_is_needed():
    class Opaque(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).detach()

    opaque, options = network(), {"primary": "L1H0", "holdout": 0, "progress": False}
    for block in opaque.model.layers:
        block.self_attn.o_proj.__class__ = Opaque
    found, expected = (
        lesion.sweep(tiny.wrap(own), key_prompts(2), progress=False) for own in (opaque, network())
    )
    np.testing.assert_array_equal(found.arrays["effects"], expected.arrays["effects"])
    with pytest.raises(lesion.LesionError, match="pass no gradient"):
        lesion.find_backups(tiny.wrap(opaque), key_prompts(2), **options)

import numpy as np
import pytest
import torch

import lesion
from lesion.engine.forward import kernels
from lesion.engine.forward.edits import Zero
from lesion.engine.forward.mask import every
from lesion.engine.forward.runner import running
from lesion.engine.measure import gradients
from lesion.papers.planted import word_tokenizer
from lesion.units import Kind
from tests import tiny


@pytest.fixture(autouse=True, params=[True, False], ids=["AVX-512", "AVX2"])
def either_choice_of_kernels(request, monkeypatch):
    monkeypatch.setattr(kernels, "_AVX512", request.param)
    monkeypatch.setattr(kernels, "_FEW_ROWS", 4)


@pytest.mark.parametrize("change", ["hook before GELU", "hook after GELU", "shared GELU", "narrow layer"])
def test_gelu_is_not_fused_where_that_would_change_the_model(change):
    network = tiny.network("gpt2", hidden_size=128, num_hidden_layers=2)
    first, second = (block.mlp for block in network.transformer.h)
    if change.startswith("hook"):
        (first.c_fc if "before" in change else first.act).register_forward_hook(lambda *call: call[2] - 1)
    else:
        second.c_fc, second.c_proj = torch.nn.Linear(128, 8), torch.nn.Linear(8, 128)
        second.act = first.act if change == "shared GELU" else second.act
    tokens = torch.tensor([[5, 0, 7, 8]])
    with torch.no_grad():
        expected = network(tokens).logits
        with kernels.fast_kernels(network):
            torch.testing.assert_close(network(tokens).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neo"])
@pytest.mark.parametrize("length", [3, 5])
@pytest.mark.parametrize("tokens", [5, 5000], ids=["unpacked", "packed"])
def test_fused_kernels_give_the_models_logits_and_gradients(family, length, tokens):
    network = tiny.network(family, hidden_size=128).requires_grad_(False)
    inputs = (3 * torch.randn(1, length, 128)).requires_grad_()

    def outcome():
        (gradient,) = torch.autograd.grad(network(inputs_embeds=inputs).logits[0, -1, 7], inputs)
        return network(inputs_embeds=inputs.detach()).logits, gradient

    expected = outcome()
    with kernels.fast_kernels(network, tokens):
        torch.testing.assert_close(outcome(), expected, atol=1e-4, rtol=1e-4)


def test_a_hub_kernel_that_has_no_gradient_changes_no_estimate_and_is_put_back():
    hub = pytest.importorskip("kernels")
    if not hasattr(network := tiny.network("llama"), "reset_kernels"):
        pytest.skip("This transformers uses no kernel unless it is asked to.")

    class Silu(torch.nn.Module):
        has_backward = False

        def forward(self, input):
            return torch.nn.functional.silu(input).detach()

    class Repository:
        def load(self):
            return Silu

    def slopes():
        model = lesion.wrap(network, word_tokenizer())
        with running(model) as runner:
            return gradients.estimate_slopes(runner, tiny.examples(2), every(model, Kind.HEADS, Zero()))

    expected, activation = slopes(), network.model.layers[0].mlp.act_fn
    mapping = {"SiLU": {"cpu": Repository()}}
    with hub.use_kernel_mapping(mapping):
        network.use_kernels = True
        np.testing.assert_array_equal(slopes(), expected)
        assert not activation(torch.ones(1, requires_grad=True)).requires_grad

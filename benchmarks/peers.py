"""Zero one head with other tools. Each maker returns `head → [prompts, vocabulary]` last logits."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

import numpy as np
import torch
from timing import timed
from torch import Tensor

import lesion
from lesion.units import Target

Ablate = Callable[[Target | None], Tensor]
WIDTH = 64


def transformer_lens(name: str, tokens: Tensor) -> Ablate:
    """`run_with_hooks` on `hook_z`, as in its documentation."""
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu")

    def zero(index: int, z: Tensor, hook: object) -> Tensor:
        z[:, :, index] = 0
        return z

    def ablate(head: Target | None) -> Tensor:
        hooks = [(f"blocks.{head.layer}.attn.hook_z", partial(zero, head.index))] if head else []
        return model.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1]

    return ablate


def nnsight(name: str, tokens: Tensor) -> Ablate:
    """One trace a head that edits a module's input in place, as in its documentation."""
    from nnsight import TransformersModel

    model = TransformersModel(name, dispatch=True)

    def ablate(head: Target | None) -> Tensor:
        with model.trace({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}):
            if head:
                heads = model.transformer.h[head.layer].attn.c_proj.input
                heads[:, :, head.index * WIDTH : (head.index + 1) * WIDTH] = 0
            logits = model.output.logits[:, -1].save()
        return logits

    return ablate


def hook_loop(name: str, tokens: Tensor) -> Ablate:
    """`resuming_hooks` on GPT-2, with its GELU fused."""
    from transformers import AutoTokenizer, GPT2LMHeadModel

    network = GPT2LMHeadModel.from_pretrained(name, activation_function="gelu_pytorch_tanh")
    return resuming_hooks(lesion.wrap(network, AutoTokenizer.from_pretrained(name)), tokens)


def _zeroed(model: lesion.Model, head: Target | None) -> AbstractContextManager[object]:
    """lesion only says where the modules are."""
    if head is None:
        return nullcontext()
    width = model.anatomy.head_width

    def zero(module: object, args: tuple[Tensor]) -> None:
        args[0][:, :, head.index * width : (head.index + 1) * width] = 0

    return model.anatomy.layers[head.layer].projection.register_forward_pre_hook(zero)


def plain_hooks(model: lesion.Model, tokens: Tensor) -> Ablate:
    """A whole forward pass for each head, which reads one position."""

    def ablate(head: Target | None) -> Tensor:
        with _zeroed(model, head):
            return model.hf_model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1]

    return ablate


def resuming_hooks(model: lesion.Model, tokens: Tensor) -> Ablate:
    """A careful hand-written loop: it resumes at the edited block, and reads one position."""
    blocks, calls = [layer.block for layer in model.anatomy.layers], []
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(
                block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
            )
        clean = plain_hooks(model, tokens)(None)

    def ablate(head: Target | None) -> Tensor:
        if head is None:
            return clean
        residual = calls[head.layer][0][0]
        with _zeroed(model, head):
            for block, (args, kwargs) in list(zip(blocks, calls, strict=True))[head.layer :]:
                residual = block(residual, *args[1:], **kwargs)
        return model.hf_model.lm_head(model.anatomy.final_norm(residual[:, -1]))

    return ablate


@torch.no_grad()
def time_heads(make: Callable[[], Ablate], heads: list[Target]) -> tuple[float, np.ndarray]:
    """Seconds a head, after a warm-up, and [heads, prompts] energies. A GPU is waited for only at the end."""
    run = make()
    clean = run(None).float().clone()
    p = clean.softmax(-1)

    def energy(head: Target) -> Tensor:
        change = run(head) - clean
        return (p * (change - (p * change).sum(-1, keepdim=True)) ** 2).sum(-1)

    energy(heads[-1]).cpu()
    seconds, energies = timed(lambda: torch.stack([energy(head) for head in heads]).cpu().numpy())
    return seconds / len(heads), energies

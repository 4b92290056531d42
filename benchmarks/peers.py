"""Zero one GPT-2 head with other tools. Each function returns `head → [prompts, vocabulary]` last logits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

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
    """A careful hand-written loop: it resumes at the edited block, fuses GELU, and reads one position."""
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(name, activation_function="gelu_pytorch_tanh")
    body = model.transformer
    residuals = [body.wte(tokens) + body.wpe.weight[: tokens.shape[1]]]
    for block in body.h:
        residuals.append(block(residuals[-1]))

    def zero(index: int, module: object, args: tuple[Tensor]) -> None:
        args[0][:, :, index * WIDTH : (index + 1) * WIDTH] = 0

    def ablate(head: Target | None) -> Tensor:
        residual = residuals[head.layer if head else -1]
        if head:
            with body.h[head.layer].attn.c_proj.register_forward_pre_hook(partial(zero, head.index)):
                for block in body.h[head.layer :]:
                    residual = block(residual)
        return model.lm_head(body.ln_f(residual[:, -1]))

    return ablate

"""EAP-IG by hand on a Llama, in the usual way: each query, key and value reads a stream of its own."""

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


def _forward(network, stream: Tensor, read=lambda stream, earlier, readers: stream) -> tuple[Tensor, list]:
    """The last logits, and what each writer adds. `read` sees each [B, T, readers, width] input."""
    body, (prompts, length, width), heads = network.model, stream.shape, network.config.num_attention_heads
    rotary = body.rotary_emb(stream, torch.arange(length, device=stream.device)[None])
    written, earlier, reader = [stream.detach()[:, :, None]], 1, 0

    def copies(count: int) -> Tensor:
        nonlocal reader
        reader += count
        return read(stream[:, :, None].expand(-1, -1, count, -1), earlier, slice(reader - count, reader))

    for block in body.layers:
        own, parts = block.self_attn, []
        for projection in (own.q_proj, own.k_proj, own.v_proj):
            weight = projection.weight.view(-1, own.head_dim, width)
            weight = weight.repeat_interleave(heads // len(weight), 0)
            parts.append(torch.einsum("bthd,hed->bhte", block.input_layernorm(copies(heads)), weight))
        mixed = functional.scaled_dot_product_attention(
            *apply_rotary_pos_emb(*parts[:2], *rotary), parts[2], is_causal=True
        )
        each = torch.einsum("bhte,dhe->bthd", mixed.detach(), own.o_proj.weight.view(width, heads, -1))
        stream = stream + own.o_proj(mixed.transpose(1, 2).reshape(prompts, length, -1))
        earlier += heads
        mlp = block.mlp(block.post_attention_layernorm(copies(1)))
        stream, earlier = stream + mlp[:, :, 0], earlier + 1
        written += [each, mlp.detach()]
    return network.lm_head(body.norm(copies(1)[:, -1, 0])).float(), written


def scores(network, clean: Tensor, corrupt: Tensor, answers: Tensor, steps: int) -> Tensor:
    """[writers, readers] summed over [B, T] prompts, for the logit difference of [B, 2] answers."""
    with torch.no_grad():
        ends = [network.model.embed_tokens(tokens) for tokens in (corrupt, clean)]
        before, after = (torch.cat(_forward(network, end)[1], 2) for end in ends)
        changes = after.sub_(before).flatten(0, 1).transpose(0, 1).contiguous()
    config = network.config
    readers = config.num_hidden_layers * (3 * config.num_attention_heads + 1) + 1
    found = torch.zeros(len(changes), readers, device=clean.device)

    def read(streams: Tensor, earlier: int, places: slice) -> Tensor:
        def add(gradient: Tensor) -> None:
            by_reader = gradient.flatten(0, 1).transpose(0, 1).flatten(1)
            found[:earlier, places] += changes[:earlier].flatten(1) @ by_reader.T

        streams.register_hook(add)
        return streams

    for step in range(steps):
        start = torch.lerp(*ends, step / steps).requires_grad_()
        right, wrong = _forward(network, start, read)[0].gather(1, answers).T
        (right - wrong).sum().backward()
    return found / steps

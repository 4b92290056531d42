"""Find which weights belong to which reader and writer, or the reason why a model has no edges."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lesion.data.circuits.edges import EdgeGraph
from lesion.engine.edges.calls import Calls
from lesion.engine.forward.runner import Runner
from lesion.engine.model.anatomy import NOT_ADDITIVE, Layer, UnknownAnatomyError
from lesion.engine.model.model import Model
from lesion.engine.model.watching import has_matrix
from lesion.engine.model.weights import fetch
from lesion.engine.packing.attention import per_query_head
from lesion.units import Kind


def _random(model: Model, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)


@dataclass(frozen=True)
class LinearisedNorm:
    """A norm as `scale · gain · centred(x) + bias`, where only `scale` depends on the token. In float32."""

    module: nn.Module
    gain: Tensor
    bias: Tensor
    centres: bool

    @classmethod
    def of(cls, module: nn.Module, model: Model) -> "LinearisedNorm":
        """Libraries name and store the gain in many ways, so it is measured."""
        noise = _random(model, 2, model.anatomy.width)
        signs = noise.new_ones(noise.shape[1])
        signs[::2] = -1
        bias, flat, signed = module(64 * torch.stack([0 * signs, signs.abs(), signs])[None])[0].float()
        gain = (signed - bias) * signs
        norm = cls(module, gain, bias, bool((flat - bias).norm() < 0.5 * gain.norm()))
        found, expected = norm.scale(noise + 1) * gain * norm.centred(noise + 1), norm(noise + 1) - bias
        if not (found - expected).norm() <= 0.03 * expected.norm():
            raise UnknownAnatomyError("its norms are neither LayerNorm nor RMSNorm")
        return norm

    def __call__(self, values: Tensor) -> Tensor:
        normed: Tensor = self.module(values[None])[0]
        return normed

    def centred(self, values: Tensor) -> Tensor:
        values = values.float()
        return values - values.mean(-1, keepdim=True) if self.centres else values

    def scale(self, values: Tensor) -> Tensor:
        """[A, width] → [A, 1]."""
        unscaled = self.gain * self.centred(values)
        size = unscaled.square().sum(-1, keepdim=True).clamp(min=1e-30)
        return ((self(values).float() - self.bias) * unscaled).sum(-1, keepdim=True) / size


@dataclass(frozen=True)
class LayerWiring:
    """The projections' outputs lie side by side, in blocks as wide as a head."""

    norm: LinearisedNorm
    projections: dict[nn.Module, int]
    """Those that make queries, keys and values, each with its number of blocks."""
    blocks: Tensor
    """[3 × heads] each reader's block. The query heads of a group share those of keys and values."""
    turns: Tensor
    """[group, blocks] the reader that fills each block, on each of the calls that serve all readers."""
    in_order: bool
    """Whether block n is reader n, so that nothing need be moved."""
    after: LinearisedNorm | None
    """The norm between the attention and the stream, if there is one."""


class Wiring:
    """Raises `UnknownAnatomyError` where edges are not defined. Use it while the runner is running."""

    def __init__(self, runner: Runner) -> None:
        model, self.runner = runner.model, runner
        anatomy = model.anatomy
        if obstacle := _obstacle(model):
            raise UnknownAnatomyError(obstacle)
        self.graph = EdgeGraph(model.n_layers, model.n_heads, anatomy.layers[0].parallel)
        same = torch.ones(3 * model.n_heads + 1, dtype=torch.long, device=model.device)
        calls = Calls(model, same, same)
        self.layers = [_wire(model, index, calls) for index in range(model.n_layers)]
        size = model.n_layers * 3 * model.n_heads * anatomy.head_width * anatomy.width * model.dtype.itemsize
        # They are a second copy, so a large model's are gathered anew at each use.
        self._kept: dict[int, tuple[Tensor, Tensor]] | None = {} if size <= runner.memory else None

    def reading(self, layer: int) -> tuple[Tensor, Tensor]:
        """Each reader's [3 × heads, head width, width] weights, and its [3 × heads, head width] bias."""
        if self._kept and layer in self._kept:
            return self._kept[layer]
        wired, model = self.layers[layer], self.runner.model
        weights, biases = zip(*(_affine(module, model) for module in wired.projections), strict=True)
        weight, bias = (
            torch.cat(each).unflatten(0, (-1, model.anatomy.head_width))[wired.blocks].contiguous()
            for each in (weights, biases)
        )
        if self._kept is not None:
            self._kept[layer] = weight, bias
        return weight, bias

    def writing(self, layer: int) -> tuple[Tensor, Tensor]:
        """Each head's [heads, head width, width] weights, and the projection's [width] bias."""
        weight, bias = _affine(self.runner.model.anatomy.layers[layer].projection, self.runner.model)
        return weight.T.unflatten(0, (self.graph.n_heads, -1)), bias


def _affine(module: nn.Module, model: Model) -> tuple[Tensor, Tensor]:
    """[out, in] and [out]."""
    weight = fetch(module, "weight").to(model.device)
    weight = weight.T if isinstance(module, Conv1D) else weight
    return weight, weight.new_zeros(len(weight)) if module.bias is None else fetch(module, "bias").to(weight)


def _projections(layer: Layer) -> list[nn.Module]:
    """The attention's modules that hold a matrix, less the output projection."""
    assert layer.attention
    return [m for m in layer.attention.children() if m is not layer.heads_out and has_matrix(m)]


def _obstacle(model: Model) -> str | None:
    anatomy = model.anatomy
    if anatomy.hybrid:
        return "some of its layers are recurrent"
    if model.dense_tokens:
        return "an indexer chooses what its attention sees"
    if anatomy.uneven:
        return anatomy.uneven
    if anatomy.gated:
        return "a gate scales its heads' outputs"
    for layer in anatomy.layers:
        if not layer.additive:
            return NOT_ADDITIVE
        if layer.attention_norm is None or layer.mlp_norm is None:
            return "its attention and MLP do not read the stream through a norm"
        for module in (*_projections(layer), layer.projection):
            if not isinstance(module, nn.Linear | Conv1D) or module.weight.dtype != model.dtype:
                return "its attention is not plain linear layers. Load it merged, and not quantised"
    return None


def _wire(model: Model, index: int, calls: Calls) -> LayerWiring:
    """Token n has its nth block changed, and the last token none. Each change must reach just one head."""
    layer, anatomy = model.anatomy.layers[index], model.anatomy
    assert layer.attention_norm
    shapes = {
        m: m.get_parameter("weight").shape[:: -1 if isinstance(m, Conv1D) else 1] for m in _projections(layer)
    }
    width, n_blocks = anatomy.head_width, anatomy.n_heads + 2 * anatomy.n_kv_heads
    plain = all(ins == anatomy.width and not outs % width for outs, ins in shapes.values())
    if not plain or sum(outs for outs, _ in shapes.values()) != n_blocks * width:
        raise UnknownAnatomyError("its queries, keys and values are not each one projection of the stream")
    projections = {module: outs // width for module, (outs, _) in shapes.items()}
    base, change = _random(model, 2, n_blocks, width)
    outputs = base + 8 * change * torch.eye(3 * anatomy.n_heads + 1, n_blocks).to(base)[..., None]
    parts = (part.flatten(1).clone() for part in outputs.split(list(projections.values()), 1))
    *rotated, _ = calls.rotated(index, dict(zip(projections, parts, strict=True)))
    seen = torch.cat([per_query_head(part, anatomy.n_heads) for part in rotated], 1).float()
    moved = (seen[:n_blocks] - seen[-1]).norm(dim=-1) > 0.02 * seen[-1].norm(dim=-1)
    if not ((moved.sum(0) == 1).all() and moved.any(1).all()):
        raise UnknownAnatomyError("a norm over all of a layer's queries or keys ties its heads together")
    readers = [row.nonzero()[:, 0].tolist() for row in moved.cpu()]
    group = anatomy.n_heads // anatomy.n_kv_heads
    turns = torch.tensor([[own[turn % len(own)] for own in readers] for turn in range(group)])
    after = layer.norm_after(Kind.ATTN_OUT)
    has_weights = after is not None and bool(list(after.parameters()))
    return LayerWiring(
        LinearisedNorm.of(layer.attention_norm, model),
        projections,
        moved.int().argmax(0),
        turns.to(model.device),
        readers == [[reader] for reader in range(3 * anatomy.n_heads)],
        LinearisedNorm.of(after, model) if after and has_weights else None,
    )

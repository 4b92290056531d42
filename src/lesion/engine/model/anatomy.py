"""A model's parts and their sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lesion.units import HookPoint, Kind

IN_ATTENTION = (Kind.Q_RAW, Kind.Q, Kind.K, Kind.V, Kind.ROUTE, Kind.HEADS)
"""The activations that a layer without attention lacks."""
NOT_ADDITIVE = "its blocks do not simply add their attention and MLP to the residual stream"
SHARED = "shared_kv_states"
"""The argument of a block in which earlier layers leave [1, KV heads, A, width] keys and values for later."""


class UnknownAnatomyError(Exception):
    """The model is not built as the engine needs. The message completes "…, because"."""


@dataclass(frozen=True, eq=False)
class Features:
    """A dictionary's features, as units of the model.

    Editing a feature adds its change times its direction to the site, so the dictionary's error is kept.
    The first token has no features: dictionaries are rarely trained on its outlying values.
    """

    site: HookPoint
    """The features are edited before the site itself is."""
    source: HookPoint
    """What they are computed from: the site, or for a transcoder the stream before the MLP."""
    encode: Callable[[Tensor], Tensor]
    """[N, ...] values at the source → [N, features] in float32."""
    directions: Tensor
    """[features, the site's values side by side]."""
    identity: object = None
    """Data that decides all of the above."""

    @property
    def point(self) -> HookPoint:
        return HookPoint(self.site.layer, Kind.FEATURES)

    def edited(
        self, values: Tensor, source: Tensor, positions: Tensor, edit: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The site's [N, ...] values once `edit` has acted on the [N, features] activations."""
        later = (positions > 0)[:, None]
        before = self.encode(source).where(later, 0)
        if (after := edit(before)) is before:
            return values
        change, directions = (after - before).where(later, 0), self.directions
        if not change.requires_grad:
            moved = change.any(0)
            change, directions = change[:, moved], directions[moved]
        return values + (change @ directions).view(values.shape).to(values.dtype)


@dataclass(frozen=True, eq=False)
class Query:
    """Where an attention's queries are made."""

    module: nn.Module
    columns: Tensor
    """[heads, width] the queries' places in the module's output, which may hold keys and values too."""

    def edited(self, output: Tensor, edit: Callable[[Tensor], Tensor]) -> Tensor:
        """The module's [1, tokens, all columns] output, with its [tokens, heads, width] queries edited."""
        columns = self.columns.to(output.device)
        return output.index_copy(2, columns.flatten(), edit(output[0][:, columns]).flatten(1)[None])


class Heads(NamedTuple):
    """The sizes of one layer's attention."""

    n_heads: int
    width: int
    n_kv_heads: int
    key_width: int


@dataclass(frozen=True)
class Layer:
    block: nn.Module
    attention: nn.Module | None
    recurrence: nn.Module | None
    """In a hybrid model, what mixes the tokens in attention's place, or beside it as in Falcon-H1."""
    heads_out: nn.Module | None
    """See `projection`. It is None without attention, and so are the `heads`."""
    heads: Heads | None
    skippable: bool
    """Whether the attention module does no more than give its projection's output."""
    mlp: nn.Module | None
    """Where no module is the MLP and nothing else, as in OPT and BLOOM, this is its last projection.

    A block of Nemotron-H holds just one of an attention, a recurrence and an MLP.
    """
    down: nn.Module | None
    """The MLP's last projection. Its input is the neurons."""
    n_neurons: int
    experts: nn.Module | None
    """What takes the chosen experts and their routing weights."""
    n_experts: int
    writers: tuple[nn.Module, nn.Module] | None
    """The two modules whose outputs join the residual stream: attention and MLP, or the norms after them."""
    additive: bool
    """Whether the block's output is its input plus those two, with nothing else."""
    parallel: bool
    """Whether the MLP reads the stream before attention has written to it."""
    returns_tuple: bool
    mlp_norm: nn.Module | None
    """What turns the stream into the MLP's input: a norm, or an identity. None if it is neither."""
    attention_norm: nn.Module | None
    """The same for the attention, if it is a norm."""
    before_mlp: tuple[nn.Module, ...]
    """Where `mlp` is only the last projection, the first and its activation."""
    query: Query | None = None

    @property
    def projection(self) -> nn.Module:
        """The attention's output projection. Its input is the heads' outputs side by side, after any gate."""
        assert self.heads_out is not None
        return self.heads_out

    def norm_after(self, kind: Kind) -> nn.Module | None:
        """What stands between the attention or the MLP and its write, as in Gemma."""
        writer = self.outputs.get(kind)
        return (
            None
            if writer in (self.block, self.attention, self.recurrence, self.heads_out, self.mlp)
            else writer
        )

    @property
    def outputs(self) -> dict[Kind, nn.Module]:
        """The sites that are some module's output."""
        written = dict(zip((Kind.ATTN_OUT, Kind.MLP_OUT), self.writers or (), strict=False))
        return written | {Kind.RESID_POST: self.block}


@dataclass(frozen=True)
class Anatomy:
    layers: tuple[Layer, ...]
    final_norm: nn.Module | None
    """None unless the last block, this norm and the unembedding follow each other directly."""
    n_heads: int
    n_kv_heads: int
    head_width: int
    key_width: int
    """These three are the largest of any layer. See `uneven`."""
    width: int
    """Of the residual stream. Where there are several, as in Gemma 3n, they count as one, side by side."""
    inner_width: int
    """Of the widest activation in a block."""
    vocabulary: int
    gated: bool
    """Whether a gate or a norm scales each coordinate of the heads' outputs on the way to the projection."""
    shares_keys: bool
    """Whether later layers attend to the keys and values of earlier ones."""
    differentiable: bool
    """Some kernels for quantised weights are not."""
    remixed: bool
    """Whether a matrix stands between a lone residual stream and the unembedding, as in BERT."""
    recurrence_bytes: tuple[int, int]
    """What one recurrence takes for each sequence, and for each of its tokens."""
    features: Features | None = None
    """Those of a dictionary, where a method has attached one."""

    @property
    def layer_weights(self) -> int:
        """About how many multiply-adds one token takes in one layer."""
        return self.width * (4 * self.width + 3 * self.inner_width)

    @property
    def hybrid(self) -> bool:
        """Whether tokens reach each other through a recurrence too."""
        return any(layer.recurrence is not None for layer in self.layers)

    @property
    def uneven(self) -> str | None:
        """Why the layers' heads cannot be treated as one table with their own keys and values, if so."""
        if len({layer.heads for layer in self.layers} - {None}) > 1:
            return "its layers differ in the width or the grouping of their heads"
        return "some of its layers share their keys and values" if self.shares_keys else None

    def kv_heads(self, layer: int) -> int:
        return self.shape(HookPoint(layer, Kind.K))[0]

    def shape(self, point: HookPoint) -> tuple[int, ...]:
        """Of one token's values."""
        layer = self.layers[point.layer]
        heads = layer.heads or Heads(self.n_heads, self.head_width, self.n_kv_heads, self.key_width)
        return {
            Kind.Q_RAW: (heads.n_heads, heads.key_width),
            Kind.Q: (heads.n_heads, heads.key_width),
            Kind.K: (heads.n_kv_heads, heads.key_width),
            Kind.V: (heads.n_kv_heads, heads.width),
            Kind.ROUTE: (heads.n_heads,),
            Kind.HEADS: (heads.n_heads, heads.width),
            Kind.EXPERTS: (layer.n_experts,),
            Kind.NEURONS: (layer.n_neurons,),
            Kind.FEATURES: (len(self.features.directions) if self.features else 0,),
        }.get(point.kind, (self.width,))

    def obstacle(self, point: HookPoint) -> str | None:
        """Why the model has no such activation, if it has none."""
        layer = self.layers[point.layer]
        if point.kind is Kind.FEATURES and not (self.features and self.features.point == point):
            return "no dictionary was given for that layer"
        if point.kind in IN_ATTENTION and layer.attention is None:
            what = "only an MLP" if layer.recurrence is None else "recurrent"
            return f"its layer {point.layer} is {what}, and has no attention heads"
        if point.kind is Kind.NEURONS and layer.mlp is None:
            return f"its layer {point.layer} has no MLP"
        if point.kind is Kind.NEURONS and layer.down is None:
            return "its MLPs have no single row of neurons (a mixture of experts has none)"
        if point.kind is Kind.EXPERTS and layer.experts is None:
            return f"its layer {point.layer} has no routing weights that lesion can edit"
        if point.kind is Kind.Q_RAW and layer.query is None:
            return "its queries are not a slice of one projection's output"
        if point.kind in (Kind.ATTN_OUT, Kind.RESID_MID, Kind.MLP_OUT) and layer.writers is None:
            return NOT_ADDITIVE
        if point.kind is Kind.RESID_MID and layer.parallel:
            return "its attention and MLP run in parallel"
        return None


def as_rows(values: Tensor) -> Tensor:
    """[A, width] from what a module takes or gives: [A, width] or [1, A, width].

    Several residual streams come as [streams, 1, A, width] or [1, A, streams, width], and go side by side.
    """
    if values.ndim < 4:
        return values.flatten(0, -2)
    return (values[:, 0].transpose(0, 1) if len(values) > 1 else values[0]).flatten(1)


def from_rows(rows: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_rows`."""
    if like.ndim == 4 and len(like) > 1:
        return torch.unflatten(rows, 1, (len(like), -1)).transpose(0, 1)[:, None].contiguous()
    return rows.reshape(like.shape)


def first(output: Any) -> Any:
    """The hidden states, from a module that may return more."""
    return output[0] if isinstance(output, tuple) else output


def with_first(output: Any, hidden: Tensor) -> Any:
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

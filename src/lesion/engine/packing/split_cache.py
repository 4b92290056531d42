"""A transformers cache in which some KV groups keep every token, and the rest the first few and a window.

Groups of unequal length cannot be handed over as one tensor. So the cache passes the new keys through, and
an attention of its own stores them and attends to each part.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, Cache, DynamicCache, DynamicLayer
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from lesion.engine.packing import older, sparse
from lesion.engine.packing.interface import Rule, switched
from lesion.engine.temporary import STATES
from lesion.errors import LesionError

_NAME = "lesion_split"
_updated: ContextVar["tuple[SplitLayer, int] | None"] = ContextVar("updated", default=None)
"""The layer whose attention comes next, and how many KV groups the model meant to cache for it."""


@dataclass(frozen=True)
class _Store:
    """Keys and values [batch, some KV groups, tokens, width], and the [batch, tokens] positions of those.

    A row with fewer tokens to keep than another has slots at position −1, which no query sees.
    """

    keys: Tensor
    values: Tensor
    positions: Tensor

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.keys, self.values, self.positions

    def then(self, new: "_Store") -> "_Store":
        return _Store(*map(torch.cat, zip(self.tensors(), new.tensors(), strict=True), (2, 2, 1)))

    def at(self, places: Tensor) -> "_Store":
        """A copy of the tokens at [batch, n] places. A slice would keep the others' memory."""
        keys, values = (x.take_along_dim(places[:, None, :, None], 2) for x in (self.keys, self.values))
        return _Store(keys, values, self.positions.gather(1, places))


@dataclass(frozen=True)
class _Mask:
    """transformers' mask, as a function of true positions, which broadcast to [batch, queries, keys]."""

    function: Callable[..., Tensor]
    padding: Tensor | None
    """[batch, tokens so far] false at padding."""

    def __call__(self, queries: Tensor, keys: Tensor) -> Tensor:
        rows = torch.arange(len(keys), device=keys.device)[:, None, None]
        seen = self.function(rows, rows.new_zeros(()), queries, keys) & (keys >= 0)
        if self.padding is not None:
            seen = seen & self.padding.to(keys.device, torch.bool)[rows, keys]
        return seen | (queries == keys)  # Padding that saw nothing would give NaN.


def _rank(positions: Tensor, padding: Tensor | None) -> Tensor:
    """[batch, n] the number of real tokens before each position. Padding counts as the last."""
    if padding is None:
        return positions
    real = padding.to(positions)
    ranks = (real.cumsum(1) - 1).where(real > 0, torch.iinfo(real.dtype).max)
    return ranks.gather(1, positions.clamp(min=0))


class SplitLayer(DynamicLayer):
    is_croppable = False

    def __init__(
        self, whole: Sequence[bool], first: int, window: int, is_open: Callable[[], bool], own: Any
    ) -> None:
        """`own` is the layer that the model would have used, which may have a sliding window."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.first, self.window, self._is_open, self.is_sliding = first, window, is_open, own.is_sliding
        self._reach = own.sliding_window - 1 if own.is_sliding else None
        self._groups = {kind: [n for n, x in enumerate(whole) if x == kind] for kind in set(whole)}
        self.stores: dict[bool, _Store] = {}
        self._length = 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self._is_open():
            raise LesionError("A retrieval cache works only inside its `with` block, on its own model.")
        _updated.set((self, key_states.shape[1]))
        return key_states, value_states

    def append(self, key: Tensor, value: Tensor) -> None:
        """[batch, KV groups, new tokens, width] each."""
        start, self._length = self._length, self._length + key.shape[2]
        positions = torch.arange(start, self._length, device=key.device).expand(len(key), -1)
        for whole, groups in self._groups.items():
            new = _Store(key[:, groups], value[:, groups], positions)
            self.stores[whole] = self.stores[whole].then(new) if start else new

    def attend(self, query: Tensor, rule: Rule) -> Tensor:
        """[batch, heads, new tokens, width], for the tokens that were appended last."""
        query = torch.unflatten(query, 1, (sum(map(len, self._groups.values())), -1))
        heads = query.new_empty(*query.shape[:-1], next(iter(self.stores.values())).values.shape[-1])
        for whole, groups in self._groups.items():
            sinks = None if rule.sinks is None else rule.sinks.view(query.shape[1], -1)[groups]
            heads[:, groups] = _attention(query[:, groups], self.stores[whole], replace(rule, sinks=sinks))
        return heads.flatten(1, 2)

    def evict(self, padding: Tensor | None) -> None:
        self.stores = {whole: self._evicted(store, whole, padding) for whole, store in self.stores.items()}

    def _evicted(self, store: _Store, whole: bool, padding: Tensor | None) -> _Store:
        size = store.positions.shape[1]
        kept = min(size if whole else self.first + self.window, size if self._reach is None else self._reach)
        if kept >= size:
            return store
        wanted = store.positions >= self._length - (kept if whole else self.window)
        wanted |= (store.positions >= 0) & (_rank(store.positions, padding) < self.first * (not whole))
        if self._reach is not None:
            wanted &= store.positions >= self._length - self._reach
        positions = store.positions.where(wanted, -1)
        return replace(store, positions=positions).at(positions.topk(kept).indices.sort().values)

    def get_seq_length(self) -> int:
        return self._length

    def reset(self) -> None:
        self.stores, self._length = {}, 0

    def crop(self, *_: Any, **__: Any) -> None:
        raise LesionError("A retrieval cache cannot take tokens back. Generate without an assistant.")

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map(lambda values: values[indices.to(values.device)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda values: values.repeat_interleave(repeats, 0))

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        self.stores = {whole: _Store(*map(change, store.tensors())) for whole, store in self.stores.items()}


class SplitCache(Cache):
    @property
    def window(self) -> int:
        return self._split[0].window

    @window.setter
    def window(self, tokens: int) -> None:
        for layer in self._split:
            layer.window = tokens

    @property
    def nbytes(self) -> int:
        """What its attention layers hold now."""
        stores = [store for layer in self._split for store in layer.stores.values()]
        return sum(values.untyped_storage().nbytes() for store in stores for values in store.tensors())

    @property
    def _split(self) -> list[SplitLayer]:
        return [layer for layer in self.layers if isinstance(layer, SplitLayer)]


def _attention(query: Tensor, store: _Store, rule: Rule) -> Tensor:
    """[batch, groups, heads of a group, new tokens, width], and so are the queries."""
    seen = rule.sees(store.positions[:, -query.shape[3] :, None], store.positions[:, None])
    if rule.softcap or rule.sinks is not None:
        scores = (query @ store.keys[:, :, None].mT).float() * rule.scale
        scores = (scores / rule.softcap).tanh() * rule.softcap if rule.softcap else scores
        scores = scores.masked_fill(~seen[:, None, None], -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if rule.sinks is None else total.logaddexp(rule.sinks.to(total)[..., None, None])
        return (scores - total).exp().to(query.dtype) @ store.values[:, :, None]
    # With no mask, the kernel skips the half of a long prompt that is hidden.
    causal = seen.shape[1] == seen.shape[2] and seen.equal(torch.ones_like(seen).tril())
    heads = functional.scaled_dot_product_attention(
        query.flatten(1, 2),
        store.keys,
        store.values,
        None if causal else seen[:, None],
        is_causal=causal,
        scale=rule.scale,
        enable_gqa=True,
    )
    return torch.unflatten(heads, 1, query.shape[1:3])


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Mask, **kwargs: Any
) -> tuple[Tensor, None]:
    if (updated := _updated.get()) is None:
        raise LesionError("Inside the `with` block of a retrieval cache, give that cache to every call.")
    _updated.set(None)
    layer, n_cached = updated
    if n_cached != key.shape[1]:
        raise LesionError("This model caches one latent for all heads, so no head can be evicted by itself.")
    layer.append(key, value)
    heads = layer.attend(query, Rule.of(query, attention_mask, kwargs))
    layer.evict(attention_mask.padding)
    return heads.transpose(1, 2).contiguous(), None


def _attend_as_method(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: _Mask
) -> tuple[Tensor, None]:
    """GPT-Neo and its kin attend in a method, and keep their windows in a buffer."""
    if isinstance(table := getattr(module, "bias", None), Tensor):
        mask = replace(mask, function=lambda _, __, queries, keys: table[0, 0, queries, keys])
    scaling = older.scaling(module)
    heads, _ = _attend(module, query.to(value.dtype), key.to(value.dtype), value, mask, scaling=scaling)
    return heads.transpose(1, 2), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(
    _NAME, lambda *, mask_function, attention_mask=None, **_: _Mask(mask_function, attention_mask)
)


@contextmanager
def split_cache(
    network: Any, whole: Mapping[int, Sequence[bool]], first: int, window: int
) -> Iterator[SplitCache]:
    """`whole` says, for each layer with attention, which KV groups keep every token."""
    config = network.config.get_text_config()
    layers = DynamicCache(config=network.config).layers
    own_way = any(
        older.forward_of(module) or sparse.is_indexed(module) or vars(module).keys() & STATES
        for module in network.modules()
    )
    if own_way or any(isinstance(layers[index], LinearAttentionCacheLayerMixin) for index in whole):
        raise LesionError(f"A retrieval cache cannot take over from the cache of {config.model_type} models.")
    for index, groups in whole.items():
        # A function, so that a deep copy of the cache still asks the model's own config.
        layers[index] = SplitLayer(
            groups, first, window, lambda: config._attn_implementation == _NAME, layers[index]
        )
    with switched(network, _NAME, _attend_as_method):
        yield SplitCache(layers=layers)

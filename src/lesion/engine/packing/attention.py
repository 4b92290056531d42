"""Attention over a flat row of tokens, with some routes cut or redirected."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from lesion.engine.packing.interface import Rule
from lesion.engine.packing.prefix_tree import View

# Scores that are written out at once, which keeps memory linear in the length of a prompt.
_SCORES = 2**23
# Past this many tokens, a mask too is made for only some queries at a time.
_LONG = 1024
# Up to this many, a mask costs an accelerator less than the host's wait to learn that none is needed.
_SHORT = 256


@dataclass(frozen=True)
class Route:
    """What some queries see at some keys: nothing, or other keys and values."""

    queries: Tensor
    """[N] bool."""
    keys: Tensor
    """[N] bool."""
    head: int | None
    instead: tuple[Tensor, Tensor] | None
    """[N, KV heads, width] keys and values. None cuts the route."""


def per_query_head(values: Tensor, n_heads: int) -> Tensor:
    """[N, KV heads, ...] → [N, heads, ...]."""
    group = n_heads // values.shape[1]
    return values if group == 1 else values.repeat_interleave(group, dim=1)


@dataclass(frozen=True)
class Attention:
    """One layer's attention, for the queries of a view."""

    view: View
    query: Tensor
    """[A, heads, width]."""
    key: Tensor
    """[N, KV heads or heads, width], and so are the values."""
    value: Tensor
    rule: Rule
    routes: Sequence[Route] = ()
    allowed: Tensor | None = None
    """[N, heads] false at keys that no query may see. A query that sees nothing gives zeros."""

    def outputs(self) -> Tensor:
        """[A, heads, width]."""
        if self.routes or self.allowed is not None or not self.rule.is_plain:
            heads = self.value.new_zeros(*self.query.shape[:2], self.value.shape[2])
            for rows, part in self.parts():
                values = part.spread(part.value)
                heads[rows] = part.view.flat((part.weights().to(values.dtype) @ values).transpose(1, 2))
            return heads
        # Sequences are padded on the right, where a causal mask already hides the padding.
        query, causal = self.view.queries(self.query).transpose(1, 2), self._is_causal()
        if not causal and len(self.query) > self._rows_at_once and self.view.key_grid.shape[1] > _LONG:
            return torch.cat([part.outputs() for _, part in self.parts()])
        mask = None if causal else self._mask()
        grid = functional.scaled_dot_product_attention(
            query,
            self.spread(self.key),
            self.spread(self.value),
            mask,
            is_causal=mask is None,
            scale=self.rule.scale,
        )
        return self.view.flat(grid.transpose(1, 2))

    def gates(self, heads: Tensor, rows: Tensor | None = None) -> Tensor:
        """What a gate multiplied some rows of the outputs by, given their [rows, heads, width] after it."""
        before = self.outputs()[slice(None) if rows is None else rows].float()
        return (heads.float() / before).where(before != 0, 0)

    def parts(self, rows: Tensor | None = None) -> Iterator[tuple[Tensor, "Attention"]]:
        """Split rising rows of the view into small groups, each with its routes worked into its keys."""
        batch = self.view.batch
        if rows is None and not self.routes and len(self.query) <= self._rows_at_once:
            yield torch.arange(len(self.query), device=self.query.device), self
            return
        nodes = self.view.rows(torch.arange(len(batch.tokens), device=batch.tokens.device))
        rows = torch.arange(len(nodes), device=nodes.device) if rows is None else rows
        groups = [(rows, replace(self, routes=()))]
        for route in self.routes:
            divided = []
            for group, attention in groups:
                taken = route.queries[nodes[group]]
                if not taken.all():
                    divided.append((group[~taken], attention))
                if taken.any():
                    divided.append((group[taken], attention._along(route)))
            groups = divided
        for group, attention in groups:
            for chunk in group.split(self._rows_at_once):
                yield chunk, replace(attention, view=View(batch, nodes[chunk]), query=self.query[chunk])

    @property
    def _rows_at_once(self) -> int:
        return max(1, _SCORES // (self.query.shape[1] * self.view.batch.grid.shape[1]))

    def _along(self, route: Route) -> "Attention":
        n_heads = self.query.shape[1]
        hit = route.keys[:, None].expand(-1, n_heads)
        if route.head is not None:
            hit = hit & (torch.arange(n_heads, device=hit.device) == route.head)
        if route.instead is None:
            return replace(self, allowed=~hit if self.allowed is None else self.allowed & ~hit)
        key, value = (
            per_query_head(new.to(old), n_heads).where(hit[..., None], per_query_head(old, n_heads))
            for new, old in zip(route.instead, (self.key, self.value), strict=True)
        )
        return replace(
            self, key=key, value=value, allowed=None if self.allowed is None else self.allowed | hit
        )

    def spread(self, values: Tensor) -> Tensor:
        """[N, KV heads or heads, width] → [S, heads, T, width]."""
        grid = self.view.keys(values)
        cells = per_query_head(grid.flatten(0, 1), self.query.shape[1])
        return torch.unflatten(cells, 0, grid.shape[:2]).transpose(1, 2)

    def scores(self) -> Tensor:
        """[S, heads, Q, T] in at least float32, and −∞ where a key is hidden."""
        dtype = torch.promote_types(self.query.dtype, torch.float32)
        query = self.view.queries(self.query).transpose(1, 2).to(dtype)
        scores = query @ self.spread(self.key).to(dtype).transpose(2, 3) * self.rule.scale
        if cap := self.rule.softcap:
            scores = (scores / cap).tanh() * cap
        if (slopes := self.rule.slopes) is not None:
            queries, keys = self._positions()
            scores = scores - slopes[:, None, None] * (queries - keys)
        seen = self._mask()
        if self.allowed is not None:
            seen = seen & self.view.keys(self.allowed).transpose(1, 2)[:, :, None]
        return scores.masked_fill(~seen, -torch.inf)

    def normaliser(self, scores: Tensor) -> Tensor:
        """[S, heads, Q, 1] the log of the softmax's denominator. Give scores in float64: see `weights`."""
        total = scores.logsumexp(-1, keepdim=True)
        if self.rule.sinks is not None:
            total = total.logaddexp(self.rule.sinks.to(total.device).to(total)[:, None, None])
        return total.where(total.isfinite(), 0)

    def weights(self) -> Tensor:
        """[S, heads, Q, T]. Scores reach 100,000, where a float32 log-sum-exp would be off by 1%."""
        scores = self.scores()
        n_keys = scores.shape[-1]
        if self.rule.sinks is not None:
            sinks = self.rule.sinks.to(scores)[:, None, None].expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        if self.allowed is None:  # Every query then sees at least itself.
            return scores.softmax(-1)[..., :n_keys]
        blind = scores.amax(-1, keepdim=True).isneginf()
        return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)[..., :n_keys]

    def _positions(self) -> tuple[Tensor, Tensor]:
        """Those of the [S or 1, 1, Q, 1] queries and of the [T] keys."""
        view = self.view
        keys = torch.arange(view.key_grid.shape[1], device=view.key_grid.device)
        queries = keys[None] if view.nodes is None else view.queries(view.rows(view.batch.positions))
        return queries[:, None, :, None], keys

    def _mask(self) -> Tensor:
        """[S or 1, 1, Q, T]."""
        if self.rule.sees not in (masks := self.view.masks):
            masks[self.rule.sees] = self.rule.sees(*self._positions())
        return masks[self.rule.sees]

    def _is_causal(self) -> bool:
        """Whether the plain causal mask will do."""
        view, sees = self.view, self.rule.sees
        if not self.query.is_cpu and view.key_grid.shape[1] <= _SHORT:
            return False
        if sees not in view.causal:
            keys = torch.arange(view.key_grid.shape[1], device=view.key_grid.device)
            view.causal[sees] = view.nodes is None and all(
                bool((sees(queries, keys) == (keys <= queries)).all())
                for queries in keys[None, None, :, None].split(256, dim=2)
            )
        return view.causal[sees]

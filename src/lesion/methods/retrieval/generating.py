"""Generate with a cache that keeps the whole context for the retrieval heads alone."""

import os
from contextlib import AbstractContextManager
from numbers import Integral, Real

from lesion.engine.loading.loading import refreshed
from lesion.engine.model.model import Model
from lesion.engine.packing.split_cache import SplitCache, split_cache
from lesion.errors import LesionError, quote
from lesion.methods.retrieval.cache import FIRST
from lesion.results.result import Result, load_result


def retrieval_cache(
    model: Model, result: Result | str | os.PathLike[str], *, share: float = 0.5, window: int = 64
) -> AbstractContextManager[SplitCache]:
    """A KV cache for `model.hf_model.generate`, to be used in a `with` block.

    `result` is that of `find_retrieval_heads`, or its folder. Its top `share` of the KV groups keep every
    token. After each call of the model, the others keep only the first 4 tokens and the last `window`.
    """
    model = refreshed(model, weights=False)
    result = load_result(result) if isinstance(result, (str, os.PathLike)) else result
    if not isinstance(result, Result) or result.kind != "retrieval" or "groups" not in result.tables:
        raise LesionError("A retrieval cache needs a result of `lesion retrieval` that ranked the heads.")
    if not (isinstance(share, Real) and 0 <= share <= 1):
        raise LesionError(f"share cannot be {quote(share)}. Give a fraction from 0 to 1.")
    if not (isinstance(window, Integral) and window >= 0):
        raise LesionError(f"window cannot be {quote(window)}. Give a whole number of tokens.")
    ranked = result.tables["groups"].sort_values("rank")["unit"].tolist()
    groups = {
        layer: [f"L{layer}KV{index}" for index in range(model.anatomy.n_kv_heads)]
        for layer in model.attention_layers
    }
    if set(ranked) != {name for names in groups.values() for name in names}:
        raise LesionError(
            f"That result is for {quote(result.provenance['model']['name'], 200)}, whose KV groups are not "
            f"those of {quote(model.name, 200)}."
        )
    top = set(ranked[: round(share * len(ranked))])
    whole = {layer: [name in top for name in names] for layer, names in groups.items()}
    return split_cache(model.hf_model, whole, FIRST, int(window))

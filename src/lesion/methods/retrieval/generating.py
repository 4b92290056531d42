"""Generate with a cache that keeps the whole context for the retrieval heads alone."""

import os
from contextlib import AbstractContextManager
from numbers import Integral, Real

import pandas as pd

from lesion.engine.loading.loading import refreshed
from lesion.engine.model.model import Model
from lesion.engine.packing.split_cache import SplitCache, split_cache
from lesion.errors import LesionError, quote
from lesion.methods.retrieval.cache import FIRST, check_groups
from lesion.methods.retrieval.ranking import need_for_context
from lesion.results.result import Result, load_result

_RANKINGS = ("both", "attention", "locos")


def _importance(scores: pd.DataFrame, by: str) -> "pd.Series[float]":
    if by != "both":
        return scores["score" if by == "locos" else by]
    copying = scores["token_matching_literal" if "token_matching_literal" in scores else "token_matching"]
    return pd.Series(need_for_context(scores["attention"].to_numpy(), copying.to_numpy()), scores.index)


def retrieval_cache(
    model: Model,
    result: Result | str | os.PathLike[str],
    *,
    share: float = 0.5,
    window: int = 64,
    by: str = "both",
) -> AbstractContextManager[SplitCache]:
    """A KV cache for `model.hf_model.generate`, to be used in a `with` block.

    `result` is that of `find_retrieval_heads`, or its folder. Its top `share` of the KV groups keep every
    token. After each call of the model, the others keep only the first 4 tokens and the last `window`.

    Two kinds of head need the whole context: those that attend to a needle, and those that copy it token by
    token. So `by="both"` ranks a group by its share of the first score plus its share of the second. With
    `attention` or `locos`, only that score counts, and an answer of several tokens may be lost.
    """
    model = refreshed(model, weights=False)
    result = load_result(result) if isinstance(result, (str, os.PathLike)) else result
    if not isinstance(result, Result) or result.kind != "retrieval" or result.tables["scores"].empty:
        raise LesionError("A retrieval cache needs a result of `lesion retrieval` that ranked the heads.")
    if not (isinstance(share, Real) and 0 <= share <= 1):
        raise LesionError(f"share cannot be {quote(share)}. Give a fraction from 0 to 1.")
    if not (isinstance(window, Integral) and window >= 0):
        raise LesionError(f"window cannot be {quote(window)}. Give a whole number of tokens.")
    if by not in _RANKINGS:
        raise LesionError(f"by cannot be {quote(by)}. Use one of: {', '.join(_RANKINGS)}.")
    check_groups(model)
    scores, names = _importance(result.tables["scores"].set_index("unit"), by), list(map(str, model.heads))
    if set(scores.index) != set(names):
        raise LesionError(
            f"That result is for {quote(result.provenance['model']['name'], 200)}, whose heads are not "
            f"those of {quote(model.name, 200)}."
        )
    sums = scores[names].to_numpy().reshape(len(model.attention_layers), model.anatomy.n_kv_heads, -1).sum(2)
    top = (-sums).argsort(None, kind="stable").argsort().reshape(sums.shape) < round(share * sums.size)
    whole = dict(zip(model.attention_layers, top.tolist(), strict=True))
    return split_cache(model.hf_model, whole, FIRST, int(window))

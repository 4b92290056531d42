"""The paper's causal metrics: do the leading features carry the model's prediction?

Each prompt is the start of a held-out window. Its score s is the centred logit of the model's top next token,
with other values put in the site at the last position.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lesion.data.tokens.examples import Example
from lesion.dictionaries.codes import Decoder, Encoded, Values
from lesion.dictionaries.splicing import putting
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.runner import ActivationCache
from lesion.engine.jobs.records import Arrays
from lesion.engine.packing.prefix_tree import pack
from lesion.methods.common.fidelity import Estimates, HeldOut
from lesion.progress import Progress
from lesion.stats.bootstrap import Floats

PROMPT_LENGTH = 32
BUDGETS = 2 ** np.arange(8)
_RERANKED = 64
# Prompts where the site as a whole adds less than this to the score are dropped.
_LEAST = 0.1


@dataclass(frozen=True)
class Explanation:
    """One dictionary's reconstruction of the last token of P prompts, split by feature."""

    whole: Values
    """[P, width] the reconstruction."""
    bare: Values
    """[P, width] the same with no feature."""
    parts: Values
    """[P, n, width] what the n largest codes write, in order, and then zeros."""


def explain(held_out: HeldOut, encoded: Encoded, decoder: Decoder) -> Explanation:
    each = len(held_out.windows[0]) - 1
    last = encoded[min(PROMPT_LENGTH, each + 1) - 2 :: each]
    codes = last.codes.toarray()
    count = int(np.clip((codes != 0).sum(1).max(), 1, BUDGETS[-1] + 1))
    top = np.argsort(-np.abs(codes), axis=1, kind="stable")[:, :count]
    parts = (last.scale * np.take_along_axis(codes, top, 1))[..., None] * decoder.directions[top]
    return Explanation(last.reconstruct(decoder), last.scale * decoder.bias + last.shift, parts)


def causal_metrics(held_out: HeldOut, explanations: list[Explanation], progress: Progress) -> Estimates:
    """`naopc`, `ncomp` and `nsuff`, and each again as `NAME_common`.

    The paper divides by what each dictionary's reconstruction adds to s, which a damaged decoder can
    shrink. The common versions divide by what the true activation adds, on the same prompts for all.
    """
    intact, scores = _measure(held_out, explanations, progress)
    whole, empty = scores[..., 0], scores[..., 1]
    removed, kept = np.split(whole[..., None] - scores[..., 2:], 2, axis=-1)
    found: Estimates = {}
    for suffix, reach in (("", whole - empty), ("_common", intact - empty)):
        used, divisor = (reach > _LEAST).astype(np.float64), reach.clip(_LEAST)[..., None]
        lost, left = (removed / divisor).mean(-1), (kept / divisor).mean(-1)
        shares = {"naopc": lost.clip(-1, 1), "ncomp": lost, "nsuff": left}
        found |= {name + suffix: held_out.ratio(used * share, used) for name, share in shares.items()}
    return found


def _measure(held_out: HeldOut, explanations: list[Explanation], progress: Progress) -> tuple[Floats, Floats]:
    """[P] the intact scores, and [explanations, P, variants] those of `_scores`."""
    runner, point = held_out.runner, held_out.site.point
    most = max(2 + min(_RERANKED, max(e.parts.shape[1] for e in explanations)), 2 * len(BUDGETS))
    # For the size of a batch, a variant costs what an answer of two tokens does.
    answers = tuple((variant, 0) for variant in range(most))
    prompts = [Example(row, window[:PROMPT_LENGTH], answers) for row, window in enumerate(held_out.windows)]

    def work(rows: list[int]) -> Arrays:
        # Each variant has a separate last token, on a prefix that all share.
        copies = [Example(n, prompts[rows[n // most]].context) for n in range(len(rows) * most)]
        batch = pack(copies, runner.model.device, lambda e: [e.row // most] * (len(e.context) - 1) + [e.row])
        cache, lasts = ActivationCache(keys_values={}), batch.reads.view(len(rows), most)
        intact = runner.forward(batch, cache=cache, reads=lasts[:, 0])
        choice = intact.argmax(-1)

        def score(values: Values) -> Floats:
            """[prompts, variants, width] values for the last token → [prompts, variants]."""
            nodes = lasts[:, : values.shape[1]].flatten()
            hooks = putting(point, batch, nodes, torch.from_numpy(values).flatten(0, 1))
            logits = runner.forward(
                batch, hooks, cache=cache, start=point, nodes=nodes, reads=nodes, keep=False
            )
            return _centred(logits, choice.repeat_interleave(values.shape[1])).reshape(len(rows), -1)

        scores = [_scores(score, e.whole[rows], e.bare[rows], e.parts[rows]) for e in explanations]
        return _centred(intact, choice), np.array(scores)

    intact, scores = np.zeros(len(prompts)), np.zeros((len(explanations), len(prompts), 2 + 2 * len(BUDGETS)))
    batches = Batches(runner, prompts, ordered=True)
    for rows, found in loop.by_batch(batches, ("last tokens", point, explanations), work, progress):
        intact[rows], scores[:, rows] = found
    return intact, scores


def _centred(logits: Tensor, choice: Tensor) -> Floats:
    return (logits.gather(1, choice[:, None])[:, 0] - logits.mean(-1)).cpu().double().numpy()


def _scores(score: Callable[[Values], Floats], whole: Values, bare: Values, parts: Values) -> Floats:
    """[P, 2 + 2 × budgets]: the reconstruction, a zero vector, without the top m, and with only those."""
    whole, ranked = whole[:, None], parts[:, :_RERANKED]
    first = score(np.concatenate([whole, np.zeros_like(whole), whole - ranked], axis=1))
    order = np.argsort(first[:, 2:], axis=1, kind="stable")
    parts = np.concatenate([np.take_along_axis(ranked, order[..., None], 1), parts[:, _RERANKED:]], axis=1)
    tops = parts.cumsum(1)[:, np.minimum(BUDGETS, parts.shape[1]) - 1]
    # The authors' code drops the bias with the last feature.
    rest = np.where((parts.any(2).sum(1)[:, None] > BUDGETS)[..., None], whole - tops, np.float32(0))
    return np.hstack([first[:, :2], score(np.concatenate([rest, bare[:, None] + tops], axis=1))])

"""The paper's causal metrics: do the leading features carry the model's prediction?

Each prompt is the start of a held-out window. Its score s is the centred logit of the model's top next token,
with other values put in the site at the last position.
"""

from dataclasses import dataclass

import numpy as np

from lesion.dictionaries.codes import Decoder, Encoded, Values
from lesion.dictionaries.splicing import ScoreVariants, last_token_scores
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
    count = int(np.clip((codes > 0).sum(1).max(), 1, BUDGETS[-1]))
    top = np.argsort(-codes, axis=1, kind="stable")[:, :count]
    parts = (last.scale * np.take_along_axis(codes, top, 1))[..., None] * decoder.directions[top]
    return Explanation(last.reconstruct(decoder), last.scale * decoder.bias + last.shift, parts)


def causal_metrics(held_out: HeldOut, explanations: list[Explanation], progress: Progress) -> Estimates:
    """`naopc`, `ncomp` and `nsuff`, and each again as `NAME_common`.

    The paper divides by what each dictionary's reconstruction adds to s, which a damaged decoder can
    shrink. The common versions divide by what the true activation adds, on the same prompts for all.
    """
    prompts = [window[:PROMPT_LENGTH] for window in held_out.windows]
    most = max(2 + min(_RERANKED, max(e.parts.shape[1] for e in explanations)), 2 * len(BUDGETS))
    intact, scores = np.zeros(len(prompts)), np.zeros((len(explanations), len(prompts), 2 + 2 * len(BUDGETS)))

    def use(rows: list[int], score: ScoreVariants) -> Floats:
        return np.array([_scores(score, e.whole[rows], e.bare[rows], e.parts[rows]) for e in explanations])

    runner, point = held_out.runner, held_out.site.point
    for rows, unchanged, made in last_token_scores(runner, point, prompts, most, explanations, use, progress):
        intact[rows], scores[:, rows] = unchanged, made
    whole, empty = scores[..., 0], scores[..., 1]
    removed, kept = np.split(whole[..., None] - scores[..., 2:], 2, axis=-1)
    found: Estimates = {}
    for suffix, reach in (("", whole - empty), ("_common", intact - empty)):
        used, divisor = (reach > _LEAST).astype(np.float64), reach.clip(_LEAST)[..., None]
        shares = {
            "naopc": (removed / divisor).clip(-1, 1),
            "ncomp": removed / divisor,
            "nsuff": kept / divisor,
        }
        found |= {
            name + suffix: held_out.ratio(used * share.mean(-1), used) for name, share in shares.items()
        }
    return found


def _scores(score: ScoreVariants, whole: Values, bare: Values, parts: Values) -> Floats:
    """[P, 2 + 2 × budgets]: the reconstruction, a zero vector, without the top m, and with only those."""
    whole, ranked = whole[:, None], parts[:, :_RERANKED]
    first = score(np.concatenate([whole, np.zeros_like(whole), whole - ranked], axis=1))
    order = np.argsort(first[:, 2:], axis=1, kind="stable")
    parts = np.concatenate([np.take_along_axis(ranked, order[..., None], 1), parts[:, _RERANKED:]], axis=1)
    tops = parts.cumsum(1)[:, np.minimum(BUDGETS, parts.shape[1]) - 1]
    return np.hstack([first[:, :2], score(np.concatenate([whole - tops, bare[:, None] + tops], axis=1))])

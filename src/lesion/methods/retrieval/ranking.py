"""Order the heads by each score, and tabulate them."""

import numpy as np
import pandas as pd

from lesion.data.needles.trials import NEEDLE
from lesion.engine.model.model import Model
from lesion.methods.retrieval.questions import QuestionSet
from lesion.methods.retrieval.scoring import Scores
from lesion.stats.bootstrap import Floats, Grouped
from lesion.stats.controls import matched_units
from lesion.stats.seeds import stream
from lesion.units import Kind, Target

OURS = "locos"
"""The ranking by what a head writes, under the paper's name for that score."""
_RANDOM_SETS = 3
_SHOWN_HEADS = 3


def need_for_context(attention: Floats, copying: Floats) -> Floats:
    """[heads] each one's share of the attention to needles, plus its share of the copying from them.

    A cache must keep both kinds of head. Without those that copy, an answer of several tokens is lost.
    """
    parts = np.stack([attention, copying]).clip(0)
    totals = parts.sum(1, keepdims=True)
    return np.asarray((parts / np.where(totals > 0, totals, 1)).sum(0))


class Rankings:
    def __init__(self, model: Model, scores: Scores, literal: Scores | None, seed: int) -> None:
        """Token matching comes from the `literal` needles where there are any, as it is blind otherwise."""
        self.model, self.scores, self.seed = model, scores, seed
        self.heads = model.units(Kind.HEADS)
        self._literal = literal if literal and literal.trials else None
        matching = (self._literal or scores).token_matching
        self.means = {OURS: scores.locos.mean(1), "attention": scores.attention.mean(1)}
        self.need = need_for_context(self.means["attention"], matching.mean(1))
        if matching.any():
            self.means["token_matching"] = matching.mean(1)

    def order(self, values: Floats) -> list[int]:
        """Highest first. Most heads match no token, so ties must not favour the first layers."""
        order: list[int] = np.lexsort((stream(self.seed, "ties").random(len(values)), -values)).tolist()
        return order

    def top(self, ranking: str, k: int) -> list[Target]:
        values = -self.means[OURS] if ranking == "bottom" else self.means[ranking]
        return [self.heads[index] for index in self.order(values)[:k]]

    def random(self, k: int) -> tuple[list[list[Target]], int]:
        """Sets matched by layer to our top k, and how many of a set's heads come from another layer."""
        top = self.top(OURS, k)
        pool = [head for head in self.heads if head not in top]
        drawn = [matched_units(top, pool, stream(self.seed, f"random {k}", n)) for n in range(_RANDOM_SETS)]
        return [heads for heads, _ in drawn], drawn[0][1]

    def by_group(self, values: Floats) -> Floats:
        """[heads, ...] → [KV groups, ...] sums, layer by layer."""
        counts = [*map(self.model.anatomy.kv_heads, self.model.attention_layers)]
        sizes = np.repeat(self.model.n_heads // np.array(counts), counts)
        return np.add.reduceat(values, sizes.cumsum() - sizes)

    def tables(self, questions: QuestionSet) -> dict[str, pd.DataFrame]:
        model, scores = self.model, self.scores
        bootstrap = Grouped(pd.factorize(questions.needles[scores.trials])[0], self.seed)

        def columns(values: Floats) -> dict[str, Floats]:
            return dict(zip(("score", "low", "high"), bootstrap.summarise(values), strict=True))

        def ranked(names: list[str], values: Floats, **others: Floats) -> pd.DataFrame:
            ranks = np.argsort(self.order(values.mean(1))) + 1
            table = pd.DataFrame({"unit": names, "rank": ranks, **columns(values), **others})
            return table.sort_values("rank", ignore_index=True)

        others = {"attention": self.means["attention"], "token_matching": scores.token_matching.mean(1)}
        if self._literal:
            others["token_matching_literal"] = self._literal.token_matching.mean(1)
        layers = model.attention_layers
        groups = [f"L{layer}KV{index}" for layer in layers for index in range(model.anatomy.kv_heads(layer))]
        by_layer = scores.locos.reshape(len(layers), model.n_heads, -1).sum(1)
        return {
            "scores": ranked(list(map(str, self.heads)), scores.locos, **others),
            "groups": ranked(groups, self.by_group(scores.locos)),
            "layers": pd.DataFrame({"layer": layers, **columns(by_layer)}),
        }

    def token_table(self, questions: QuestionSet) -> pd.DataFrame:
        """What the top heads read and write at each token of the first passed trial, over its steps."""
        found, row = self.scores.first, self.scores.trials[0]
        assert found is not None
        example, text_after = questions.examples[row], questions.encoder.text_after
        tokens, positions = example.context, range(len(example.context))
        pieces = [text_after(tokens[max(n - 1, 0) : n], tokens[n : n + 1]) for n in positions]
        in_needle = np.isin(positions, example.positions((NEEDLE,)))
        shared = {"row": row, "position": positions, "token": pieces, "in_needle": in_needle}
        tables = []
        for head in self.top(OURS, _SHOWN_HEADS):
            read, write = (
                values[:, self.heads.index(head), positions].mean(0, dtype=float) for values in found
            )
            tables.append(pd.DataFrame({"unit": str(head), **shared, "read": read, "write": write}))
        return pd.concat(tables, ignore_index=True)

"""Order the heads by each score, and tabulate them."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from lesion.engine.model.model import Model
from lesion.methods.retrieval.scoring import Scores
from lesion.stats.bootstrap import Floats, Grouped
from lesion.stats.controls import matched_units
from lesion.stats.seeds import stream
from lesion.units import Kind, Target

OURS = "locos"
_RANDOM_SETS = 3


class Rankings:
    def __init__(self, model: Model, scores: Scores, literal: Scores | None, seed: int) -> None:
        """Token matching comes from the `literal` twins where there are any, as it is blind otherwise."""
        self.model, self.scores, self.seed = model, scores, seed
        self.heads = model.units(Kind.HEADS)
        matching = (literal if literal and literal.trials else scores).token_matching
        self.means = {OURS: scores.locos.mean(1), "attention": scores.attention.mean(1)}
        if matching.any():
            self.means["token_matching"] = matching.mean(1)
        self.bootstrap = Grouped(scores.needles, seed)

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
        return [own for own, _ in drawn], drawn[0][1]

    def by_group(self, values: Floats) -> Floats:
        """[heads, ...] → [KV groups, ...] sums, layer by layer."""
        summed: Floats = values.reshape(
            self.model.n_layers * self.model.anatomy.n_kv_heads, -1, *values.shape[1:]
        ).sum(1)
        return summed

    def tables(self, literal: Scores | None) -> dict[str, pd.DataFrame]:
        model, scores = self.model, self.scores
        others = {"attention": scores.attention.mean(1), "token_matching": scores.token_matching.mean(1)}
        if literal and literal.trials:
            others["token_matching_literal"] = literal.token_matching.mean(1)
        groups = [
            f"L{layer}KV{i}" for layer in range(model.n_layers) for i in range(model.anatomy.n_kv_heads)
        ]
        by_layer = scores.locos.reshape(model.n_layers, model.n_heads, -1).sum(1)
        return {
            "scores": self._ranked(list(map(str, self.heads)), scores.locos, others),
            "groups": self._ranked(groups, self.by_group(scores.locos), {}),
            "layers": pd.DataFrame({"layer": np.arange(model.n_layers)} | self._columns(by_layer)),
        }

    def _columns(self, values: Floats) -> dict[str, Floats]:
        return dict(zip(("score", "low", "high"), self.bootstrap.summarise(values), strict=True))

    def _ranked(self, names: list[str], values: Floats, others: Mapping[str, Floats]) -> pd.DataFrame:
        ranks = np.argsort(self.order(values.mean(1))) + 1
        table = pd.DataFrame({"unit": names, "rank": ranks, **self._columns(values), **others})
        return table.sort_values("rank", ignore_index=True)

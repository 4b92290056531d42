"""The options of pruning."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from lesion.methods.common.declaring import Option, choice, count, number, switch
from lesion.methods.common.options import EVAL_TEXT, GROUP_BY, WindowOptions

if TYPE_CHECKING:
    from lesion.data.corpus.corpus import Corpus, TextLike


@dataclass(kw_only=True)
class PruneOptions(WindowOptions):
    """Remove the heads that matter least. The smaller model is saved with the result."""

    command = function = "prune"
    tables = ("curve", "removed", "text")

    sparsity: Option[float] = number(0.5, "The share of all heads to remove.", below=1)
    compensation: Option[str] = choice(
        "refit",
        ("refit", "mean", "none"),
        "What stands in for a removed head: a least-squares fit from the layer's others, its mean, or zeros.",
    )
    even: Option[bool] = switch(
        False,
        "Remove as many heads from each layer and KV group, so that a plain config can describe the rest.",
    )
    baselines: Option[bool] = switch(True, "Measure the paper's baselines, and the same heads simply zeroed.")
    eval_text: "Option[TextLike | Corpus | None]" = EVAL_TEXT
    group_by: Option[str | None] = GROUP_BY
    windows: Option[int] = count(64, "Windows to calibrate on.")
    eval_windows: Option[int] = count(32, "Windows to measure perplexity on.", least=2)

    @cached_property
    def corpora(self) -> "dict[str, Corpus]":
        from lesion.data.corpus.corpus import read_texts

        return read_texts(self.text, self.eval_text, self.text_column, self.group_by)

    def other_files(self) -> list[str]:
        return ["model", "compact"]

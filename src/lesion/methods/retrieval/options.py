"""The options of the search for retrieval heads."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from lesion.methods.common.declaring import (
    BadValueError,
    Option,
    choice,
    count,
    items,
    listed,
    number,
    path,
    refuse_if,
    switch,
)
from lesion.methods.common.options import BOS, CHAT, IN_MEMORY, Options
from lesion.units import Kind

if TYPE_CHECKING:
    from lesion.data.corpus.corpus import Corpus, TextLike
    from lesion.data.needles.reading import NeedleSet, TableLike

_ABLATED = {"query": Kind.Q_RAW, "output": Kind.HEADS}
_RECORDS = "It may also be a DataFrame or records."


def _numbers(value: object, kind: type, fits: Callable[[float], bool], remedy: str) -> list[Any]:
    given, allowed = items(value), (str, Integral if kind is int else Real)
    with suppress(ValueError):
        if all(isinstance(number, allowed) and fits(kind(number)) for number in given):
            return sorted(set(map(kind, given)))
    raise BadValueError(f"Give {remedy}.")


def _lengths(value: object) -> list[int]:
    if isinstance(value, str) and re.fullmatch(r"[0-9],[0-9]{3}|[0-9]+,0[0-9]{2}", value.strip()):
        raise BadValueError("Commas separate lengths, so write it without one.")
    return _numbers(value, int, lambda n: n > 0, "numbers of tokens, such as 128,512")


def _depths(value: object) -> list[float]:
    return _numbers(value, float, lambda depth: 0 <= depth <= 1, "fractions from 0 to 1, such as 0.1,0.5,0.9")


def _sizes(value: object) -> list[int]:
    return _numbers(value, int, lambda k: k > 0, "whole numbers of heads, such as 5,10,20")


@dataclass
class RetrievalOptions(Options):
    """Find the heads that answer from the context. A fact, the needle, is hidden in other text."""

    command, function = "retrieval", "find_retrieval_heads"
    tables = (
        *("scores", "layers", "groups", "trials", "tokens"),
        *("ablation", "specificity", "questions", "cache", "rescue"),
    )

    needles: "Option[TableLike | NeedleSet | None]" = path(
        None,
        "A table with needle, question, answer and optionally prefix, the start of the reply; or a NoLiMa "
        "file. By default, built-in non-literal needles.",
        _RECORDS,
    )
    _: KW_ONLY
    literal: Option[bool] = switch(False, "Ask the built-in questions whose answers are in the needle.")
    haystack: "Option[TextLike | Corpus | None]" = path(
        None, "The text to hide needles in. By default, built-in sentences.", IN_MEMORY
    )
    length: Option[list[int]] = listed(
        128, "The most tokens in a prompt. Trials take turns with several.", "N,N", _lengths
    )
    depths: Option[list[float]] = listed(
        (0.1, 0.3, 0.5, 0.7, 0.9), "Where in the haystack the needle goes, from 0 to 1.", "X,X", _depths
    )
    trials: Option[int] = count(64, "How many trials, held-out ones included.", most=100_000)
    holdout: Option[float] = number(
        0.5, "The share of needles and trials kept for the ablations. 0 skips them.", least=0, below=1
    )
    score: Option[str] = choice(
        "direct", ("direct", "bare"), "The exact direct path, in logits, or the paper's, with no norms."
    )
    ablation: Option[str] = choice(
        "query",
        _ABLATED,
        "What is replaced by its mean: a head's query, before any norm and rotation, or its output.",
    )
    top: Option[list[int]] = listed((5, 10, 20), "The numbers of heads to ablate.", "K,K", _sizes)
    max_new_tokens: Option[int | None] = count(
        None, "A reply's length. By default the answer's and 2 more, or 20 more with no prefix."
    )
    questions: "Option[TableLike | NeedleSet | None]" = path(
        None, "A table of context, question and answer on which to run the same ablations.", _RECORDS
    )
    cache: Option[bool] = switch(
        False, "Measure accuracy with the KV cache kept whole for only the top groups."
    )
    rescue: Option[bool] = switch(False, "Compare failed with passed trials, and amplify the top heads.")
    chat: Option[bool] = CHAT
    bos: Option[bool] = BOS

    @property
    def ablated(self) -> Kind:
        return _ABLATED[self.ablation]

    @property
    def n_held_out(self) -> int:
        return min(round(self.trials * self.holdout), self.trials - 1)

    @cached_property
    def sources(self) -> dict[str, Any]:
        """The `NeedleSet`s and the haystack's `Corpus`, by their options' names. None if not given."""
        from lesion.data.corpus.corpus import read_text
        from lesion.data.needles.reading import read_needles

        return {
            "needles": None if self.needles is None else read_needles(self.needles),
            "haystack": None if self.haystack is None else read_text(self.haystack),
            "questions": None if self.questions is None else read_needles(self.questions, "context"),
        }

    def check(self) -> None:
        refuse_if(
            self.literal and self.needles is not None,
            "--literal chooses among the built-in needles. Leave out either it or --needles.",
        )
        if self.questions is not None or self.cache or self.rescue:
            need = "--questions, --cache and --rescue need held-out"
            refuse_if(not self.n_held_out, f"{need} trials. Raise --holdout or --trials.")
            refuse_if(
                self.needles is not None and not self.sources["needles"].can_be_split,
                f"{need} needles, but all of these share a text or an answer. Add others.",
            )

    def other_files(self) -> list[str]:
        return ["export"]

"""The options of an adaptation."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lesion.methods.common.declaring import REQUIRED, Option, choice, count, number, path, refuse_if, switch
from lesion.methods.common.options import GROUP_BY, IN_MEMORY, DictionaryOptions, Options, WindowOptions

if TYPE_CHECKING:
    from lesion.data.corpus.corpus import Corpus, TextLike
    from lesion.dictionaries.files import Opened


@dataclass(kw_only=True)
class RefitOptions(Options):
    """Those that decide which decoder is fitted."""

    method: Option[str] = choice(
        "auto",
        ("auto", "gae", "ridge", "bias"),
        "What to save. auto chooses on held-out text, and may leave the dictionary as it is.",
    )
    rank: Option[int | None] = count(
        None, "The subspaces' rank. By default 64 for the gap, and chosen for GAE."
    )
    penalty: Option[float | None] = number(
        None, "The pull towards the old directions, against a sum of squared errors. By default chosen."
    )
    geometry_penalty: Option[float | None] = number(
        None, "GAE's pull towards the active subspace. By default half of --penalty.", least=0
    )
    tokens: Option[int] = count(8192, "Tokens to fit on. The paper uses 2,048.", least=16)


@dataclass
class AdaptOptions(RefitOptions, WindowOptions, DictionaryOptions):
    """Test whether an SAE still holds on new text. It may be a transcoder, and its decoder is refitted."""

    command, function = "adapt", "adapt_dictionary"
    tables = ("diagnosis", "features", "worst_tokens", "comparison", "candidates", "moved", "text")

    dictionary: Option[Any] = path(
        REQUIRED,
        "An SAE or transcoder: a folder in the format of SAELens, sparsify, Gemma Scope or "
        "dictionary_learning, or OWNER/REPOSITORY/SUBFOLDER on the hub.",
        "It may also be a result that holds one.",
    )
    text: Option[Any] = path(REQUIRED, "Text of the new domain: a file, a folder or a table.", IN_MEMORY)
    _: KW_ONLY
    reference: "Option[TextLike | Corpus | None]" = path(
        None, "Text like the dictionary's training text. By default the model writes some, as a proxy."
    )
    diagnose_only: Option[bool] = switch(False, "Measure the loss of fidelity, and fit nothing.")
    group_by: Option[str | None] = GROUP_BY
    eval_windows: Option[int] = count(
        32, "Windows for the final figures. Half as many others are used for choosing.", least=2
    )

    def check(self) -> None:
        refuse_if(
            self.diagnose_only and (self.method, self.penalty, self.geometry_penalty) != ("auto", None, None),
            "--diagnose-only fits nothing, so leave out --method, --penalty and --geometry-penalty.",
        )
        if not (self.keep_text or self.diagnose_only):
            from lesion.methods.common.text import check_private

            check_private(self.opened.site)

    @cached_property
    def opened(self) -> "Opened":
        from lesion.dictionaries.files import open_dictionary

        return open_dictionary(self.dictionary, self.site)

    @cached_property
    def corpora(self) -> "dict[str, Corpus]":
        from lesion.data.corpus.corpus import read_pair

        text, reference = read_pair(self.text, self.reference, self.text_column, self.group_by)
        return {"text": text} | ({"reference": reference} if reference else {})

    def other_files(self) -> list[str]:
        return [] if self.diagnose_only else ["dictionary"]

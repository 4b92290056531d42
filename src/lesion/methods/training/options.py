"""The options of a training run."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from lesion.methods.common.declaring import Option, choice, count, number, path, refuse_if
from lesion.methods.common.options import GROUP_BY, WindowOptions
from lesion.sites import Site, parse_site

if TYPE_CHECKING:
    from lesion.data.corpus.corpus import Corpus
    from lesion.dictionaries.dictionary import Activation
    from lesion.dictionaries.files import DictionaryLike, Opened


@dataclass(kw_only=True)
class TrainOptions(WindowOptions):
    """Train an SAE or a transcoder. If it is cut short, the same command goes on."""

    command, function = "train-dictionary", "train_dictionary"
    tables = ("history", "features", "text")

    site: Option[str | None] = Option(
        None, "An SAE's activation, such as 6.resid_pre, or a transcoder's input, such as 6.mlp_in.", "SITE"
    )
    activation: "Option[Activation | None]" = choice(None, ("topk", "relu"), "By default topk.")
    features: Option[int | None] = count(None, "How many. By default four times the site's width.")
    k: Option[int | None] = count(
        None, "Features that fire on a token, by default 32. For relu, an L1 penalty steers the mean there."
    )
    tokens: Option[int] = count(200_000, "Different tokens to train on.", least=16)
    epochs: Option[int] = count(4, "How often each token is seen.")
    learning_rate: Option[float] = number(0.2, "Adam's peak step, as a share of each weight's typical size.")
    tilt: Option[float] = number(0.0, "Above 0, badly reconstructed tokens count for more (TERM).", least=0)
    invariance: Option[float] = number(
        0.0,
        "Above 0, favour codes that the next layer moves linearly. For the residual stream only.",
        least=0,
    )
    init: "Option[DictionaryLike | Opened | None]" = path(
        None, "A dictionary to fine-tune.", "This and `boost` take all that `lesion.adapt_dictionary` does."
    )
    boost: "Option[DictionaryLike | Opened | None]" = path(
        None, "A dictionary whose error the new one learns to predict (SAEBoost)."
    )
    group_by: Option[str | None] = GROUP_BY
    eval_windows: Option[int] = count(16, "Windows to hold out and measure on.", least=2)

    def check(self) -> None:
        tunes, boosts = self.init is not None, self.boost is not None
        refuse_if(
            self.site is None and not (tunes or boosts),
            "Name the activation to learn, as in --site 6.resid_pre.",
        )
        refuse_if(tunes and boosts, "Give either --init or --boost.")
        refuse_if(self.invariance and boosts, "Give either --invariance or --boost.")
        refuse_if(
            tunes and (self.activation or self.features or self.k),
            "--init keeps the dictionary's shape, so leave out --activation, --features and --k.",
        )
        if self.private:
            from lesion.methods.common.text import check_private

            check_private(self.trained_site)

    @property
    def private(self) -> bool:
        """Whether there is a user's text to keep out of the result."""
        return self.text is not None and not self.keep_text

    @cached_property
    def opened(self) -> "Opened | None":
        """The dictionary of `init` or `boost`."""
        if (given := self.boost if self.init is None else self.init) is None:
            return None
        from lesion.dictionaries.files import open_dictionary

        return open_dictionary(given, self.site)

    @cached_property
    def trained_site(self) -> Site:
        return self.opened.site if self.opened else parse_site(self.site)

    @cached_property
    def corpora(self) -> "dict[str, Corpus]":
        from lesion.data.corpus.corpus import read_texts

        return read_texts(self.text, None, self.text_column, self.group_by)

    def other_files(self) -> list[str]:
        return ["dictionary"]

    def weights(self) -> list[str]:
        return self.opened.provenance["folders"] if self.opened else []

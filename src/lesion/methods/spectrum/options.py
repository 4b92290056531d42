"""The options of a spectrum."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lesion.errors import LesionError
from lesion.methods.common.declaring import Option, choice, count, listed, path, read_layers
from lesion.methods.common.options import DictionaryOptions, WindowOptions

if TYPE_CHECKING:
    from lesion.dictionaries.files import Opened
    from lesion.engine.model.model import Model

CONTROLS = ("raw", "residual")


def _model_name(model: Any) -> str | None:
    """None for a wrapped model, which no name would load again."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    return None if model.wrapped else str(model.name)


@dataclass(kw_only=True)
class SpectrumOptions(WindowOptions, DictionaryOptions):
    """Fit a layer's Koopman eigenvalues, with error bars. Or compare those of two models."""

    command, function = "spectrum", "fit_spectrum"
    tables = ("eigenvalues", "layers", "convergence", "comparison", "other_eigenvalues", "text")

    layers: Option[Any] = listed(
        None,
        "Such as 3,6,9. By default at 1/4, 1/2 and 3/4 of the depth, or all with --compare.",
        "LIST",
        read_layers,
    )
    compare: Option[Any] = Option(
        None,
        "Another model's name. A fine-tuned, pruned or rounded copy gets a verdict for each layer, and an "
        "unrelated model a ranking.",
        "OTHER",
        spell=_model_name,
        python="It may also be the model itself.",
    )
    dictionary: Option[Any] = path(
        "spectral",
        "The features to fit (observables): spectral, random, or an SAE of the residual stream. "
        "An SAE is fitted at the layer "
        "that reads its site.",
        "It may be all that `lesion.adapt_dictionary` takes.",
    )
    select: Option[str | None] = choice(
        None, ("variance", "firing-rate"), "Which of an SAE's features to take. By default variance."
    )
    size: Option[int] = count(128, "How many observables, and so eigenvalues.", least=2, most=4096)
    control: Option[str] = choice(
        "raw",
        CONTROLS,
        "raw holds the attention's write fixed. residual holds only the part that the observables do not "
        "predict, so that the fit includes the attention's usual response.",
    )
    estimator: Option[str] = choice(
        "least-squares", ("least-squares", "median-of-means"), "median-of-means resists heavy tails."
    )
    windows: Option[int | None] = count(
        None, "Windows to fit. By default 512, or 256 without --text, and more for a wide model.", least=16
    )

    def check(self) -> None:
        if self.opened:
            self.select = self.select or "variance"
        elif (self.site, self.select) != (None, None):
            raise LesionError(
                f"--site and --select are for an SAE, but the dictionary is {self.dictionary}. "
                "Give --dictionary PATH."
            )

    @cached_property
    def opened(self) -> "Opened | None":
        """None for built-in observables."""
        if isinstance(self.dictionary, str) and self.dictionary in ("spectral", "random"):
            return None
        from lesion.dictionaries.files import open_dictionary

        return open_dictionary(self.dictionary, self.site)

    def weights(self) -> list[str]:
        name = self.compare and _model_name(self.compare)
        return super().weights() + ([name] if name else [])

    def load_models(self, load: "Callable[[str], Model]") -> None:
        if isinstance(self.compare, str | os.PathLike):
            self.compare = load(os.fspath(self.compare))

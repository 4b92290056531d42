"""How faithful reconstructions of one site are, on held-out windows."""

from collections.abc import Sequence

import numpy as np

from lesion.data.corpus.windows import resampling
from lesion.data.tokens.examples import Tokens
from lesion.dictionaries.codes import Values, centred, squares
from lesion.dictionaries.files import Opened
from lesion.dictionaries.placing import Placed
from lesion.dictionaries.site_values import read_site
from lesion.dictionaries.splicing import spliced_losses
from lesion.engine.forward.runner import Runner
from lesion.errors import LesionError
from lesion.methods.common.part import PartialResult
from lesion.progress import Progress
from lesion.sites import Site
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate

Estimates = dict[str, list[Estimate]]
"""By quantity, one for each reconstruction."""


class HeldOut:
    """Reconstructions are [tokens, width], for all but the first token of each window."""

    def __init__(
        self, runner: Runner, site: Site, windows: Sequence[Tokens], seed: int, first_row: int = 0
    ) -> None:
        """Sets of windows that are compared must have different rows, or their draws would be tied."""
        self.runner, self.site, self.windows = runner, site, windows
        self.pair = read_site(runner, site, windows)
        if not (self.pair[1] != self.pair[1][0]).any():
            raise LesionError(f"The activations at {site} do not vary on this text. Give other text.")
        self.bootstrap, self.n_independent = resampling(windows, seed, first_row)

    def by_window(self, values: Floats) -> Floats:
        """[..., tokens] → [..., windows] means."""
        means: Floats = values.reshape(*values.shape[:-1], len(self.windows), -1).mean(-1)
        return means

    def mean(self, values: Floats) -> list[Estimate]:
        """Of [reconstructions, windows] values."""
        return self._estimates(values.mean(-1), self.bootstrap.means(values))

    def ratio(self, above: Floats, below: Floats) -> list[Estimate]:
        """Of two means over windows. NaN where the second is zero."""
        with np.errstate(divide="ignore", invalid="ignore"):
            draws = self.bootstrap.means(above) / self.bootstrap.means(below)
            return self._estimates(above.mean(-1) / below.mean(-1), draws)

    def _estimates(self, values: Floats, draws: Floats) -> list[Estimate]:
        return [Estimate.of(*row, self.bootstrap) for row in zip(values, draws, strict=True)]

    def losses(self, reconstructions: Sequence[Values], progress: Progress) -> tuple[Floats, Floats]:
        """[reconstructions, windows] the rise in cross-entropy and the KL when each is spliced in."""
        found = spliced_losses(self.runner, self.site.point, self.windows, reconstructions, progress)
        if not np.isfinite(found).all():
            raise LesionError(
                f"With the reconstruction at {self.site}, the logits overflow. Use --dtype float32."
            )
        return found

    def measure(self, reconstructions: Sequence[Values], progress: Progress) -> Estimates:
        """The unexplained variance, and the two `losses`."""
        outputs = self.pair[1].numpy()
        errors = self.by_window(np.stack([squares(values - outputs) for values in reconstructions]))
        spread = self.by_window(squares(centred(outputs)))
        rises, divergences = self.losses(reconstructions, progress)
        return {"fvu": self.ratio(errors, spread), "delta_ce": self.mean(rises), "kl": self.mean(divergences)}


def table_row(estimates: Estimates, row: int) -> dict[str, float]:
    """One reconstruction's values, with 95% intervals in `NAME_low` and `NAME_high`."""
    return {key: value for name, each in estimates.items() for key, value in each[row].columns(name).items()}


def dictionary_part(option: str, opened: Opened, placed: Placed) -> PartialResult:
    """What a result records of the dictionary that this option named."""
    inputs = {option: opened.dictionary.digest()}
    return PartialResult(warnings=placed.warnings, inputs=inputs, provenance=opened.provenance)

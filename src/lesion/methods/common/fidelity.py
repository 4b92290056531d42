"""How faithful reconstructions of one site are, on held-out windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lesion.data.corpus.windows import resampling
from lesion.data.tokens.examples import Tokens
from lesion.dictionaries.codes import Values, centred, squares
from lesion.dictionaries.site_values import read_site
from lesion.dictionaries.splicing import spliced_losses
from lesion.engine.forward.runner import Runner
from lesion.errors import LesionError
from lesion.progress import Progress
from lesion.sites import Site
from lesion.stats.bootstrap import Floats

MEASURES = ("fvu", "delta_ce", "kl")


@dataclass(frozen=True)
class Estimate:
    """Of one quantity for several reconstructions. All share their draws, so differences are paired."""

    value: Floats
    """[reconstructions]."""
    draws: Floats
    """[reconstructions, DRAWS]."""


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

    def mean(self, values: Floats) -> Estimate:
        """Of [reconstructions, windows] values."""
        return Estimate(values.mean(-1), self.bootstrap.means(values))

    def ratio(self, above: Floats, below: Floats) -> Estimate:
        """Of two means over windows. NaN where the second is zero."""
        top, bottom = self.mean(above), self.mean(below)
        with np.errstate(divide="ignore", invalid="ignore"):
            return Estimate(top.value / bottom.value, top.draws / bottom.draws)

    def losses(self, reconstructions: Sequence[Values], progress: Progress) -> tuple[Floats, Floats]:
        """[reconstructions, windows] the rise in cross-entropy and the KL when each is spliced in."""
        found = spliced_losses(self.runner, self.site.point, self.windows, reconstructions, progress)
        if not np.isfinite(found).all():
            raise LesionError(
                f"With the reconstruction at {self.site}, the logits overflow. Use --dtype float32."
            )
        return found

    def measure(self, reconstructions: Sequence[Values], progress: Progress) -> dict[str, Estimate]:
        """The unexplained variance, and the two `losses`."""
        outputs = self.pair[1].numpy()
        errors = self.by_window(np.stack([squares(own - outputs) for own in reconstructions]))
        spread = self.by_window(squares(centred(outputs)))
        rises, divergences = self.losses(reconstructions, progress)
        return dict(
            zip(MEASURES, (self.ratio(errors, spread), self.mean(rises), self.mean(divergences)), strict=True)
        )

    def columns(self, estimates: dict[str, Estimate]) -> pd.DataFrame:
        """A row for each reconstruction, with 95% intervals in `NAME_low` and `NAME_high`."""
        columns: dict[str, Floats] = {}
        for name, own in estimates.items():
            low, high = self.bootstrap.interval(own.draws)
            columns |= {name: own.value, f"{name}_low": low, f"{name}_high": high}
        return pd.DataFrame(columns)

    def table(self, reconstructions: Sequence[Values], progress: Progress) -> pd.DataFrame:
        return self.columns(self.measure(reconstructions, progress))

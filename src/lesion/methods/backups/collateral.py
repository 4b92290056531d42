"""The cost on ordinary text of each knock-out, beside random ones."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from lesion.methods.backups.case import Case
from lesion.methods.common.collateral import RANDOM_SETS, Collateral
from lesion.methods.common.controls import Controls
from lesion.units import Target


def damage(
    case: Case, collateral: Collateral, removed: Mapping[str, list[Target]], controls: Controls | None
) -> pd.DataFrame:
    """The rise in loss, in nats a token, for each set and for the primaries with random sets."""
    random = [case.primary + units for units in controls.sets[:RANDOM_SETS]] if controls else []
    loss, rises = collateral.rises([*removed.values(), *random], case.replacement)
    names, means, draws, n = list(removed), rises.mean(1), collateral.bootstrap.means(rises), len(removed)
    if controls:
        names.append("primary+random")
        means = np.append(means[:n], means[n:].mean())
        draws = np.vstack([draws[:n], controls.pooled(draws[n:])])
    low, high = collateral.bootstrap.interval(draws)
    return pd.DataFrame(
        {"removed": names, "loss": loss + means, "rise": means, "rise_low": low, "rise_high": high}
    )

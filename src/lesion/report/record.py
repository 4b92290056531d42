"""The content of a result, which is all that a report is drawn from."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from lesion.units import UNIT_KINDS, UnitKind


@dataclass(eq=False, repr=False, kw_only=True)
class Record:
    """`lesion.Result` adds the ways to save and to show it."""

    kind: str
    """The analysis, named as its command."""
    summary: dict[str, Any]
    """The headline values. `finding` gives them in plain words."""
    settings: dict[str, Any]
    provenance: dict[str, Any]
    """The model, the input's hash, library versions and the seed."""
    warnings: list[str] = field(default_factory=list)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Per-prompt values."""


def unit_kind(result: Record) -> UnitKind | None:
    """The unit table's row for the result's `--units`. The residual stream and routes have none."""
    return next((row for row in UNIT_KINDS if row.plural == result.settings.get("units", "heads")), None)

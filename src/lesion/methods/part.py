"""A piece of a result."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Part:
    """What one analysis adds to the result."""

    summary: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __or__(self, other: "Part") -> "Part":
        return Part(self.summary | other.summary, self.tables | other.tables, self.warnings + other.warnings)

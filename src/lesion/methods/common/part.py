"""A result, put together from what each step of a method adds to it."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from lesion._version import __version__
from lesion.data.corpus.corpus import Corpus
from lesion.methods.common.options import Options
from lesion.results.result import Result


@dataclass(frozen=True)
class PartialResult:
    """`a | b` has all that the two have. Where they share a key, `b` wins."""

    summary: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that only the run could settle, such as an ablation that was left to the prompts."""
    inputs: dict[str, str] = field(default_factory=dict)
    """Each input's SHA-256, by its option's name."""
    provenance: dict[str, Any] = field(default_factory=dict)
    subfolders: dict[str, Callable[[Path], None]] = field(default_factory=dict)
    """What writes each, by its name."""

    @classmethod
    def of_text(cls, corpora: Mapping[str, Corpus]) -> "PartialResult":
        warnings = [warning for corpus in corpora.values() for warning in corpus.warnings]
        return cls(warnings=warnings, inputs={name: corpus.digest for name, corpus in corpora.items()})

    def __or__(self, other: "PartialResult") -> "PartialResult":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return PartialResult(*(a + b if isinstance(a, list) else a | b for a, b in pairs))

    def finish(self, options: Options, about_model: dict[str, Any], finding: str) -> Result:
        """`about_model` is from `Model.describe`, which reads every weight, so call that only once."""
        versions = {"lesion": __version__, "python": platform.python_version()}
        versions |= {name: version(name) for name in ("torch", "transformers", "numpy")}
        provenance = {"model": about_model, "inputs": self.inputs, "versions": versions, "seed": options.seed}
        return Result(
            kind=options.command,
            summary={"finding": finding} | self.summary,
            settings=options.settings() | self.settings,
            provenance=provenance | self.provenance,
            warnings=list(dict.fromkeys(self.warnings)),
            tables=self.tables,
            arrays=self.arrays,
            _attachments=self.subfolders,
        )

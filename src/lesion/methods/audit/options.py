"""The options of an audit, and each check's threshold."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from lesion.errors import LesionError, quote
from lesion.methods.common.declaring import (
    Option,
    choice,
    count,
    items,
    listed,
    number,
    one_of,
    refuse_if,
    switch,
)
from lesion.methods.common.options import ABLATIONS, DictionaryOptions, PromptOptions, TextOptions
from lesion.methods.probes.options import TARGET_KINDS
from lesion.units import HOLDERS, NOUNS, UNITS, Kind

if TYPE_CHECKING:
    from lesion.methods.audit.claim import ClaimedCircuit

Band = tuple[float, float]
"""The least and the most that pass."""
_MAX_UNITS = 40


class Threshold(NamedTuple):
    default: Band | None
    """None is a limit that the check works out from the metric, the circuit's size or the control."""
    below: float = 1
    """A user's must be. A larger share is a percentage without its sign, which would pass anything."""
    upper: bool = False
    """Whether a single number is the most that passes, and not the least."""


THRESHOLDS = {
    "competent": Threshold(None),
    "necessary": Threshold((0.5, math.inf), below=5),
    "sufficient": Threshold((0.7, 1.3), below=5),
    "faithful": Threshold((0.5, math.inf)),
    "complete": Threshold((-math.inf, 0.1), upper=True),
    "minimal": Threshold(None),
    "specific": Threshold(None, below=math.inf, upper=True),
    "robust": Threshold((-math.inf, 0.05), upper=True),
    "retrieval": Threshold((0.5, math.inf)),
    "dictionary": Threshold((0.7, 1.3), below=5),
    "probe": Threshold((0.1, math.inf)),
}
"""Every check, in the order of the report. `checks.order.CHECKS` has the function of each."""


def _claim(circuit: Any) -> "ClaimedCircuit":
    from lesion.methods.audit.claim import read_claim

    return read_claim(circuit)


def _kinds(value: object) -> list[str]:
    named = set(map(one_of(list(UNITS)), items(value)))
    return [name for name in UNITS if name in named]


def _checks(value: object) -> list[str]:
    return list(dict.fromkeys(map(one_of(list(THRESHOLDS)), items(value))))


def _thresholds(value: object) -> dict[str, Band]:
    pairs = (
        value.items() if isinstance(value, Mapping) else [str(x).partition("=")[::2] for x in items(value)]
    )
    return {name: _band(one_of(list(THRESHOLDS))(name), given) for name, given in pairs}


def _spell_thresholds(bands: dict[str, Band]) -> list[str] | None:
    return [
        f"{name}={':'.join(map(repr, filter(math.isfinite, band)))}" for name, band in bands.items()
    ] or None


def _band(name: str, given: object) -> Band:
    parts = given.split(":") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
    ends, (default, most, upper) = [_number(part) for part in parts], THRESHOLDS[name]
    is_range = default is not None and all(map(math.isfinite, default))
    if is_range and len(ends) == 2 and 0 <= ends[0] < ends[1] < most:
        return ends[0], ends[1]
    if len(ends) == 1 and 0 < ends[0] < most:
        return (-math.inf, ends[0]) if upper else (ends[0], math.inf)
    example = f"{name}=0.8:1.2 or {name}=80%" if is_range else f"{name}=0.2"
    example += f" or {name}=20%" * (not is_range and math.isfinite(most))
    limit = f" and under {most}" * math.isfinite(most)
    raise LesionError(
        f"The threshold of {name} is {quote(given)}. Give a number above 0{limit}, as in {example}."
    )


def _number(value: object) -> float:
    """NaN if it is none."""
    if isinstance(value, str) and (
        found := re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-?[0-9]{1,2})?)(%?)", value.strip())
    ):
        return float(found[1]) / (100 if found[2] else 1)
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan


@dataclass(kw_only=True)
class AuditOptions(DictionaryOptions, TextOptions, PromptOptions):
    """Test the claim that a circuit does a task. Is it necessary, sufficient, complete and minimal?"""

    command = function = "audit"
    tables = (
        *("checks", "levels", "members", "takeover", "gaps", "variants", "controls", "worst"),
        *("proposal", "repair", "repair_checks", "prompts"),
    )

    circuit: "Option[ClaimedCircuit | None]" = listed(
        None,
        "The claim, such as L9H9,L8MLP,L7H3@end, or a file of units or edges, or an earlier result. "
        "By default a circuit is proposed on part of the prompts, and audited on the rest.",
        "UNITS",
        _claim,
        spell=lambda claim: claim.setting,
        python="It may also be a mapping from roles to units.",
    )
    nodes: Option[bool] = switch(
        False, "Audit the heads and MLPs that a circuit's edges touch, and not the edges."
    )
    units: Option[list[str] | None] = listed(
        None, f"The kinds to propose from, among {', '.join(UNITS)}. By default heads.", "KINDS", _kinds
    )
    max_units: Option[int | None] = count(None, f"The largest circuit to propose. By default {_MAX_UNITS}.")
    ablation: Option[str | None] = choice(
        None, ABLATIONS, "By default resample with counterfactuals, else mean."
    )
    thresholds: Option[dict[str, Band] | None] = listed(
        None,
        "Those to change, as in necessary=0.8,sufficient=0.9:1.1.",
        "CHECK=VALUE",
        _thresholds,
        spell=_spell_thresholds,
        python='It may also be a mapping, as in {"necessary": 0.8, "sufficient": (0.9, 1.1)}.',
    )
    skip: Option[list[str] | None] = listed(None, "Checks to leave out.", "CHECKS", _checks)
    holdout: Option[float] = number(
        0.5, "The share of prompts on which to measure what was picked on the others.", least=0, below=1
    )
    group_by: Option[str | None] = Option(
        None, "The column whose groups `robust` compares. By default one named template.", "COLUMN"
    )
    exact: Option[bool] = switch(False, "Measure every unit, instead of screening and verifying the leaders.")
    target: Option[str | None] = Option(None, "Also test that this label is represented and used.", "COLUMN")
    kind: Option[str] = choice("auto", TARGET_KINDS, "How to read the target.")
    needle: Option[str | None] = Option(
        None,
        "Also test that the circuit retrieves from this text. By default a column named needle.",
        "COLUMN",
    )

    @cached_property
    def claim(self) -> "ClaimedCircuit | None":
        """What is audited of `circuit`."""
        return self.circuit.as_nodes() if self.circuit and self.nodes else self.circuit

    @property
    def of_edges(self) -> bool:
        return bool(self.claim and self.claim.source.edges)

    @property
    def kinds(self) -> list[Kind]:
        """Those of the circuit, or of its edges' ends, or to propose it from."""
        given = self.claim.roles if self.claim else ()
        if self.of_edges:
            return [Kind.HEADS, Kind.MLP_OUT]
        return sorted({unit.kind for unit in given} | {UNITS[name] for name in self.units or ()})

    @property
    def bands(self) -> dict[str, Band]:
        defaults = {name: threshold.default for name, threshold in THRESHOLDS.items() if threshold.default}
        return defaults | (self.thresholds or {})

    def wants(self, check: str) -> bool:
        return check not in (self.skip or ())

    def check(self) -> None:
        refuse_if(
            self.circuit and (self.units or self.max_units),
            "--units and --max-units shape a proposed circuit. Leave them out, or leave out --circuit.",
        )
        refuse_if(
            self.nodes and not (self.circuit and self.circuit.source.edges),
            "--nodes is for a --circuit that is made of edges. Leave it out.",
        )
        refuse_if(
            self.exact and self.of_edges,
            "There are too many edges for --exact. Leave it out, or audit their heads and MLPs with --nodes.",
        )
        if not self.circuit:
            self.units, self.max_units = self.units or "heads", self.max_units or _MAX_UNITS
            for inner, outer in HOLDERS.items():
                refuse_if(
                    {inner, outer} <= set(self.kinds),
                    f"{NOUNS[outer]}s are made of {NOUNS[inner]}s, so propose from one or the other.",
                )
        refuse_if(
            {Kind.EXPERTS, Kind.MLP_OUT} <= set(self.kinds),
            "An MLP cannot be ablated around some of its experts. Give experts or MLPs, and not both.",
        )
        refuse_if(
            Kind.FEATURES in self.kinds and self.dictionary is None,
            "Features belong to a dictionary. Give it with --dictionary.",
        )
        refuse_if(
            self.dictionary is None and self.site is not None,
            "--site says where a dictionary sits. Give the dictionary with --dictionary.",
        )

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({} if self.target else {"kind": None})

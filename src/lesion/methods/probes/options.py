"""The options of a probe."""

from dataclasses import dataclass
from typing import Any

from lesion.methods.common.declaring import (
    REQUIRED,
    BadValueError,
    Option,
    choice,
    items,
    listed,
    number,
    refuse_if,
    switch,
)
from lesion.methods.common.options import LAYERS, PromptOptions, holdout
from lesion.units import CONTINUATION, Place, parse_place, spell_place

TARGET_KINDS = ("auto", "numeric", "log", "categorical")
_THRESHOLD = 0.02


def column_name(name: object) -> str:
    from lesion.data.files.columns import normalise

    if not isinstance(name, str) or not name.strip():
        raise BadValueError("Give the name of a column.")
    return normalise(name)


def _columns(names: object) -> list[str]:
    if isinstance(names, str):  # A column's name may hold spaces, so only commas separate them.
        names = [name for name in names.split(",") if name.strip()]
    return list(dict.fromkeys(map(column_name, items(names))))


def _places(at: object) -> list[Place]:
    """An empty list is each position."""
    if isinstance(at, str) and at.strip().lower() == "each":
        return []
    places = [parse_place(place) for place in items(at)]
    if any(place is None or CONTINUATION in place for place in places):
        raise BadValueError("A probe reads one token of the prompt. Give positions, names of spans, or each.")
    return places


@dataclass(kw_only=True)
class ProbeOptions(PromptOptions):
    """Fit linear probes, and test what they find. Can a label be read, and does the model use it?"""

    command = function = "probe"
    tables = ("sites", "effects", "cuts", "patches", "routes", "sensitivity", "route_circuit", "prompts")

    target: Option[str] = Option(REQUIRED, "The column of labels to probe for.", "COLUMN", column_name)
    kind: Option[str] = choice("auto", TARGET_KINDS, "How to read the target. log is sign(y) log(1 + |y|).")
    at: Option[list[Place] | None] = listed(
        None,
        "Positions or spans, such as -1,subject; or each. By default every span and the last token.",
        "POSITIONS",
        _places,
        spell=lambda places: [spell_place(place) for place in places] or "each",
    )
    layers: Option[list[int] | None] = LAYERS
    group_by: Option[str | None] = Option(
        None,
        "Rows that agree in this column stay in one fold. By default near-duplicates do.",
        "COLUMN",
        column_name,
    )
    holdout: Option[float] = holdout(0.3)
    margin: Option[float] = number(0.1, "An effect under this share of the whole site's is none.", below=1)
    all_sites: Option[bool] = switch(
        False, "Test the use wherever a probe works, not only at the last token and the most decodable sites."
    )
    untrained: Option[bool] = switch(
        True, "Probe an untrained copy as a control. It is as large as the model."
    )
    routes: Option[bool] = switch(False, "Cut, patch and search the attention routes between the positions.")
    factors: Option[list[str] | None] = Option(
        None,
        "Patch routes from donors that differ in just one of these columns. By default the target.",
        "COLUMNS",
        _columns,
    )
    threshold: Option[float] = number(
        _THRESHOLD, "The accuracy that a cut must cost for the search to keep its route.", below=1
    )

    def check(self) -> None:
        from lesion.methods.probes.split import Distinct
        from lesion.methods.probes.variables import read_target

        refuse_if(
            (self.routes or self.all_sites) and not self.holdout,
            "--routes and --all-sites need held-out prompts. Raise --holdout.",
        )
        refuse_if(
            (self.factors or self.threshold != _THRESHOLD) and not self.routes,
            "--factors and --threshold are options of --routes. Pass that too.",
        )
        if self.routes:
            self.factors = self.factors or [self.target]
        if self.source:  # A built-in task has no prompts until there is a tokenizer.
            read_target(Distinct(self.source.prompts, self.target).prompts, self.target, self.kind, [])

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"threshold": self.threshold if self.routes else None}

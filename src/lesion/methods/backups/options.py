"""The options of a backup search."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lesion.methods.common.declaring import (
    BadValueError,
    Option,
    choice,
    count,
    listed,
    number,
    path_of,
    refuse_if,
    spell_all,
    switch,
)
from lesion.methods.common.options import ABLATIONS, DictionaryOptions, PromptOptions, TextOptions, holdout
from lesion.units import NOUNS, UNITS, Kind, Target, parse_units

if TYPE_CHECKING:
    from lesion.results.result import Result

FOUND = "found"
MOST_IN_SYNERGY = 24


def _units(values: object) -> list[Target]:
    if not (units := parse_units(values)):
        raise BadValueError("The list is empty. Name some units, or leave it out.")
    return units


def _synergy(values: object) -> list[Target]:
    """An empty list stands for the primaries and the backups that are found."""
    units = [] if isinstance(values, str) and values.strip().lower() == FOUND else _units(values)
    refuse_if(
        len(units) > MOST_IN_SYNERGY,
        f"Synergy measures every pair, so it takes at most {MOST_IN_SYNERGY} units.",
    )
    return units


@dataclass(kw_only=True)
class BackupOptions(DictionaryOptions, TextOptions, PromptOptions):
    """Self-repair: find what takes over from ablated units. They may be heads, MLPs or smaller units."""

    command, function = "backups", "find_backups"

    primary: Option[object] = Option(
        None,
        "What to remove, such as L9H9,L9MLP,L8N838,F1234. Or a retrieval result's folder, for its heads and, "
        "unless others are given, its trials. By default, up to three units that write the answer directly.",
        "UNITS",
        typed=list[str],
        python="It may also be the retrieval result itself.",
    )
    units: Option[str] = choice("heads", UNITS, "The kind of candidate.")
    ablation: Option[str] = choice(
        "zero", ABLATIONS, "What replaces a unit's output: zeros, its mean, or its value on another prompt."
    )
    exact: Option[bool] = switch(False, "Measure every unit, instead of screening and verifying the leaders.")
    holdout: Option[float] = holdout(0.25)
    min_gain: Option[float] = number(
        1.25, "A backup's effect must grow this many times as much as the typical unit's.", least=1
    )
    positions: Option[str] = choice(
        "last",
        ("last", "earlier", "all"),
        "Where the output is compared. earlier is all tokens but the last.",
    )
    top_logits: Option[int | None] = count(
        None, "Compare the output on only this many of the intact model's likeliest tokens.", least=2
    )
    compare: Option[bool] = switch(False, "Also rank the candidates by the paper's baselines.")
    known: Option[list[Target] | None] = listed(
        None, "Known backups, to score each ranking on. Implies --compare.", "UNITS", _units, spell=spell_all
    )
    synergy: Option[list[Target] | None] = listed(
        None,
        f"Measure each pair of these units. Or {FOUND}, for the primaries and the backups.",
        "UNITS",
        _synergy,
        spell=lambda units: spell_all(units) or FOUND,
    )
    until_gone: Option[bool] = switch(
        False, "Search again without all that was found, until the behaviour is gone or nothing grows."
    )

    @property
    def kind(self) -> Kind:
        return UNITS[self.units]

    @property
    def tables(self) -> list[str]:  # type: ignore[override]
        names = ["scores", "screen", "proposal", "prompts"]
        names += ["knockout", "controls", "wake_up", "hand_off", "freezing", "collateral"]
        names += ["comparison", "baselines", "paired_tests"] * self.compare
        names += ["synergy", "dormancy"] * (self.synergy is not None)
        return names + ["removal", "rounds"] * self.until_gone

    @cached_property
    def retrieval(self) -> "Result | None":
        from lesion.methods.backups.retrieved import read_retrieval

        return read_retrieval(self.primary)

    @cached_property
    def primaries(self) -> list[Target]:
        """Empty if they are to be proposed."""
        if self.primary is None:
            return []
        units = parse_units(self.retrieval.summary["heads"] if self.retrieval else self.primary)
        refuse_if(
            not units, "The list of primaries is empty. Name some, or leave it out to have them proposed."
        )
        return units

    @property
    def named(self) -> list[Target]:
        return [*self.primaries, *(self.known or ()), *(self.synergy or ())]

    def check(self) -> None:
        self.on_trials = self.retrieval is not None and self.prompts is None and self.task is None
        """Whether the prompts are the retrieval result's."""
        if self.retrieval and self.on_trials:
            from lesion.methods.backups.retrieved import right_trials

            chat, bos = self.retrieval.settings["chat"], self.retrieval.settings["bos"]
            refuse_if(
                (self.chat and not chat) or (self.bos and not bos),
                "The retrieval result's trials are run as they were then. Leave out --chat and --bos.",
            )
            self.prompts, self.chat, self.bos = right_trials(self.retrieval), chat, bos
        self.compare = self.compare or self.known
        for unit in self.known or ():
            refuse_if(
                unit.kind is not self.kind,
                f"The known backup {unit} cannot be ranked among {NOUNS[self.kind]}s. Change --units.",
            )
        features = Kind.FEATURES in (self.kind, *(unit.kind for unit in self.named))
        refuse_if(
            features and self.dictionary is None,
            "Features belong to a dictionary. Give it with --dictionary.",
        )
        refuse_if(
            not features and (self.dictionary is not None or self.site is not None),
            "--dictionary and --site need --units features, or a feature such as F1234 as a primary.",
        )

    def settings(self) -> dict[str, Any]:
        trials_from = path_of(self.primary) if self.on_trials else None
        return super().settings() | {"primary": spell_all(self.primaries) or None, "retrieval": trials_from}

"""The options of a search for a direction."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lesion.errors import LesionError
from lesion.methods.common.declaring import (
    BadValueError,
    Option,
    choice,
    count,
    items,
    listed,
    number,
    path,
    refuse_if,
    switch,
)
from lesion.methods.common.options import LAYERS, DictionaryOptions, PromptOptions, TextOptions
from lesion.methods.probes.options import column_name
from lesion.units import CONTINUATION, SITES, Kind, Place, Target, parse_place, parse_target, spell_place

if TYPE_CHECKING:
    from lesion.methods.directions.files import GivenDirection

MEAN, PROBE, DAS = "mean", "probe", "das"
KINDS = {kind.word: kind for kind in (*SITES, Kind.HEADS, Kind.NEURONS)}
_STEPS = 64


def _places(at: object) -> list[Place]:
    places = list(dict.fromkeys(map(parse_place, items(at))))
    if any(CONTINUATION in re.split(r"\W", spell_place(place)) for place in places):
        raise BadValueError("A direction is read in the prompt. Give positions, or names of spans.")
    return places


def read_site(value: object) -> Target | Kind:
    """One activation, or a kind of activation in any layer."""
    if isinstance(value, str) and value.strip().lower() in KINDS:
        return KINDS[value.strip().lower()]
    site = parse_target(value)
    if site.kind not in KINDS.values() or site.at or (site.kind is Kind.NEURONS and site.index is not None):
        raise LesionError(
            f"--site cannot be {site}. Give a head, or one of {', '.join(KINDS)}, as in 8.resid_post. "
            "Positions go in --at."
        )
    return site


@dataclass(kw_only=True)
class DirectionOptions(DictionaryOptions, TextOptions, PromptOptions):
    """Find a direction or a steering vector, and test it. Does the model use it, and does it steer?"""

    command, function = "direction", "find_direction"
    tables = ("checks", "sites", "patches", "dose", "responses", "samples", "prompts")

    target: Option[str | None] = Option(
        None,
        "The column of classes. Without it, the prompts are set against their counterfactuals, or else the "
        "answers against the wrong answers.",
        "COLUMN",
        column_name,
    )
    method: Option[str | None] = choice(
        None, (MEAN, PROBE, DAS), "How to find it. By default, as the difference of the classes' means."
    )
    direction: Option[Any] = path(
        None,
        "Test this instead: a tensor in a .safetensors, .npy or .pt file, an earlier result, or a feature "
        "of --dictionary, as in F123.",
        "It may also be a tensor or an array.",
    )
    site: Option[str | None] = Option(
        None,
        "An activation, such as 8.neurons; or a kind, to search its layers. By default resid_post.",
        "SITE",
    )
    layers: Option[list[int] | None] = LAYERS
    at: Option[list[Place] | None] = listed(
        None,
        "Positions or spans to try. By default the last token, and the last of each span.",
        "POSITIONS",
        _places,
        spell=lambda places: [*map(spell_place, places)],
    )
    rank: Option[int | None] = count(
        None, "The subspace's size. By default one less than the classes.", most=256
    )
    steps: Option[int | None] = count(None, f"Steps of training for DAS. By default {_STEPS}.", most=100_000)
    strength: Option[float | None] = number(
        None, "The multiple of the vector to steer with. By default the largest that costs at most 0.1 nats."
    )
    holdout: Option[float] = number(0.5, "The share of prompts on which to test it.", below=1)
    group_by: Option[str | None] = Option(
        None,
        "Rows that agree in this column stay on one side. By default templates do.",
        "COLUMN",
        column_name,
    )
    untrained: Option[bool] = switch(True, "Repeat the search on an untrained model, as a control.")

    @cached_property
    def given(self) -> "GivenDirection | None":
        from lesion.methods.directions.files import read_direction

        site = read_site(self.site) if self.site and not self.opened else None
        return None if self.direction is None else read_direction(self.direction, self.opened, site)

    def check(self) -> None:
        given = self.direction is not None
        refuse_if(
            given and (self.method or self.rank or self.steps),
            "--method, --rank and --steps are for finding one. Leave them out, or leave out --direction.",
        )
        refuse_if(
            self.dictionary is not None and not given, "--dictionary needs a feature, as in --direction F123."
        )
        refuse_if(
            self.metric is not None, "A direction is judged by the answers' log-odds. Leave out --metric."
        )
        refuse_if(self.steps and self.method != DAS, "--steps needs --method das.")
        refuse_if(
            self.layers and self.site and isinstance(read_site(self.site), Target),
            f"--site {self.site} names its layer. Leave out --layers, or give only the kind of activation.",
        )
        if self.site and self.dictionary is None:
            read_site(self.site)
        self.method = None if given else self.method or MEAN
        self.steps = self.steps or (_STEPS if self.method == DAS else None)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"site": self.site}

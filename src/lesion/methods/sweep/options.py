"""The options of a sweep."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lesion.errors import LesionError
from lesion.methods.common.declaring import (
    BadValueError,
    Option,
    choice,
    count,
    items,
    listed,
    refuse_if,
    spell_all,
    switch,
)
from lesion.methods.common.options import ABLATIONS, LAYERS, DictionaryOptions, PromptOptions
from lesion.units import (
    SCALARS,
    SITES,
    UNITS,
    Kind,
    Place,
    Target,
    parse_place,
    parse_target,
    parse_targets,
    spell_place,
)

if TYPE_CHECKING:
    from lesion.methods.interventions.making import EditsLike

PORTS = {"queries": Kind.Q, "keys": Kind.K, "values": Kind.V}
MIXABLE = {"heads": Kind.HEADS, "mlps": Kind.MLP_OUT} | PORTS
RESTORE = "restore"
_KINDS = UNITS | {"residual": Kind.RESID_PRE, "routes": Kind.ROUTE}
_SITES = {kind.word: kind for kind in SITES}
EACH: list[Place] = []
"""Each position in turn."""


def _units(value: object) -> str:
    """One kind, or a list of the kinds that can be mixed and of units' names."""
    found = [str(parse_target(item)) if isinstance(item, tuple) else item for item in items(value)]
    if len(found) == 1 and found[0] in _KINDS:
        return str(found[0])
    if alone := [item for item in found if item in _KINDS and item not in MIXABLE]:
        raise BadValueError(f"Sweep {alone[0]} by themselves, or name single ones.")
    if len(found) == 1 and re.fullmatch("[A-Za-z]*", str(found[0])) and found[0] not in (*MIXABLE, "embed"):
        raise BadValueError(f"Use one of: {', '.join(_KINDS | PORTS)}. Or list units, as in L9H9,L8MLP.")
    return ",".join(dict.fromkeys(str(item if item in MIXABLE else parse_target(item)) for item in found))


def _places(value: object) -> list[Place]:
    return EACH if (found := items(value)) == ["each"] else list(dict.fromkeys(map(parse_place, found)))


def _spell_places(places: list[Place]) -> list[str]:
    return [spell_place(place) for place in places] or ["each"]


def _receivers(value: object) -> list[Target]:
    """An empty list is the logits."""
    if (found := items(value)) == ["logits"]:
        return []
    receivers = list(dict.fromkeys(parse_targets(found).values()))
    if others := [receiver for receiver in receivers if receiver.kind not in (Kind.Q, Kind.K, Kind.V)]:
        raise LesionError(
            f"A path cannot end at {others[0]}. Give logits, or the queries, keys or values of heads, "
            "as in L9H9.q,L9H6.q."
        )
    return receivers


@dataclass(kw_only=True)
class SweepOptions(DictionaryOptions, PromptOptions):
    """Activation patching, ablation and path patching. One unit is changed at a time, to map its effect."""

    command = function = "sweep"
    tables = ("scores", "screen", "prompts")

    units: Option[str] = listed(
        "heads",
        f"What to edit: one of {', '.join(_KINDS)}. Or a list of {', '.join(MIXABLE)} and named units.",
        "UNITS",
        _units,
    )
    ablation: Option[str | None] = choice(
        None,
        (*ABLATIONS, RESTORE),
        "What replaces a unit: zeros, its mean, its value on the counterfactual, or its intact value. "
        "The default is restore with --noise, or resample if the prompts have counterfactuals, else zero.",
    )
    denoise: Option[bool] = switch(False, "Run the counterfactual, and restore each unit from the prompt.")
    noise: Option[str | None] = Option(
        None,
        "Causal tracing: add noise to the embeddings at this span, and restore each unit.",
        "SPAN",
        lambda value: spell_place(parse_place(value)),
    )
    edits: "Option[EditsLike]" = Option(
        None, "Edits that stay on while each unit is edited, as for `lesion.run`.", spell=None, typed=None
    )
    window: Option[int] = count(1, "Edit each unit in this many layers at once, around its own.")
    at: Option[list[Place] | None] = listed(
        None,
        "Positions or spans to try one by one, such as -1,subject; or all (at once); or each. "
        "The default is each for the residual and for routes' queries, else all.",
        "POSITIONS",
        _places,
        spell=_spell_places,
    )
    keys: Option[list[Place] | None] = listed(
        None, "Likewise, the keys of routes. The default is each.", "POSITIONS", _places, spell=_spell_places
    )
    site: Option[str | None] = Option(
        None,
        "For the residual: resid_pre (the default), resid_mid, resid_post, attn_out or mlp_out. "
        "For features: the dictionary's, such as 6.resid_pre, if its file does not say.",
        "NAME",
    )
    layers: Option[list[int] | None] = LAYERS
    to: Option[list[Target] | None] = listed(
        None,
        "Patch only the path to logits, or to heads, such as L9H9.q,L9H6.q.",
        "RECEIVERS",
        _receivers,
        spell=lambda receivers: spell_all(receivers) or ["logits"],
    )
    freeze_mlps: Option[bool] = switch(False, "Keep that path out of the MLPs too.")
    attribution: Option[bool] = switch(False, "Edit nothing, and split the metric into what each part wrote.")
    exact: Option[bool] = switch(False, "Measure every unit, instead of screening and verifying the leaders.")

    @property
    def kind(self) -> Kind | None:
        """None for a list."""
        return _SITES[str(self.site)] if self.units == "residual" else _KINDS.get(self.units)

    @property
    def has_base(self) -> bool:
        return bool(self.edits or self.noise)

    def _check_base(self) -> None:
        self.ablation = self.ablation or (RESTORE if self.noise and not self.denoise else None)
        refuse_if(
            self.ablation == RESTORE and not self.has_base,
            "Nothing would be there to restore. Give --noise, or edits from Python.",
        )
        refuse_if(
            (self.has_base or self.window > 1) and (self.to is not None or self.attribution),
            "--to and --attribution start from the intact model. Leave out --noise, --window and edits.",
        )
        refuse_if(
            self.window > 1 and self.kind in SCALARS,
            "A neuron, expert or feature is in one layer, so leave out --window.",
        )

    def check(self) -> None:
        units, features = self.units, self.units == "features"
        whole = set(units.split(",")) <= {"heads", "mlps"}
        self._check_base()
        if self.denoise or self.attribution:
            self.ablation = self.ablation or ("resample" if self.denoise else "zero")
        refuse_if(
            self.denoise and self.ablation != "resample",
            f"--denoise patches, so it cannot take --ablation {self.ablation}.",
        )
        refuse_if(features and self.dictionary is None, "--units features needs --dictionary.")
        refuse_if(self.dictionary is not None and not features, "--dictionary needs --units features.")
        refuse_if(features and self.layers, "A dictionary is in one layer, so leave out --layers.")
        if self.site is not None and not features:
            refuse_if(self.site not in _SITES, f"The residual's --site is one of: {', '.join(_SITES)}.")
            refuse_if(units != "residual", "--site needs --units residual or features.")
        refuse_if(self.keys is not None and units != "routes", "--keys needs --units routes.")
        senders = (
            MIXABLE.get(item) or _KINDS.get(item) or parse_target(item).kind for item in units.split(",")
        )
        refuse_if(
            self.to is not None and not set(senders) <= {Kind.HEADS, Kind.MLP_OUT},
            "--to needs --units heads or mlps.",
        )
        refuse_if(self.freeze_mlps and self.to is None, "--freeze-mlps needs --to.")
        refuse_if(self.attribution and not whole, "--attribution covers heads and MLPs only.")
        refuse_if(
            self.attribution and (self.ablation, self.at, self.layers, self.to) != ("zero", None, None, None),
            "--attribution edits nothing, so leave out --ablation, --denoise, --at, --layers and --to.",
        )
        if self.at is None and not self.attribution:
            self.at = "each" if units in ("residual", "routes") else "all"
        if self.keys is None and units == "routes":
            self.keys = "each"
        if self.site is None and units == "residual":
            self.site = "resid_pre"

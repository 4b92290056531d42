"""The options of a sweep."""

from dataclasses import dataclass

from lesion.errors import LesionError
from lesion.methods.common.declaring import Option, choice, items, listed, refuse_if, spell_all, switch
from lesion.methods.common.options import ABLATIONS, LAYERS, DictionaryOptions, PromptOptions
from lesion.units import SITES, UNITS, Kind, Place, Target, parse_place, parse_targets, spell_place

_KINDS = UNITS | {"residual": Kind.RESID_PRE, "routes": Kind.ROUTE}
_SITES = {kind.word: kind for kind in SITES}
EACH: list[Place] = []
"""Each position in turn."""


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
    """Ablate or patch one unit at a time, and map what each does to the metric."""

    command = function = "sweep"
    tables = ("scores", "screen", "prompts")

    units: Option[str] = choice("heads", _KINDS, "What to edit.")
    ablation: Option[str | None] = choice(
        None,
        ABLATIONS,
        "What replaces a unit: zeros, its mean, or its value on the counterfactual. "
        "The default is resample if the prompts have counterfactuals, else zero.",
    )
    denoise: Option[bool] = switch(False, "Run the counterfactual, and restore each unit from the prompt.")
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
    exact: Option[bool] = switch(
        False, "Measure every neuron, feature or route, instead of screening and verifying the leaders."
    )

    @property
    def kind(self) -> Kind:
        return _SITES[str(self.site)] if self.units == "residual" else _KINDS[self.units]

    def check(self) -> None:
        units, features, whole = self.units, self.units == "features", self.units in ("heads", "mlps")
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
        refuse_if(self.to is not None and not whole, "--to needs --units heads or mlps.")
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

"""What a sweep is asked to do. It needs no model, so a command can check it first."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lesion.errors import LesionError
from lesion.methods import options
from lesion.targets import SITES, Kind, Place, Target, parse_place, parse_targets, spell_place

UNITS = {
    "heads": Kind.HEADS,
    "mlps": Kind.MLP_OUT,
    "neurons": Kind.NEURONS,
    "features": Kind.FEATURES,
    "residual": Kind.RESID_PRE,
    "routes": Kind.ROUTE,
}
PlacesLike = int | str | Iterable[int | str]


@dataclass(frozen=True)
class Request:
    units: str
    kind: Kind
    ablation: str | None
    """None leaves it to the prompts: `resample` if they have counterfactuals, else `zero`."""
    denoise: bool
    at: list[Place] | None
    """None is each position in turn."""
    keys: list[Place] | None
    layers: list[int] | None
    receivers: list[Target] | None
    """Where a path ends. An empty list is the logits, and None is every path."""
    freeze_mlps: bool
    attribution: bool
    exact: bool

    def settings(self) -> dict[str, Any]:
        """As `lesion.sweep` takes them, with None for what does not apply."""

        def spelled(places: list[Place] | None) -> list[str]:
            return ["each"] if places is None else [spell_place(place) for place in places]

        return {
            "units": self.units,
            "denoise": self.denoise,
            "at": None if self.attribution else spelled(self.at),
            "keys": spelled(self.keys) if self.kind is Kind.ROUTE else None,
            "site": self.kind.word if self.units == "residual" else None,
            "layers": self.layers,
            "to": None if self.receivers is None else [str(r) for r in self.receivers] or ["logits"],
            "freeze_mlps": self.freeze_mlps,
            "attribution": self.attribution,
            "exact": self.exact,
        }


def read_request(
    *,
    units: str,
    ablation: str | None,
    denoise: bool,
    at: PlacesLike | None,
    keys: PlacesLike | None,
    site: str | None,
    layers: int | str | Iterable[int] | None,
    to: str | Iterable[str] | None,
    freeze_mlps: bool,
    attribution: bool,
    exact: bool,
    dictionary: object,
) -> Request:
    """Raises `LesionError` for a bad value, and for an option that would be ignored."""
    options.check_choice("kind of unit", units, list(UNITS))
    if ablation is not None:
        options.check_choice("ablation", ablation, options.ABLATIONS)
    elif denoise or attribution:
        ablation = "resample" if denoise else "zero"
    features = units == "features"
    if site is not None and not features:
        options.check_choice("site", site, [kind.word for kind in SITES])
    edits = denoise or ablation != "zero" or any(x is not None for x in (at, layers, to))
    for wrong, message in (
        (denoise and ablation != "resample", f"--denoise patches, so it cannot take --ablation {ablation}"),
        (features and dictionary is None, "--units features needs --dictionary"),
        (dictionary is not None and not features, "--dictionary needs --units features"),
        (features and layers is not None, "A dictionary is in one layer, so leave out --layers"),
        (
            site is not None and units != "residual" and not features,
            "--site needs --units residual or features",
        ),
        (keys is not None and units != "routes", "--keys needs --units routes"),
        (to is not None and units not in ("heads", "mlps"), "--to needs --units heads or mlps"),
        (freeze_mlps and to is None, "--freeze-mlps needs --to"),
        (attribution and units not in ("heads", "mlps"), "--attribution covers heads and MLPs only"),
        (
            attribution and edits,
            "--attribution edits nothing, so leave out --ablation, --denoise, --at, --layers and --to",
        ),
    ):
        if wrong:
            raise LesionError(f"{message}.")
    if at is None:
        at = "each" if units in ("residual", "routes") else "all"
    return Request(
        units=units,
        kind=UNITS[units] if site is None or features else Kind[site.upper()],
        ablation=ablation,
        denoise=bool(denoise),
        at=_places(at),
        keys=_places("each" if keys is None else keys),
        layers=None if layers is None else options.read_layers(layers),
        receivers=None if to is None else _receivers(to),
        freeze_mlps=bool(freeze_mlps),
        attribution=bool(attribution),
        exact=bool(exact),
    )


def _places(value: PlacesLike) -> list[Place] | None:
    items = options.read_list(value, "positions")
    return None if items == ["each"] else list(dict.fromkeys(map(parse_place, items)))


def _receivers(value: str | Iterable[str]) -> list[Target]:
    if (items := options.read_list(value, "receivers")) == ["logits"]:
        return []
    receivers = list(dict.fromkeys(parse_targets(items).values()))
    for receiver in receivers:
        if receiver.kind not in (Kind.Q, Kind.K, Kind.V):
            raise LesionError(
                f"A path cannot end at {receiver}. Give logits, or the queries, keys or values of heads, "
                "as in L9H9.q,L9H6.q."
            )
    return receivers

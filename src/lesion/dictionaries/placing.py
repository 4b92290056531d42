"""Put a dictionary in a model: check that it belongs there, and find which activations it expects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lesion import sites
from lesion.data.tokens.examples import Tokens
from lesion.dictionaries import site_values
from lesion.dictionaries.codes import Decoder, encode
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.files import Opened
from lesion.dictionaries.site_values import Pair, width_of
from lesion.engine.forward.runner import Runner
from lesion.engine.model.anatomy import Features
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.sites import Input, Site
from lesion.units import HookPoint, Kind

POOR = 0.5
"""With more unexplained variance than this, other sites are tried."""
# Another site is named if it leaves at most this share of the error.
_BETTER = 0.7
_SCANNED_TOKENS = 256


@dataclass(frozen=True)
class Placed:
    dictionary: Dictionary
    """On the model's device, with its centring decided."""
    site: Site
    fvu: float
    """On the text that it was placed with."""
    centring: dict[str, float] | None = None
    """The unexplained variance on plain and on centred activations, where both were tried."""
    warnings: list[str] = field(default_factory=list)
    scale: float | None = None
    """The factor that was estimated for an SAE whose file lacks it. It is folded into the weights."""

    def describe(self) -> dict[str, object]:
        """What a result records."""
        dictionary = self.dictionary
        kind = "transcoder" if dictionary.transcoder else "SAE"
        return {
            "site": str(self.site),
            "kind": "skip " * (dictionary.skip is not None) + kind,
            "activation": dictionary.activation,
            "n_features": len(dictionary),
            "width": len(dictionary.bias),
            "format": dictionary.format,
            "centred": bool(dictionary.centred),
            "centring": self.centring,
            "scale": self.scale,
        }


def check_place(model: Model, opened: Opened) -> None:
    dictionary, site = opened.dictionary, opened.site
    site_values.check_site(model, site)
    for verb, width in (("reads", dictionary.encoder.shape[1]), ("writes", len(dictionary.bias))):
        if width != width_of(model, site):
            raise LesionError(
                f"{opened.name} {verb} activations of width {width:,}, but {site} of {model.name} has width "
                f"{width_of(model, site):,}. It belongs to another model or site."
            )
    if dictionary.by_module and site_values.follows_norm(model, site.point):
        raise LesionError(
            f"{opened.name} is for a module's own output, but in {model.name} a norm follows that module, "
            f"and lesion's {site.point.kind.word} comes after the norm."
        )


def settle_site(runner: Runner, opened: Opened, windows: Sequence[Tokens]) -> Opened:
    """Where a file may mean either of two sites, the one that the dictionary fits better."""
    own = opened.dictionary
    if own.rival is None or site_values.obstacle(runner.model, own.rival):
        return opened
    both = [opened.site, own.rival]
    readings = [replace(own, site=site, rival=None, transcoder=bool(site.input)) for site in both]
    pairs = site_values.read_joined(runner, both, _first_tokens(windows))
    stated, rival = (_fvu(d.to(runner.model.device), pair) for d, pair in zip(readings, pairs, strict=True))
    return replace(opened, dictionary=readings[rival < stated], site=both[rival < stated])


def _first_tokens(windows: Sequence[Tokens]) -> Sequence[Tokens]:
    return windows[: math.ceil(_SCANNED_TOKENS / len(windows[0]))]


def _centred(model: Model, dictionary: Dictionary, site: Site, pair: Pair) -> Placed:
    # Only TransformerLens centres activations. A site that is named as a module was read without it.
    if dictionary.centred is not None or dictionary.by_module or not site_values.can_be_centred(model, site):
        dictionary = replace(dictionary, centred=bool(dictionary.centred))
        return Placed(dictionary, site, _fvu(dictionary, pair))
    errors = {"plain": _fvu(dictionary, pair), "centred": _fvu(replace(dictionary, centred=True), pair)}
    # Centring gives each token's mean back for free, so it must win by more than that one dimension.
    centred = errors["centred"] < (1 - 3 / len(dictionary.bias)) * errors["plain"]
    return Placed(
        replace(dictionary, centred=centred), site, errors["centred" if centred else "plain"], errors
    )


def _scaled(model: Model, opened: Opened, pair: Pair) -> Placed:
    """SAELens can scale activations to a mean norm of √width. Some files lack the factor."""
    rescaled, site = opened.dictionary.rescaled, opened.site
    dictionary = replace(opened.dictionary.to(model.device), rescaled=False)
    plain, norm = _centred(model, dictionary, site, pair), float(pair[0].norm(dim=1).mean())
    if not norm or not (rescaled or (rescaled is None and plain.fvu > POOR)):
        return plain
    factor = math.sqrt(len(dictionary.bias)) / norm
    note = (
        f"{opened.name} expects scaled activations, and its file lacks the factor. It was estimated from "
        f"their mean norm, as {factor:.3g}."
    )
    scaled = replace(_centred(model, dictionary.scaled(factor), site, pair), warnings=[note], scale=factor)
    if rescaled:  # Some files still say so after the factor was folded in.
        return plain if plain.fvu < _BETTER * scaled.fvu else scaled
    by_token = _centred(model, replace(dictionary, normalisation="constant_norm_rescale"), site, pair)
    note = f"{opened.name} fits only if each token's activations are scaled to one norm, so that was done."
    best = min(scaled, replace(by_token, warnings=[note]), key=lambda placed: placed.fvu)
    return best if best.fvu < min(_BETTER * plain.fvu, POOR) else plain


def place(runner: Runner, opened: Opened, windows: Sequence[Tokens], pair: Pair) -> Placed:
    """`pair` holds the site's values on the windows, which should be the most ordinary text at hand."""
    placed = _scaled(runner.model, opened, pair)
    dictionary, site, error, warnings = placed.dictionary, placed.site, placed.fvu, placed.warnings
    if not math.isfinite(error):
        raise LesionError(
            f"The activations at {site} do not vary on this text, or the reconstruction overflows."
        )
    if error > POOR or opened.site_given:
        errors = _scan(runner, dictionary, site, _first_tokens(windows))
        best = min(errors, key=errors.__getitem__)
        if errors[best] < _BETTER * min(errors[site], 1):
            message = (
                f"{opened.name} leaves {errors[site]:.0%} of the variance unexplained at {site}, but only "
                f"{errors[best]:.0%} at {best}. "
            )
            if errors[site] >= 1 and opened.site_given:
                raise LesionError(f"{message}Try --site {best}.")
            warnings.append(message + (f"Try --site {best}." if opened.site_given else "Check its site."))
        elif error >= 1:
            warnings.append(
                f"{opened.name} does worse than the mean activation (unexplained variance {error:.3g}), and "
                "no other site fits it. It may be for another model."
            )
    return placed


def _fvu(dictionary: Dictionary, pair: Pair) -> float:
    return encode(dictionary, *pair).fvu(Decoder.of(dictionary))


def _scan(runner: Runner, dictionary: Dictionary, site: Site, windows: Sequence[Tokens]) -> dict[Site, float]:
    """The unexplained variance at the site's kind in every layer, and at every kind in its layer."""
    model = runner.model
    others = [replace(site, point=HookPoint(layer, site.point.kind)) for layer in range(model.n_layers)]
    if site.input or dictionary.may_transcode:
        others += [Site(HookPoint(site.point.layer, Kind.MLP_OUT), reads) for reads in Input]
    if not site.input:
        others += [Site(HookPoint(site.point.layer, kind)) for kind in sites.KINDS]
    usable = [other for other in dict.fromkeys(others) if not site_values.obstacle(model, other)]
    usable = [other for other in usable if width_of(model, other) == width_of(model, site)]
    pairs = next(site_values.read_sites(runner, usable, windows))
    found = {
        other: _fvu(replace(dictionary, site=other, transcoder=bool(other.input)), pair)
        for other, pair in zip(usable, pairs, strict=True)
    }
    return {other: error if math.isfinite(error) else math.inf for other, error in found.items()}


def with_features(model: Model, placed: Placed) -> Model:
    """The model, with the dictionary's features among its units."""
    dictionary, site = placed.dictionary, placed.site
    source, read = site_values.source_of(model, site)
    about = dictionary.digest(), dictionary.centred, dictionary.transcoder, site
    features = Features(site.point, source, lambda x: dictionary.features(read(x)), dictionary.decoder, about)
    return replace(model, anatomy=replace(model.anatomy, features=features))

"""Where a dictionary sits in a model, and how users and other libraries spell that."""

import re
from dataclasses import dataclass
from enum import StrEnum

from lesion.errors import LesionError, quote
from lesion.units import LENS_HOOKS, SITES, HookPoint, Kind


class Input(StrEnum):
    """What a transcoder reads, on the way from the residual stream to the MLP."""

    STREAM = "mlp_resid"
    NORMALIZED = "mlp_normalized"
    """The norm's output before its gain and bias."""
    MLP = "mlp_in"


@dataclass(frozen=True)
class Site:
    point: HookPoint
    """The activation that is reconstructed."""
    input: Input | None = None
    """None for an SAE, which reads that same activation."""

    def __str__(self) -> str:
        return f"{self.point.layer}.{self.input or self.point.kind.word}"

    def coincides(self, other: "Site") -> bool:
        """Whether both are the same activation. One block's output is the next one's input."""
        return self == other or (self.depth is not None and self.depth == other.depth)

    @property
    def depth(self) -> int | None:
        """How many blocks come before a site between blocks, and so the layer that reads it. Else None."""
        layer, kind = self.point
        return {Kind.RESID_PRE: layer, Kind.RESID_POST: layer + 1}.get(kind)

    def as_transcoder(self) -> "Site":
        """A transcoder may be named by the activation that it reads or by the one that it writes."""
        inputs = {Kind.MLP_OUT: self.input or Input.MLP, Kind.RESID_MID: Input.STREAM}
        if self.point.kind not in inputs:
            raise LesionError(
                f"A transcoder stands in for an MLP, so it cannot sit at {self}. "
                f"Name its input, as in {self.point.layer}.mlp_in."
            )
        return Site(HookPoint(self.point.layer, Kind.MLP_OUT), inputs[self.point.kind])

    @property
    def hook(self) -> str:
        """TransformerLens's name for what is read."""
        read = self.input or self.point.kind
        return f"blocks.{self.point.layer}.{next(name for name, what in _HOOKS.items() if what is read)}"


KINDS = (*SITES, Kind.HEADS, Kind.NEURONS)
_WORDS: dict[str, Kind | Input] = {kind.word: kind for kind in KINDS}
_WORDS |= {word.value: word for word in Input}
_HOOKS: dict[str, Kind | Input] = {
    **{name: kind for name, kind in LENS_HOOKS.items() if kind in KINDS},
    "hook_mlp_in": Input.STREAM,
    "ln2.hook_normalized": Input.NORMALIZED,
    "mlp.hook_in": Input.MLP,
    "mlp.hook_out": Kind.MLP_OUT,
}
_MODULES = {"": Kind.RESID_POST, ".mlp": Kind.MLP_OUT}
_MODULES |= dict.fromkeys((".attn", ".attention", ".self_attn"), Kind.ATTN_OUT)
_MODULE = re.compile(r"(?:[a-z_]+\.)*(?:layers|h)\.([0-9]{1,7})(\.\w+|)")


def names_module(name: str) -> bool:
    """Whether it is a Hugging Face module's name, and so means that module's output."""
    return _MODULE.fullmatch(name.strip().lower()) is not None


def find_site(name: str) -> Site | None:
    """Read `6.resid_pre`, `blocks.6.hook_resid_pre` or `layers.6.mlp`."""
    spellings = (
        (r"l?([0-9]{1,7})\.(\w+)", _WORDS),
        (r"blocks\.([0-9]{1,7})\.(.+)", _HOOKS),
        (_MODULE, _MODULES),
    )
    for pattern, names in spellings:
        if (found := re.fullmatch(pattern, name.strip().lower())) and (what := names.get(found[2])):
            if isinstance(what, Input):
                return Site(HookPoint(int(found[1]), Kind.MLP_OUT), what)
            return Site(HookPoint(int(found[1]), what))
    return None


def parse_site(value: object) -> Site:
    if not isinstance(value, str) or (site := find_site(value)) is None:
        raise LesionError(
            f"{quote(value)} is not a site. Write a layer and an activation, as in 6.resid_pre. An SAE reads "
            f"one of {', '.join(kind.word for kind in KINDS)}, and a transcoder one of {', '.join(Input)}."
        )
    return site

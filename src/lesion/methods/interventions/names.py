"""What `capture` and edits can name beyond one unit: every layer at once, and values made from a unit's."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lesion.data.tokens.examples import Example
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.units import Kind, Target, parse_target, spelled_units

Derive = Callable[[Model, Target, Tensor, Tensor], Tensor]
"""(model, target, its [tokens, ...] values, the [tokens] ids there) → [tokens, ...]."""


@dataclass(frozen=True)
class Named:
    target: Target
    layers: slice | None = None
    """Those of the model that take the place of the target's own."""
    derive: Derive | None = None

    @property
    def stacked(self) -> bool:
        return self.layers == _EVERY

    def targets(self, model: Model) -> list[Target]:
        if self.layers is None:
            return [self.target]
        return [
            replace(self.target, layer=point.layer) for point in model.points(self.target.kind)[self.layers]
        ]

    def values(
        self, model: Model, captured: Mapping[Target, list[Tensor]], examples: Sequence[Example]
    ) -> list[Tensor]:
        """For each example, from the values of the `targets`."""
        found = []
        for index, example in enumerate(examples):
            layers = {target: captured[target][index] for target in self.targets(model)}
            if self.derive:
                ids = torch.tensor(example.context + example.after)
                ids = ids[[p for p in example.positions(self.target.at) if p < len(ids)]].to(model.device)
                layers = {
                    x: self.derive(model, x, own.to(model.device), ids).cpu() for x, own in layers.items()
                }
            each = list(layers.values())
            if len({own.shape for own in each}) > 1:
                raise LesionError(f"The layers of {self} differ in shape. Name each by its number.")
            found.append(torch.stack(each, 1) if self.stacked else each[0])
        return found

    def __str__(self) -> str:
        return re.sub("0", "*", str(self.target), count=1) if self.stacked else str(self.target)


def _token_ids(model: Model, target: Target, values: Tensor, tokens: Tensor) -> Tensor:
    return tokens


def _token_embeddings(model: Model, target: Target, values: Tensor, tokens: Tensor) -> Tensor:
    embedded: Tensor = model.hf_model.get_input_embeddings()(tokens)
    return embedded


def _position_embeddings(model: Model, target: Target, values: Tensor, tokens: Tensor) -> Tensor:
    embedded = _token_embeddings(model, target, values, tokens)
    tables = sum(isinstance(module, nn.Embedding) for module in model.hf_model.modules())
    if tables != 2 or model.has_layer_embeddings or embedded.shape != values.shape:
        raise LesionError(f"{model.name} adds no position embeddings to its token embeddings. Capture embed.")
    return values - embedded


def _final_norm(model: Model, target: Target, values: Tensor, tokens: Tensor) -> Tensor:
    if model.anatomy.final_norm is None:
        raise LesionError(
            f"The last block of {model.name} does not lead through one norm to the unembedding."
        )
    normed: Tensor = model.anatomy.final_norm(values[None])[0]
    return normed


def _normalised(model: Model, target: Target, values: Tensor, tokens: Tensor) -> Tensor:
    """Without the gain and the bias, which TransformerLens folds into the unembedding."""
    signs = values.new_ones(values.shape[1])
    signs[::2] = -1
    bias, signed = _final_norm(model, target, torch.stack([0 * signs, 1024 * signs]), tokens)
    return torch.div(_final_norm(model, target, values, tokens) - bias, (signed - bias) * signs)


def _results(model: Model, target: Target, values: Tensor, tokens: Tensor) -> Tensor:
    """Each head's write, without the bias. The projection is called, since it may carry an adapter."""
    projection, n_heads = model.anatomy.layers[target.layer].projection, model.n_heads
    heads = values if target.index is None else values[:, None]
    masks = torch.eye(n_heads).to(values)[slice(None) if target.index is None else [target.index]]
    bias = projection(values.new_zeros(1, 1, n_heads * values.shape[-1]))[0]
    written = [projection((heads * mask[:, None]).flatten(1)[None])[0] - bias for mask in masks]
    results = torch.stack(written, 1)
    return results if target.index is None else results[:, 0]


_EVERY, _LAST = slice(None), slice(-1, None)
_DERIVED: dict[str, Named] = {
    "token_ids": Named(Target(0, Kind.RESID_PRE), None, _token_ids),
    "hook_embed": Named(Target(0, Kind.RESID_PRE), None, _token_embeddings),
    "hook_pos_embed": Named(Target(0, Kind.RESID_PRE), None, _position_embeddings),
    "final_norm": Named(Target(0, Kind.RESID_POST), _LAST, _final_norm),
    "ln_final.hook_normalized": Named(Target(0, Kind.RESID_POST), _LAST, _normalised),
}


def _read(unit: object) -> Named:
    if not isinstance(unit, str):
        return Named(parse_target(unit))
    name, placed, place = unit.partition("@")
    if known := _DERIVED.get(name := name.strip().lower()):
        return replace(known, target=replace(known.target, at=parse_target(f"embed{placed}{place}").at))
    plain, every = re.subn(r"^(l|blocks\.|)\*", r"\g<1>0", name)
    plain, written = re.subn(r"(?<=\.attn\.hook_)result$|(?<=\.)result$", "z", plain)
    target = parse_target(f"{plain}{placed}{place}" if every or written else unit)
    return Named(target, _EVERY if every else None, _results if written else None)


def read_names(units: object) -> dict[str, Named]:
    """By their spellings."""
    return {spelling: _read(unit) for spelling, unit in spelled_units(units).items()}


def editable(units: object) -> tuple[Named, ...]:
    named = read_names(units)
    for spelling, own in named.items():
        if own.derive:
            raise LesionError(
                f"{quote(spelling)} can be captured, but not edited. Edit what it is made from: "
                f"{'the last resid_post' if own.layers == _LAST else own}."
            )
    return tuple({str(own): own for own in named.values()}.values())

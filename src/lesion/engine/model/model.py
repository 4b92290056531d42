"""A Hugging Face model, with what the engine has learned about it."""

import inspect
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lesion.engine.devices import all_devices, input_device
from lesion.engine.model.anatomy import IN_ATTENTION, Anatomy
from lesion.engine.model.weights import hashes
from lesion.engine.packing import positions, sparse
from lesion.errors import LesionError, quote
from lesion.units import NOUNS, WHOLE, HookPoint, Kind, Target, join


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A language model that passed the self-check. Get one from `lesion.load` or `lesion.wrap`.

    `name`, `hf_model`, `tokenizer`, `n_layers` and `n_heads` are public. The rest is internal. Use it from
    one thread at a time.
    """

    hf_model: Any
    tokenizer: Any
    name: str
    anatomy: Anatomy
    structure: tuple[object, ...]
    """`structure_of(hf_model)` when it passed the self-check."""
    wrapped: bool = True
    """False if loading `name` again gives this model."""
    revision: str | None = None
    """The hub commit, where it is known."""
    remote_code: bool = False
    """Whether it was loaded with `trust_remote_code`."""
    budget: int | None = None
    """Bytes for one batch's activations, where the user has limited the memory."""

    @property
    def n_layers(self) -> int:
        return len(self.anatomy.layers)

    @property
    def attention_layers(self) -> list[int]:
        """In a hybrid model, only some layers have attention."""
        return [index for index, layer in enumerate(self.anatomy.layers) if layer.attention]

    @property
    def n_heads(self) -> int:
        """Query heads in each layer that has attention."""
        return self.anatomy.n_heads

    @property
    def heads(self) -> list[Target]:
        return self.units(Kind.HEADS)

    @property
    def device(self) -> torch.device:
        return input_device(self.hf_model)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.hf_model.dtype
        return dtype

    @property
    def max_tokens(self) -> int | None:
        """The model's context, or as much of it as lesion can run."""
        return min(filter(None, (positions.context(self.hf_model), self.dense_tokens)), default=None)

    @cached_property
    def dense_tokens(self) -> int | None:
        """In a model with sparse attention, the longest text of which it sees all."""
        return sparse.budget(self.hf_model)

    @property
    def has_layer_embeddings(self) -> bool:
        """Whether each layer looks the token up again, as in Gemma 3n and the smaller Gemma 4s."""
        return bool(getattr(self.hf_model.config.get_text_config(), "hidden_size_per_layer_input", 0))

    def crosses_rope(self, *lengths: int) -> bool:
        """Whether sequences of these lengths get different rotary tables, and so can share no values."""
        return self._short_rope is not None and min(lengths) <= self._short_rope < max(lengths)

    def check_rope(self, row: int, *lengths: int) -> None:
        if self.crosses_rope(*lengths):
            raise LesionError(
                f"{quote(self.name, 200)} rotates every token differently once a text passes "
                f"{self._short_rope:,} tokens. Prompt {row + 1} is on one side of that, and its answer or "
                "counterfactual on the other. Make it a little shorter or longer."
            )

    @cached_property
    def _short_rope(self) -> int | None:
        return positions.short_rope(self.hf_model)

    @property
    def stop_tokens(self) -> set[int]:
        """Those that end generation: the generation settings', or else the tokenizer's."""
        listed = getattr(getattr(self.hf_model, "generation_config", None), "eos_token_id", None)
        listed = self.tokenizer.eos_token_id if listed is None else listed
        return set() if listed is None else set(torch.as_tensor(listed).flatten().tolist())

    def points(self, kind: Kind) -> list[HookPoint]:
        if kind is Kind.FEATURES:
            return [self.anatomy.features.point] if self.anatomy.features else []
        layers = self.attention_layers if kind in IN_ATTENTION else range(self.n_layers)
        if kind is Kind.EXPERTS:  # A mixture's first layers are often dense.
            layers = [layer for layer in layers if self.anatomy.layers[layer].experts] or layers
        if kind is Kind.NEURONS:
            layers = [layer for layer in layers if self.anatomy.layers[layer].mlp] or layers
        return [HookPoint(layer, kind) for layer in layers]

    def placed(self, unit: Target) -> Target:
        """A feature's name has no layer. This gives it its dictionary's."""
        features = self.anatomy.features
        return replace(unit, layer=features.site.layer) if features and unit.kind is Kind.FEATURES else unit

    def shape(self, target: Target) -> tuple[int, ...]:
        """Of one token's values."""
        return self.anatomy.shape(target.point)[target.index is not None :]

    def n_units(self, point: HookPoint) -> int:
        """How many units the activation holds: its heads, neurons or features, or itself as one."""
        return 1 if point.kind in WHOLE else self.anatomy.shape(point)[0]

    def units(self, kind: Kind) -> list[Target]:
        """Every unit of the kind, layer by layer."""
        if kind in WHOLE:
            return [Target(*point) for point in self.points(kind)]
        return [Target(*point, index) for point in self.points(kind) for index in range(self.n_units(point))]

    def check_target(self, target: Target) -> None:
        """Refuse what this model does not have, so that no edit is accepted and then never fires."""
        has = f"{target} is out of range: {self.name} has layers 0 to {self.n_layers - 1}"
        if not 0 <= target.layer < self.n_layers:
            raise LesionError(f"{has}.")
        if obstacle := self.anatomy.obstacle(target.point):
            raise LesionError(
                f"{self.name} (architecture {self.hf_model.config.model_type}) has no {target.kind.word}, "
                f"because {obstacle}. `lesion inspect` lists what it has."
            )
        count, noun = (
            (self.anatomy.kv_heads(target.layer), "KV head") if target.grouped else (self.n_heads, "head")
        )
        if target.kind in NOUNS:
            count, noun = self.n_units(target.point), NOUNS[target.kind]
        if target.index is not None and not 0 <= target.index < count:
            if target.kind is Kind.FEATURES:
                raise LesionError(f"{target} is out of range: the dictionary has features 0 to {count - 1}.")
            raise LesionError(f"{has}, each with {noun}s 0 to {count - 1}.")

    def describe(self) -> dict[str, Any]:
        """What a result records about the model."""
        return {
            "name": self.name,
            "revision": self.revision,
            "weights": hashes(self.hf_model)[0],
            "wrapped": self.wrapped,
            "remote_code": self.remote_code,
            "architecture": self.hf_model.config.model_type,
            "n_layers": self.n_layers,
            "n_heads": self.n_heads,
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    def identity(self) -> list[object]:
        """All that decides what a pass gives, for `digests.digest`."""
        features = self.anatomy.features
        code = Path(inspect.getfile(type(self.hf_model))).read_bytes() if self.remote_code else None
        return [hashes(self.hf_model), code, self.device.type, features and (features.identity or features)]

    def __repr__(self) -> str:
        shape, places = f"{self.n_layers} layers × {self.n_heads} heads", join(all_devices(self.hf_model))
        return f"<lesion.Model {self.name}: {shape} on {places} in {str(self.dtype).removeprefix('torch.')}>"


def structure_of(hf_model: Any) -> tuple[object, ...]:
    """Changes when an adapter, a hook or a new vocabulary is added."""
    return tuple(
        (module, *module._forward_pre_hooks, *module._forward_hooks, vars(module).get("forward"))
        for module in hf_model.modules()
    ) + tuple(parameter.shape for parameter in hf_model.parameters())

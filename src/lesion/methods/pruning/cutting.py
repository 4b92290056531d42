"""Find the weights that only the removed heads use, and write a checkpoint without them."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lesion.engine import temporary
from lesion.engine.forward.batching import is_exhausted
from lesion.engine.loading.checkpoint import CUT
from lesion.engine.model.model import Model
from lesion.engine.model.weights import fetch
from lesion.methods.pruning.compact import HeadCounts
from lesion.units import Target

Masks = dict[nn.Module, Tensor]
"""For a projection, which coordinates: of its input for an output projection, and else of its output."""
_TOKENS = 6


@dataclass(frozen=True)
class Cut:
    model: Model
    kept: Masks
    """The coordinates that keep their weights."""
    computed: Masks
    """Those that the attention still works on. The ones that are not kept are zeros."""
    counts: dict[nn.Module, HeadCounts]
    """For each attention that works on fewer heads than before."""

    @property
    def n_removed(self) -> int:
        """Parameters."""
        total, outputs = 0, _outputs(self.model)
        for module, kept in self.kept.items():
            biased = module not in outputs and module.bias is not None
            total += int((~kept).sum()) * (module.get_parameter("weight").numel() // len(kept) + biased)
        return total

    def checkpoint(self, whole: Mapping[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        """The config and the weights, from the state dict of the model with its heads zeroed."""
        network, state, projections = self.model.hf_model, dict(whole), {}
        names, outputs = {module: name for name, module in network.named_modules()}, _outputs(self.model)
        for module, kept in self.kept.items():
            name, last, places = names[module], module in outputs, kept[self.computed[module]]
            weight = state[f"{name}.weight"] if last else fetch(module, "weight")
            weight = weight.T if isinstance(module, Conv1D) else weight
            state[f"{name}.weight"] = weight = (weight[:, kept] if last else weight[kept]).contiguous()
            if module.bias is not None and not last:
                state[f"{name}.bias"] = fetch(module, "bias")[kept]
            if padded := not places.all():
                state[f"{name}.{'reads' if last else 'writes'}"] = places.nonzero()[:, 0]
            projections[name] = {
                "inputs": weight.shape[1],
                "outputs": len(weight),
                "bias": module.bias is not None,
                "gathers": last and padded,
                "width": len(weight) if last else len(places),
            }
        if (config := self._plain_config(state)) is None:
            attentions = {names[attention]: asdict(counts) for attention, counts in self.counts.items()}
            config = copy.deepcopy(network.config)
            setattr(config, CUT, {"attentions": attentions, "projections": projections})
        config.architectures, config.dtype = [type(network).__name__], network.dtype
        return config, state

    def _plain_config(self, state: Mapping[str, Tensor]) -> Any:
        """One with fewer heads, if transformers builds from it a network of these very shapes."""
        network, sizes = self.model.hf_model, set(self.counts.values())
        if len(sizes) != 1 or len(self.counts) < len(self.model.attention_layers):
            return None
        counts, config = sizes.pop(), copy.deepcopy(network.config)
        try:
            text = config.get_text_config()
            text.num_attention_heads, text.num_key_value_heads = counts.n_heads, counts.n_kv_heads
            text.head_dim = self.model.anatomy.key_width
            with torch.device("meta"):
                built = type(network)(type(config).from_dict(config.to_dict()))
        except Exception:  # A config refuses sizes with errors of several libraries.
            return None
        return config if _build(built, built.state_dict()) == _build(network, state) else None


def _build(network: nn.Module, state: Mapping[str, Tensor]) -> list[object]:
    """The shapes, rotary tables' among them, and the attention scales, which may follow the head count."""
    shapes = {name: values.shape for name, values in (dict(network.named_buffers()) | dict(state)).items()}
    return [shapes, [getattr(module, "scaling", None) for module in network.modules()]]


def plan(model: Model, removed: Collection[Target]) -> Cut:
    """Where it can, each attention computes fewer heads. Otherwise only its projections shrink."""
    heads = torch.ones(model.n_layers, model.n_heads, dtype=torch.bool)
    every = _used(model, heads)
    for head in removed:
        heads[head.layer, head.index] = False
    slots = torch.stack([_filled(row.view(model.anatomy.n_kv_heads, -1)).flatten() for row in heads])
    # What no head reads is there for some other reason.
    kept, computed = (
        {module: mask | ~every[module] for module, mask in _used(model, some).items()}
        for some in (heads, slots)
    )
    kept = {module: mask for module, mask in kept.items() if not mask.all()}
    counts = {
        attention: HeadCounts(
            int(slots[layer].sum()),
            int(slots[layer].view(model.anatomy.n_kv_heads, -1).any(1).sum()),
            model.anatomy.head_width,
        )
        for layer, attention in _attentions(model).items()
        if not slots[layer].all()
    }
    whole = {module: torch.ones_like(mask) for module, mask in kept.items()}
    narrow, wide = Cut(model, kept, computed, counts), Cut(model, kept, whole, {})
    return narrow if _agree(narrow, wide) else wide


def _filled(groups: Tensor) -> Tensor:
    """[KV groups, heads] with heads added until the groups in use are equally large. One always is."""
    size, used = max(int(groups.sum(1).max()), 1), groups.any(1)
    used[0] |= not used.any()
    spare = (~groups).cumsum(1) <= size - groups.sum(1, keepdim=True)
    return (groups | spare) & used[:, None]


def _attentions(model: Model) -> dict[int, nn.Module]:
    return {index: layer.attention for index, layer in enumerate(model.anatomy.layers) if layer.attention}


def _outputs(model: Model) -> dict[nn.Module, int]:
    return {model.anatomy.layers[layer].projection: layer for layer in model.attention_layers}


def _used(model: Model, heads: Tensor) -> Masks:
    """The coordinates that these [layers, heads] depend on.

    A gradient of NaN is sent back from them. It marks all that they read, where a finite one could vanish.
    """
    outputs, probes, inputs = _outputs(model), dict[nn.Module, Tensor](), dict[nn.Module, Tensor]()

    def probe(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if module in outputs:
            inputs[module] = args[0]
            return output.detach()
        probes[module] = output.new_zeros(output.shape[-1], requires_grad=True)
        return output + probes[module]

    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        for attention in _attentions(model).values():
            for module in attention.children():
                if type(module) in (nn.Linear, Conv1D):
                    stack.enter_context(module.register_forward_hook(probe))
        _logits(model)
        read = {
            module: heads[outputs[module]].repeat_interleave(model.anatomy.head_width) for module in inputs
        }
        marks = [torch.where(read[module], torch.nan, 0).to(x).expand_as(x) for module, x in inputs.items()]
        slopes = torch.autograd.grad([*inputs.values()], [*probes.values()], marks, materialize_grads=True)
    return read | {module: slope.isnan().cpu() for module, slope in zip(probes, slopes, strict=True)}


def _logits(model: Model) -> Tensor:
    with temporary.frozen(model.hf_model):
        logits: Tensor = model.hf_model(torch.arange(1, _TOKENS + 1, device=model.device)[None]).logits
    return logits.float()


@torch.no_grad()
def _agree(narrow: Cut, wide: Cut) -> bool:
    """An attention may hold its head count where it cannot be changed, or norm all its heads together."""
    with _acted_out(wide):
        expected = _logits(wide.model)
    try:
        with _acted_out(narrow):
            found = _logits(narrow.model)
    except (RuntimeError, ValueError, IndexError) as error:
        if is_exhausted(error):
            raise
        return False
    rounding = max(1e-4, 4 * torch.finfo(wide.model.dtype).eps)
    return bool((found - expected).norm() <= rounding * expected.norm())


@contextmanager
def _acted_out(cut: Cut) -> Iterator[None]:
    """The model computes as the cut one would, through hooks, so that no weight is copied."""

    def narrowed(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output.where(cut.kept[module].to(output.device), 0)[..., cut.computed[module]]

    def widened(module: nn.Module, args: Sequence[Tensor]) -> Tensor:
        values = args[0].new_zeros(*args[0].shape[:-1], len(cut.kept[module]))
        values[..., cut.computed[module]] = args[0]
        return values.where(cut.kept[module].to(values.device), 0)

    with ExitStack() as stack:
        outputs = _outputs(cut.model)
        for module in cut.kept:
            last = module in outputs
            stack.enter_context(
                module.register_forward_pre_hook(widened) if last else module.register_forward_hook(narrowed)
            )
        for attention, counts in cut.counts.items():
            for name, size in counts.attributes(attention).items():
                stack.enter_context(temporary.attribute(attention, name, size))
        yield

"""The checkpoint whose heads are cut out: how its config describes it, and how it is loaded."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lesion.engine.loading import hub
from lesion.engine.loading.checkpoint import CUT
from lesion.errors import LesionError


@dataclass(frozen=True)
class HeadCounts:
    """What one attention computes."""

    n_heads: int
    n_kv_heads: int
    head_width: int

    def attributes(self, attention: nn.Module) -> dict[str, int]:
        """The new values of those attributes in which this attention keeps its sizes."""
        sizes = dict.fromkeys(("num_heads", "num_attention_heads"), self.n_heads)
        sizes |= dict.fromkeys(("num_key_value_heads", "num_kv_heads"), self.n_kv_heads)
        sizes |= dict.fromkeys(("split_size", "embed_dim"), self.n_heads * self.head_width)
        sizes["num_key_value_groups"] = self.n_heads // self.n_kv_heads
        return {name: size for name, size in sizes.items() if name in vars(attention)}


class CutLinear(nn.Linear):
    """A projection that has lost rows or columns.

    KV groups must be equally large, so a smaller one is filled up with heads that have no weights. The
    output projection then `reads` only the real heads' inputs, and the others `writes` to the real heads'
    places in an output of `width`, whose rest is zero.
    """

    reads: Tensor | None
    writes: Tensor | None

    def __init__(self, inputs: int, outputs: int, bias: bool, gathers: bool, width: int) -> None:
        super().__init__(inputs, outputs, bias)
        self.width = width
        self.register_buffer("reads", torch.empty(inputs, dtype=torch.long) if gathers else None)
        self.register_buffer("writes", torch.empty(outputs, dtype=torch.long) if width > outputs else None)

    def reset_parameters(self) -> None:
        """They come from the checkpoint, and torch warns of a layer that has none."""

    def forward(self, values: Tensor) -> Tensor:
        values = super().forward(values if self.reads is None else values.index_select(-1, self.reads))
        if self.writes is None:
            return values
        return values.new_zeros(*values.shape[:-1], self.width).index_copy_(-1, self.writes, values)


def load_pruned(name: str | os.PathLike[str], **options: Any) -> Any:
    """Load the `compact/` folder of a `prune` result, as a transformers model without the removed heads.

    `name` is that folder, or a hub repository that holds a copy. `options` go to `from_pretrained`, such as
    `dtype` and `device_map`. No code from the checkpoint is run.
    """
    source = hub.find(os.fspath(name), options.pop("revision", None))
    with source.explained():
        config = transformers.AutoConfig.from_pretrained(
            source.place, revision=source.revision, trust_remote_code=False
        )
    if (plain := library_class((config.architectures or [""])[0])) is None:
        raise LesionError(f"{source.shown} is no model of transformers. Give the compact/ folder of `prune`.")

    def build(network: nn.Module, config: Any, *args: Any, **kwargs: Any) -> None:
        plain.__init__(network, config, *args, **kwargs)
        cut = getattr(config, CUT, {"attentions": {}, "projections": {}})
        for path, counts in cut["attentions"].items():
            attention = network.get_submodule(path)
            vars(attention).update(HeadCounts(**counts).attributes(attention))
        for path, sizes in cut["projections"].items():
            network.set_submodule(path, CutLinear(**sizes), strict=True)

    # from_pretrained builds the network and fills it in one call, so the cut has to be in the constructor.
    cutting: Any = type(plain.__name__, (plain,), {"__init__": build, "__module__": plain.__module__})
    with source.explained():
        network, report = cutting.from_pretrained(
            source.place, revision=source.revision, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise LesionError(f"The checkpoint {source.shown} lacks {missing[0]}. Prune the model again.")
    network.__class__ = plain
    return network


def library_class(name: str) -> Any:
    """The model class of that name that comes with transformers, if there is one."""
    found = getattr(transformers, name, None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None

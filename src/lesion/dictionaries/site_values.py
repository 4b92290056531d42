"""What a dictionary reads and writes, taken from the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from lesion.data.tokens.examples import Tokens
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.activity import later_values, window_batches
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.progress import SILENT, Progress
from lesion.sites import Input, Site
from lesion.units import HookPoint, Kind, Target

Pair = tuple[Tensor, Tensor]
"""[tokens, input width] what a dictionary reads, and [tokens, width] what it should write, in float32."""


@dataclass(frozen=True)
class Source:
    """Where a dictionary's input comes from."""

    point: HookPoint
    norm: Callable[[Tensor], Tensor] | None = None

    def inputs(self, values: Tensor) -> Tensor:
        """[N, ...] at the point → [N, input width]."""
        return (values if self.norm is None else self.norm(values[None])[0]).flatten(1).float()


def width_of(model: Model, site: Site) -> int:
    return math.prod(model.anatomy.shape(site.point))


def obstacle(model: Model, site: Site) -> str | None:
    layer = model.anatomy.layers[site.point.layer]
    if site.input and layer.mlp_norm is None:
        return "its MLPs do not read the residual stream, directly or through one norm"
    if site.input is Input.NORMALIZED and isinstance(layer.mlp_norm, nn.Identity):
        return "no norm comes before its MLPs"
    return model.anatomy.obstacle(site.point)


def check_site(model: Model, site: Site) -> None:
    if site.point.layer >= model.n_layers:
        raise LesionError(
            f"The site {site} is out of range: {model.name} has layers 0 to {model.n_layers - 1}."
        )
    model.check_target(Target(*site.point))
    if cause := obstacle(model, site):
        raise LesionError(f"{model.name} has no site {site}, because {cause}.")


def source_of(model: Model, site: Site) -> Source:
    if site.input is None:
        return Source(site.point)
    layer = model.anatomy.layers[site.point.layer]
    stream = HookPoint(site.point.layer, Kind.RESID_PRE if layer.parallel else Kind.RESID_MID)
    norm = layer.mlp_norm
    assert norm is not None
    if site.input is Input.NORMALIZED:
        epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)
        plain = functional.layer_norm if _ignores_mean(model, norm) else functional.rms_norm
        return Source(stream, partial(plain, normalized_shape=[model.anatomy.width], eps=epsilon))
    return Source(stream, norm if site.input is Input.MLP else None)


def can_be_centred(model: Model, site: Site) -> bool:
    """Whether each token's own mean could be taken out of the site without changing the model's output."""
    norm = model.anatomy.final_norm
    return (
        site.point.kind not in (Kind.HEADS, Kind.NEURONS) and norm is not None and _ignores_mean(model, norm)
    )


def follows_norm(model: Model, point: HookPoint) -> bool:
    """Whether a norm stands between the attention or MLP module and this write, as in Gemma."""
    layer = model.anatomy.layers[point.layer]
    branch = {Kind.ATTN_OUT: layer.attention, Kind.MLP_OUT: layer.mlp}.get(point.kind)
    return branch is not None and layer.outputs[point.kind] is not branch


@torch.no_grad()
def _ignores_mean(model: Model, norm: nn.Module) -> bool:
    ramp = torch.linspace(-1, 1, model.anatomy.width, device=model.device, dtype=model.dtype)[None, None]
    plain, shifted = norm(ramp).float(), norm(ramp + 1).float()
    return bool((plain - shifted).norm() < 0.1 * plain.norm())


def read_sites(
    runner: Runner, sites: Sequence[Site], windows: Sequence[Tokens], progress: Progress = SILENT
) -> Iterator[list[Pair]]:
    """A pair for each site, batch by batch. Rows follow the windows, less each one's first token."""
    sources = [source_of(runner.model, site) for site in sites]
    points = {*(site.point for site in sites), *(source.point for source in sources)}
    batches = replace(window_batches(runner, windows, list(points)), ordered=True)

    def work(indices: list[int]) -> list[Pair]:
        seen, pairs = later_values(batches, indices), []
        for site, source in zip(sites, sources, strict=True):
            outputs = seen[site.point].flatten(1).float()
            pairs.append((source.inputs(seen[source.point]) if site.input else outputs, outputs))
        if not all(values.isfinite().all() for pair in pairs for values in pair):
            raise LesionError("The model's activations are not finite. Use --dtype float32.")
        return pairs

    return batches.each(work, progress)


def read_site(runner: Runner, site: Site, windows: Sequence[Tokens], progress: Progress = SILENT) -> Pair:
    """All batches together, on the CPU."""
    pairs = [
        (inputs.cpu(), outputs.cpu())
        for ((inputs, outputs),) in read_sites(runner, [site], windows, progress)
    ]
    inputs, outputs = zip(*pairs, strict=True)
    joined = torch.cat(outputs)
    return torch.cat(inputs) if site.input else joined, joined


@torch.no_grad()
def direct_logits(model: Model, point: HookPoint, directions: NDArray[np.float32]) -> NDArray[np.float32]:
    """[n, vocabulary] what each direction writes to the logits, once the final norm has scaled it alone."""
    layer = model.anatomy.layers[point.layer]
    steps: list[nn.Module | None] = []
    if point.kind in (Kind.HEADS, Kind.NEURONS):
        heads = point.kind is Kind.HEADS
        write = HookPoint(point.layer, Kind.ATTN_OUT if heads else Kind.MLP_OUT)
        steps.append(layer.projection if heads else layer.down)
        steps.append(layer.outputs[write.kind] if layer.writers and follows_norm(model, write) else None)
    values = torch.from_numpy(directions).to(model.device, model.dtype)[None]
    for step in (*steps, model.anatomy.final_norm, model.hf_model.get_output_embeddings()):
        if step is not None:
            values = step(values) - step(torch.zeros_like(values[:, :1]))
    return values[0].float().cpu().numpy()

"""What a dictionary reads and writes, taken from the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from lesion.data.tokens.examples import Tokens
from lesion.engine.forward.runner import Runner
from lesion.engine.measure.activity import later_values, window_batches
from lesion.engine.measure.lens import unembed
from lesion.engine.model.model import Model
from lesion.errors import LesionError, quote
from lesion.progress import SILENT, Progress
from lesion.sites import Input, Site
from lesion.units import HookPoint, Kind, Target

Pair = tuple[Tensor, Tensor]
"""[tokens, input width] what a dictionary reads, and [tokens, width] what it should write, in float32."""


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


def source_of(model: Model, site: Site) -> tuple[HookPoint, Callable[[Tensor], Tensor]]:
    """Where a dictionary's input comes from, and what takes [N, ...] values there to [N, input width]."""
    layer, point = model.anatomy.layers[site.point.layer], site.point
    if site.input:
        point = HookPoint(point.layer, Kind.RESID_PRE if layer.parallel else Kind.RESID_MID)
    norm: Any = layer.mlp_norm if site.input in (Input.MLP, Input.NORMALIZED) else nn.Identity()
    if site.input is Input.NORMALIZED:
        epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)
        plain = functional.layer_norm if _ignores_mean(model, norm) else functional.rms_norm
        norm = partial(plain, normalized_shape=[model.anatomy.width], eps=epsilon)
    return point, lambda values: norm(values[None])[0].flatten(1).float()


def can_be_centred(model: Model, site: Site) -> bool:
    """Whether each token's own mean could be taken out of the site without changing the model's output."""
    norm = model.anatomy.final_norm
    return (
        site.point.kind not in (Kind.HEADS, Kind.NEURONS) and norm is not None and _ignores_mean(model, norm)
    )


def follows_norm(model: Model, point: HookPoint) -> bool:
    """Whether a norm stands between the attention or MLP module and this write, as in Gemma."""
    return model.anatomy.layers[point.layer].norm_after(point.kind) is not None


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
    points = {*(site.point for site in sites), *(source for source, _ in sources)}
    batches = replace(window_batches(runner, windows, list(points)), ordered=True)

    def work(indices: list[int]) -> list[Pair]:
        seen, pairs = later_values(batches, indices), []
        for site, (source, read) in zip(sites, sources, strict=True):
            outputs = seen[site.point].flatten(1).float()
            pairs.append((read(seen[source]) if site.input else outputs, outputs))
            check_activations(runner.model, site.point.layer, *pairs[-1])
        return pairs

    return batches.each(work, progress)


def read_joined(
    runner: Runner, sites: Sequence[Site], windows: Sequence[Tokens], progress: Progress = SILENT
) -> Iterator[Pair]:
    """Site by site, all batches together, on the CPU."""
    read = read_sites(runner, sites, windows, progress)
    batches = [[(inputs.cpu(), outputs.cpu()) for inputs, outputs in pairs] for pairs in read]
    for site in sites:
        inputs, outputs = zip(*(pairs.pop(0) for pairs in batches), strict=True)
        joined = torch.cat(outputs)
        yield torch.cat(inputs) if site.input else joined, joined


def read_site(runner: Runner, site: Site, windows: Sequence[Tokens]) -> Pair:
    return next(read_joined(runner, [site], windows))


def check_activations(model: Model, layer: int, *tensors: Tensor) -> None:
    if not all(values.isfinite().all() for values in tensors):
        raise LesionError(
            f"The activations of {quote(model.name, 200)} at layer {layer} are not finite. "
            "Use --dtype float32, and check its weights."
        )


@torch.no_grad()
def direct_logits(model: Model, point: HookPoint, directions: NDArray[np.float32]) -> NDArray[np.float32]:
    """[n, vocabulary] what each direction writes to the logits, once the final norm has scaled it alone."""
    layer = model.anatomy.layers[point.layer]
    steps: list[nn.Module | None] = []
    if point.kind in (Kind.HEADS, Kind.NEURONS):
        heads = point.kind is Kind.HEADS
        steps.append(layer.projection if heads else layer.down)
        steps.append(layer.norm_after(Kind.ATTN_OUT if heads else Kind.MLP_OUT))
    values = torch.from_numpy(directions).to(model.device, model.dtype)[None]
    for step in filter(None, steps):
        values = step(values) - step(torch.zeros_like(values[:, :1]))
    if (norm := model.anatomy.final_norm) is None:  # Gemma 3n merges its streams first, and writes to each.
        values = values[0].repeat(1, model.anatomy.width // values.shape[-1])
        return (unembed(model, values) - unembed(model, 0 * values[:1])).cpu().numpy()
    for step in (norm, model.hf_model.get_output_embeddings()):
        values = step(values) - step(torch.zeros_like(values[:, :1]))
    return values[0].float().cpu().numpy()

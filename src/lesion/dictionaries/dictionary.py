"""A sparse dictionary, whatever library wrote it."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lesion.engine.forward.kernels import linear
from lesion.sites import Input, Site

Activation = Literal["relu", "topk", "abstopk", "groupmax", "jumprelu", "gated"]
Normalisation = Literal["none", "constant_norm_rescale", "layer_norm"]


class Normalised(NamedTuple):
    """N tokens, ready for the encoder. The output is `scale · (codes @ decoder + bias) + shift`."""

    inputs: Tensor
    """[N, input width], centred and normalised as the encoder expects."""
    scale: Tensor
    """[N, 1]."""
    shift: Tensor
    """[N, width] or [N, 1]: the skip term, and any mean that was taken out."""

    def targets(self, outputs: Tensor) -> Tensor:
        """What the decoder would have to give for these [N, width] outputs."""
        return (outputs - self.shift) / self.scale


@dataclass(frozen=True, eq=False)
class Dictionary:
    """F features. All tensors are float32."""

    encoder: Tensor
    """[F, input width]."""
    encoder_bias: Tensor
    """[F]. For a gated SAE, that of the magnitudes."""
    decoder: Tensor
    """[F, width]."""
    bias: Tensor
    """[width]."""
    activation: Activation = "relu"
    k: int = 0
    """For topk, abstopk and groupmax, how many features may fire."""
    offset: Tensor | None = None
    """[input width] subtracted before the encoder. Files use the decoder's bias, which adapting changes."""
    threshold: Tensor | None = None
    """[F] for jumprelu."""
    gate_bias: Tensor | None = None
    log_gain: Tensor | None = None
    """[F] each, for a gated SAE."""
    skip: Tensor | None = None
    """[width, input width]."""
    normalisation: Normalisation = "none"
    transcoder: bool = False
    may_transcode: bool = False
    """Whether its file leaves that open, so that its site decides."""
    site: Site | None = None
    rival: Site | None = None
    """Another site that its file may mean. The activations decide."""
    centred: bool | None = None
    """Whether it expects activations less each token's own mean. None if its file does not say."""
    rescaled: bool | None = False
    """Whether it expects activations scaled by a factor that its file lacks. None if the file may not say."""
    boosts: str | None = None
    """The digest of the dictionary whose error it predicts."""
    by_module: bool = False
    """Whether the site was named as a module's output."""
    format: str = "sae_lens"
    config: dict[str, Any] = field(default_factory=dict)
    """What its file said that changes no output, to be written back."""

    def __len__(self) -> int:
        return len(self.decoder)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device | str) -> "Dictionary":
        moved: dict[str, Any] = {name: tensor.detach().to(device) for name, tensor in self.tensors.items()}
        return replace(self, **moved)

    def digest(self) -> str:
        """SHA-256 of all that decides its outputs."""
        digest = hashlib.sha256(json.dumps([self.activation, self.k, self.normalisation]).encode())
        for tensor in self.tensors.values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def normalise(self, inputs: Tensor, outputs: Tensor | None = None) -> Normalised:
        """Centre and scale. The shift restores each token's mean, for a transcoder that of its `outputs`."""
        scale, shift = inputs.new_ones(len(inputs), 1), inputs.new_zeros(len(inputs), 1)
        if self.centred:
            shift = (inputs if outputs is None else outputs).mean(1, keepdim=True)
            if not self.transcoder or (self.site and self.site.input is Input.STREAM):
                inputs = inputs - inputs.mean(1, keepdim=True)
        if self.skip is not None:
            shift = shift + linear(inputs, self.skip)
        mean: Tensor | float = 0
        size = scale
        if self.normalisation == "constant_norm_rescale":
            size = inputs.norm(dim=1, keepdim=True) / inputs.shape[1] ** 0.5
            size = size.where(size > 0, 1)
            inputs = inputs / size
        elif self.normalisation == "layer_norm":
            size, mean = torch.std_mean(inputs, dim=1, keepdim=True)
            inputs = (inputs - mean) / (size + 1e-5)
        # SAELens undoes the normalisation for SAEs alone.
        return Normalised(inputs, scale, shift) if self.transcoder else Normalised(inputs, size, shift + mean)

    def encode(self, inputs: Tensor) -> Tensor:
        """[N, input width] normalised inputs → [N, F] codes."""
        inputs = inputs if self.offset is None else inputs - self.offset
        if self.activation == "gated":
            assert self.gate_bias is not None
            assert self.log_gain is not None
            shared = linear(inputs, self.encoder)
            return (shared * self.log_gain.exp() + self.encoder_bias).relu() * (shared + self.gate_bias > 0)
        before = linear(inputs, self.encoder, self.encoder_bias)
        if self.activation == "topk":
            values, chosen = before.topk(self.k, sorted=False)
            return torch.zeros_like(before).scatter_(1, chosen, values.relu())
        if self.activation == "abstopk":
            chosen = before.abs().topk(self.k, sorted=False).indices
            return torch.zeros_like(before).scatter_(1, chosen, before.gather(1, chosen))
        if self.activation == "groupmax":
            groups = before.view(len(before), self.k, -1)
            values, chosen = groups.max(2, keepdim=True)
            return torch.zeros_like(groups).scatter_(2, chosen, values.relu()).flatten(1)
        return before.relu() if self.threshold is None else before.relu() * (before > self.threshold)

    def features(self, inputs: Tensor) -> Tensor:
        """[N, input width] activations → [N, F] multiples of each feature's direction."""
        normalised = self.normalise(inputs)
        codes = self.encode(normalised.inputs)
        return codes if self.normalisation == "none" else codes * normalised.scale

    def reconstruct(self, inputs: Tensor, outputs: Tensor | None = None) -> Tensor:
        """[N, input width] activations → [N, width]."""
        inputs, scale, shift = self.normalise(inputs, outputs)
        return scale * linear(self.encode(inputs), self.decoder.T, self.bias) + shift

    def scaled(self, factor: float) -> "Dictionary":
        """For an SAE that was trained on activations times `factor`: the same codes from the plain ones."""
        offset = None if self.offset is None else self.offset / factor
        decoder, bias = self.decoder / factor, self.bias / factor
        return replace(self, encoder=self.encoder * factor, decoder=decoder, bias=bias, offset=offset)

    def with_unit_directions(self) -> "Dictionary":
        """The lengths of the decoder's rows, moved into the encoder."""
        norms = self.decoder.norm(dim=1, keepdim=True)
        return replace(
            self,
            encoder=self.encoder * norms,
            encoder_bias=self.encoder_bias * norms[:, 0],
            decoder=self.decoder / norms.where(norms > 0, 1),
        )

    def with_offset(self, offset: Tensor | None) -> "Dictionary":
        """The same codes, with the difference between the two offsets folded into the encoder's biases."""
        step = torch.zeros(self.encoder.shape[1], device=self.encoder.device)
        step = step + (0 if offset is None else offset) - (0 if self.offset is None else self.offset)
        pieces = [rows.cpu().double() @ step.cpu().double() for rows in self.encoder.split(4096)]
        change = torch.cat(pieces).float().to(step.device)
        if self.gate_bias is None or self.log_gain is None:
            return replace(self, offset=offset, encoder_bias=self.encoder_bias + change)
        magnitudes = self.encoder_bias + self.log_gain.exp() * change
        return replace(self, offset=offset, encoder_bias=magnitudes, gate_bias=self.gate_bias + change)

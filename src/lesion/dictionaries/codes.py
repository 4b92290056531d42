"""A dictionary's codes on many tokens, kept sparse."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from lesion.dictionaries.dictionary import Dictionary

Values = NDArray[np.float32]
# Dense codes exist for this many cells at a time.
_CELLS = 2**23


@dataclass(frozen=True)
class Decoder:
    """All of a dictionary that adapting may change."""

    directions: Values
    """[F, width]."""
    bias: Values

    @classmethod
    def of(cls, dictionary: Dictionary) -> "Decoder":
        return cls(dictionary.decoder.cpu().numpy(), dictionary.bias.cpu().numpy())

    def put_in(self, dictionary: Dictionary) -> Dictionary:
        decoder, bias = (torch.from_numpy(x).to(dictionary.decoder) for x in (self.directions, self.bias))
        return replace(dictionary, decoder=decoder, bias=bias)


@dataclass(frozen=True)
class Encoded:
    """N tokens. `scale` and `shift` are as in `Normalised`."""

    codes: "sparse.csr_array[np.float32, tuple[int, int]]"
    """[N, F]."""
    outputs: Values
    """[N, width] the model's activations."""
    scale: Values
    shift: Values

    @property
    def targets(self) -> Values:
        """[N, width] what the decoder should give."""
        return (self.outputs - self.shift) / self.scale

    def reconstruct(self, decoder: Decoder) -> Values:
        """[N, width]."""
        return self.scale * (product(self.codes, decoder.directions) + decoder.bias) + self.shift

    def errors(self, decoder: Decoder) -> NDArray[np.float64]:
        """[N] squared."""
        return squares(self.reconstruct(decoder) - self.outputs)

    def deviations(self) -> NDArray[np.float64]:
        """[N] squared distances from the mean output."""
        return squares(centred(self.outputs))

    def fvu(self, decoder: Decoder) -> float:
        """The share of the outputs' variance that is left unexplained."""
        return float(self.errors(decoder).sum()) / (float(self.deviations().sum()) or np.nan)

    def firing_rates(self) -> NDArray[np.float64]:
        """[F] the share of tokens on which each feature fires."""
        return np.bincount(self.codes.indices, minlength=self.codes.shape[1]) / self.codes.shape[0]

    def __getitem__(self, rows: slice) -> "Encoded":
        return Encoded(self.codes[rows], self.outputs[rows], self.scale[rows], self.shift[rows])


def centred(rows: Values) -> Values:
    """Less their mean, which float32 would sum too roughly."""
    return rows - np.asarray(rows.mean(0, dtype=np.float64), np.float32)


def squares(rows: Values) -> NDArray[np.float64]:
    sums: NDArray[np.float64] = np.square(rows).sum(1, dtype=np.float64)
    return sums


@torch.no_grad()
def encode(dictionary: Dictionary, inputs: Tensor, outputs: Tensor) -> Encoded:
    device, pieces = dictionary.encoder.device, []
    normalised = dictionary.normalise(inputs.to(device), outputs.to(device))
    for rows in normalised.inputs.split(max(256, _CELLS // len(dictionary))):
        dense = dictionary.encode(rows)
        where = dense.nonzero(as_tuple=True)
        cells = where[0].int().cpu().numpy(), where[1].int().cpu().numpy()
        pieces.append(
            sparse.csr_array((dense[where].cpu().numpy(), cells), shape=(len(rows), len(dictionary)))
        )
    scale, shift = normalised.scale.cpu().numpy(), normalised.shift.cpu().numpy()
    return Encoded(sparse.vstack(pieces, format="csr"), outputs.cpu().numpy(), scale, shift)


def product(codes: "sparse.csr_array[np.float32, tuple[int, int]]", matrix: Values) -> Values:
    """`codes @ matrix`, on all cores. SciPy uses one."""
    indices, starts, values = map(torch.from_numpy, (codes.indices, codes.indptr, codes.data))
    return functional.embedding_bag(
        indices,
        torch.from_numpy(np.ascontiguousarray(matrix)),
        starts,
        mode="sum",
        per_sample_weights=values,
        include_last_offset=True,
    ).numpy()

"""When does the rotation help? From a case where the paper's assumptions hold, one change at a time."""

import numpy as np
from scipy import linalg, sparse

from lesion.dictionaries.codes import Decoder, Encoded
from lesion.methods.adaptation.refit import Refitter, Setting
from lesion.papers.claims import Log
from lesion.stats.seeds import stream

# The share of a direction's energy outside the leading subspace, and whether the shift turns the activations.
CASES = {
    "a turned subspace": (0.0, True),
    "turned, with 40% of the energy outside it": (0.4, True),
    "not turned, but other features fire": (0.4, False),
}
_WIDTH, _RANK, _FEATURES, _TOKENS, _SEEDS = 96, 8, 384, 2048, 10


def measure_planted(log: Log) -> None:
    for seed in range(log.seed, log.seed + _SEEDS):
        for name, case in CASES.items():
            log.under(seed=seed).add(f"planted {name}", error_ratio(stream(seed, "planted shift"), *case))


def error_ratio(rng: np.random.Generator, outside: float, turned: bool) -> float:
    """The rotated decoder's squared error over the fixed one's, on tokens that it was not fitted on."""
    scales = np.repeat([(1 - outside) / _RANK, outside / (_WIDTH - _RANK)], [_RANK, _WIDTH - _RANK]) ** 0.5
    directions = rng.normal(size=(_FEATURES, _WIDTH)) * scales
    # Each leading axis tilts by half a radian, towards an axis of its own outside the subspace.
    tilt = 0.5 * turned * np.eye(_WIDTH, k=_RANK) * (np.arange(_WIDTH) < _RANK)[:, None]
    rates = np.full(_FEATURES, 0.03) if turned else 0.3 * (rng.random(_FEATURES) < 0.1)
    codes = rng.exponential(size=(2 * _TOKENS, _FEATURES)) * (rng.random((2 * _TOKENS, _FEATURES)) < rates)
    values = codes @ directions @ linalg.expm(tilt - tilt.T) + 0.1 * rng.normal(size=(len(codes), _WIDTH))
    ones = np.ones((len(codes), 1), np.float32)
    tokens = Encoded(sparse.csr_array(codes.astype(np.float32)), values.astype(np.float32), ones, 0 * ones)
    fixed = Decoder(directions.astype(np.float32), np.zeros(_WIDTH, np.float32))
    rotated = Refitter(fixed, [tokens[:_TOKENS]]).fit(Setting("rotation", _RANK))
    return tokens[_TOKENS:].fvu(rotated) / tokens[_TOKENS:].fvu(fixed)

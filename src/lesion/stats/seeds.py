"""Random streams that do not depend on the order of work."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, row: int = 0) -> np.random.Generator:
    """A generator fixed by its three arguments, so that batching or splitting a run changes no draw."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), row])

"""What the speed benchmarks share: a clock, and a row of the table that `make bench` prints."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Row(NamedTuple):
    """The seconds that one job takes in lesion, and in what it is compared with."""

    job: str
    ours: float
    other: str
    theirs: float


def timed(work: Callable[[], T], repeats: int = 1) -> tuple[float, T]:
    """The median seconds, and the last value."""
    seconds = []
    for _ in range(repeats):
        start, value = time.perf_counter(), work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), value

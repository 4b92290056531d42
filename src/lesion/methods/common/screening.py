"""Screen, then verify: gradients rank every unit, and exact passes measure the leaders."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from lesion.stats.seeds import stream


class Screen(ABC):
    """Units, known by their numbers, whose estimates give way to exact values as they are measured."""

    def __init__(self, size: int) -> None:
        self.exact = np.zeros(size, dtype=bool)
        self.spot_checks: list[int] = []
        """Units that were measured at random, to test the screen."""

    @abstractmethod
    def order(self) -> NDArray[np.intp]:
        """Best first, by all that is known so far."""

    @abstractmethod
    def _measure(self, units: list[int]) -> None:
        """Put exact values in place of these units' estimates."""

    def leaders(self, depth: int) -> list[int]:
        """Those that must be exact in the end."""
        return list(self.order()[:depth].tolist())

    @abstractmethod
    def in_doubt(self, measured: list[int]) -> bool:
        """Whether the units of the last round show that the screen may have missed a leader."""

    def verify(self, units: Iterable[int]) -> None:
        if wanted := [unit for unit in dict.fromkeys(units) if not self.exact[unit]]:
            self._measure(wanted)
            self.exact[wanted] = True

    def verify_leaders(
        self, depth: int, seed: int, *, first: list[int], spot_checks: int, widening: int
    ) -> None:
        """Measure `first` and some random units, and then any leader that is still an estimate.

        A round that leaves doubt is followed by one with twice `widening` of the next best and twice the spot
        checks, then four times, and so on.
        """
        shuffled, scale = stream(seed, "spot checks").permutation(len(self.exact)), 1

        def with_spot_checks(best: list[int]) -> list[int]:
            left = shuffled[~self.exact[shuffled] & ~np.isin(shuffled, best)]
            self.spot_checks += (random := left[: scale * spot_checks].tolist())
            return [*best, *random]

        wanted = with_spot_checks(first)
        while wanted:
            self.verify(wanted)
            if self.in_doubt(wanted):
                scale, order = 2 * scale, self.order()
                wanted = with_spot_checks(order[~self.exact[order]][: scale * widening].tolist())
            else:
                wanted = [unit for unit in self.leaders(depth) if not self.exact[unit]]

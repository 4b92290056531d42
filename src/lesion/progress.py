"""Progress on stderr."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

T = TypeVar("T")
_LOG_SECONDS = 30


@dataclass(frozen=True)
class Progress:
    """Announces a piece of work and the time that is left: as a bar on a terminal, as lines in a log."""

    label: str = ""
    shown: bool = False

    def at(self, label: str) -> "Progress":
        return Progress(label, self.shown)

    def track(self, steps: Iterable[T], total: int) -> Iterator[T]:
        with self.meter(total) as advance:
            for step in steps:
                yield step
                advance(1)

    @contextmanager
    def meter(self, total: int) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with each amount of work that is done."""
        if not self.shown:
            yield lambda _: None
        elif sys.stderr.isatty():
            from rich import console, markup, progress

            # Its default of 30 s would show no estimate where a step takes longer.
            terminal = console.Console(stderr=True)
            with progress.Progress(console=terminal, speed_estimate_period=600, transient=True) as bar:
                task = bar.add_task(markup.escape(self.label), total=total)
                yield lambda amount: bar.advance(task, amount)
        else:
            yield _Log(self.label, total).advance


class _Log:
    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._started = self._written = time.monotonic()
        print(f"{label}...", file=sys.stderr, flush=True)

    def advance(self, amount: int) -> None:
        self._done, now = self._done + amount, time.monotonic()
        if now - self._written >= _LOG_SECONDS and 0 < self._done < self._total:
            self._written, share = now, self._done / self._total
            left = timedelta(seconds=round((now - self._started) * (1 / share - 1)))
            print(f"{self._label}: {share:.0%}, about {left} left", file=sys.stderr, flush=True)


SILENT = Progress()

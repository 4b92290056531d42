"""Progress on stderr."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    """Announces one stage of work: as a bar on a terminal, as a single line in a log."""

    stage: str = ""
    shown: bool = False

    def at(self, stage: str) -> "Progress":
        return Progress(stage, self.shown)

    def track(self, steps: Iterable[T], total: int) -> Iterator[T]:
        if self.shown and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import track

            steps = track(steps, self.stage, total=total, console=Console(stderr=True), transient=True)
        elif self.shown:
            print(f"{self.stage}...", file=sys.stderr, flush=True)
        yield from steps


SILENT = Progress()

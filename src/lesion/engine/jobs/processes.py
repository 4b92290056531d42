"""The processes that torchrun started. They exchange bytes, through torch.distributed's collectives."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from zlib import crc32

import torch
from torch import distributed

from lesion.engine.jobs.journal import CutShortError
from lesion.errors import LesionError, first_line

_MEETING_TIMEOUT = timedelta(minutes=5)
# A process that dies closes its sockets, which needs no timeout. A short one would take slow for dead.
_EXCHANGE_TIMEOUT = timedelta(days=1)


class Processes:
    """Every process must make the same calls, with the same `label`. Each call waits for all of them."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank: int = group.rank()
        self.size: int = group.size()

    def numbers(self, label: str, number: int) -> list[int]:
        """Each process's number, by rank."""
        mine = torch.tensor([crc32(label.encode()), number])
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        with _noticing_death():
            distributed.all_gather(everyone, mine, self._group)
        labels, numbers = torch.stack(everyone).T.tolist()
        if strays := [rank for rank in range(self.size) if labels[rank] != labels[0]]:
            raise CutShortError(
                f"Process {strays[0]} is not doing the same work as the first. Give every process the same "
                "command, files, model and library versions."
            )
        return list(numbers)

    def gather(self, label: str, message: bytes) -> list[bytearray]:
        """Each process's message, by rank. An `all_gather` would pad them all to the longest."""
        sizes = self.numbers(label, len(message))
        messages = [bytearray(message if rank == self.rank else size) for rank, size in enumerate(sizes)]
        with _noticing_death():
            for rank, buffer in enumerate(messages):
                if buffer:
                    tensor = torch.frombuffer(buffer, dtype=torch.uint8)
                    distributed.broadcast(tensor, group=self._group, group_src=rank)
        return messages

    def finish(self) -> None:
        """Wait for the others. This process has every result by now, so their trouble is no longer its."""
        with suppress(CutShortError):
            self.numbers("finished", 0)

    def close(self) -> None:
        """Close the sockets. A process that is still at work takes that as a failure."""
        if distributed.is_initialized():
            distributed.destroy_process_group()
        self._group = None


def join() -> Processes:
    """Meet the other processes. Results are small and on the CPU, so gloo serves for GPUs too."""
    try:
        distributed.init_process_group("gloo", timeout=_MEETING_TIMEOUT)
        # Libraries hold on to the default group, so its threads could outlive Python and abort the process.
        return Processes(distributed.new_group(timeout=_EXCHANGE_TIMEOUT))
    except (RuntimeError, ValueError, OSError) as error:
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise LesionError(f"The processes could not meet at {address}: {first_line(error)}") from error


@contextmanager
def _noticing_death() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = first_line(error).split("] ", 1)[-1].partition(". ")[0].rstrip(".")
        raise CutShortError(f"Another process has died or stopped ({cause}).") from error

"""The processes of one run. Each hears all that any of them posts, and all hear it in the same order."""

import io
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor, distributed

from lesion.engine.jobs import records
from lesion.engine.jobs.journal import CutShortError
from lesion.errors import LesionError, first_line

Gather = Callable[[Tensor], list[Tensor]]
"""Each process's tensor, by rank. All have one shape."""

# A process that dies closes its sockets, which shows at once. This is for a machine that falls silent.
_SILENCE = timedelta(minutes=5)
_PAUSE_SECONDS = 0.02
_ROUND_BYTES = 2**24


class _State(IntEnum):
    WORKING = 0
    FINISHED = 1
    FAILED = 2


class Team:
    """A thread does the talking, so no process waits for another's item, and slow is not taken for dead."""

    def __init__(
        self, rank: int, size: int, gather: Gather, close: Callable[[], None] = lambda: None
    ) -> None:
        self._close = close
        self.rank, self.size, self._gather, self._state = rank, size, gather, _State.WORKING
        self._outbox = queue.SimpleQueue[bytes]()
        self._inbox = queue.SimpleQueue[tuple[int, bytes] | CutShortError]()
        self._posted = threading.Event()
        self._thread = threading.Thread(target=self._talk, daemon=True)
        self._thread.start()

    def post(self, message: bytes) -> None:
        self._outbox.put(message)
        self._posted.set()

    @property
    def has_news(self) -> bool:
        return not self._inbox.empty()

    def receive(self) -> tuple[int, bytes]:
        """The next message, with the rank that posted it."""
        if isinstance(news := self._inbox.get(), CutShortError):
            raise news
        return news

    def leave(self, *, failed: bool = False) -> None:
        """Wait until the others have finished too, or tell them of a failure."""
        self._state = _State.FAILED if failed else _State.FINISHED
        self._posted.set()
        self._thread.join(5 if failed else None)
        if not self._thread.is_alive():
            self._close()

    def _talk(self) -> None:
        try:
            told = False
            while (states := self._round()) != [_State.FINISHED] * self.size:
                if _State.FAILED in states:
                    self._inbox.put(CutShortError(f"Process {states.index(_State.FAILED)} has stopped."))
                    return
                if _State.FINISHED in states and not told:
                    # It has heard all that was due. Whoever waits for more is doing something else.
                    told = True
                    self._inbox.put(out_of_step(states.index(_State.FINISHED)))
        except Exception as error:  # Whatever it is, the main thread must not wait for ever.
            cause = first_line(error).split("] ", 1)[-1].partition(". ")[0].rstrip(".")
            self._inbox.put(CutShortError(f"Another process has died or fallen silent ({cause})."))

    def _round(self) -> list[int]:
        if self._outbox.empty():
            self._posted.wait(_PAUSE_SECONDS)
        self._posted.clear()
        state, mail = self._state, io.BytesIO()
        with suppress(queue.Empty):
            while mail.tell() < _ROUND_BYTES:
                records.write(mail, self._outbox.get_nowait())
        states, sizes = torch.stack(self._gather(torch.tensor([state, mail.tell()]))).T.tolist()
        own, heard = np.frombuffer(mail.getbuffer(), np.uint8), [io.BytesIO() for _ in sizes]
        # In slices, since each process's share of a gather is padded to the largest.
        for start in range(0, max(sizes), _ROUND_BYTES):
            part = np.zeros(min(_ROUND_BYTES, max(sizes) - start), np.uint8)
            part[: len(own[start : start + len(part)])] = own[start : start + len(part)]
            for into, size, got in zip(heard, sizes, self._gather(torch.from_numpy(part)), strict=True):
                into.write(got.numpy()[: max(size - start, 0)].data)
        for rank, stream in enumerate(heard):
            stream.seek(0)
            for message in records.read(stream):
                self._inbox.put((rank, message))
        return list(states)


def out_of_step(rank: int) -> CutShortError:
    return CutShortError(
        f"Process {rank} is not doing the same work as the others. Give every process the same command, "
        "files, model and library versions."
    )


def join() -> Team:
    """Meet the other processes that torchrun started. Results are small and on the CPU, so gloo does."""
    from accelerate import PartialState  # type: ignore[import-untyped]

    try:
        state = PartialState(cpu=True, backend="gloo", timeout=_SILENCE)
        # Libraries hold on to the default group, so its threads could outlive Python and abort the process.
        size, groups = distributed.get_world_size(), [distributed.new_group(timeout=_SILENCE)]
    except (RuntimeError, ValueError, OSError) as error:
        address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise LesionError(f"The processes could not meet at {address}: {first_line(error)}") from error

    def gather(own: Tensor) -> list[Tensor]:
        everyone = [torch.empty_like(own) for _ in range(size)]
        distributed.all_gather(everyone, own, groups[0])
        return everyone

    def close() -> None:
        if distributed.is_initialized():
            distributed.destroy_process_group()
        groups.clear()

    return Team(state.process_index, size, gather, close)

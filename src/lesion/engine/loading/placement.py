"""Where a model's weights go, and what that leaves for its batches."""

import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from filelock import FileLock

from lesion.engine.forward.runner import default_budget
from lesion.engine.model.model import input_device
from lesion.errors import LesionError, first_line, quote

# With offloading, the weights that stay take this share of the limit.
_WEIGHTS_SHARE = 0.6
# Batches get this share of what the weights leave. The rest is for results, and for the allocator's gaps.
_BATCH_SHARE = 0.5
_PREFIX, _LOCK = "lesion-weights-", "lesion.lock"
# Longer than it takes to lock a new scratch folder.
_GRACE_SECONDS = 10


def check_device(device: str | torch.device) -> torch.device:
    """`auto` is CUDA if there is any. Under torchrun, plain `cuda` is the process's own GPU."""
    try:
        target = torch.device(
            ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device
        )
        if target == torch.device("cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
            target = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            torch.cuda.set_device(target)
        torch.zeros(1, device=target).item()
    except Exception as error:  # Each backend fails in its own way.
        raise LesionError(
            f"The device {quote(str(device))} cannot be used: {first_line(error).rstrip('.')}. Try cpu."
        ) from error
    return target


def read_size(value: object) -> int | None:
    """Bytes, from a number of them or from a size such as `40GB` or `1.5GiB`."""
    if value is None:
        return None
    size = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else 0
    pattern = r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT])(iB|B|)"
    if isinstance(value, str) and (found := re.fullmatch(pattern, value.strip(), re.IGNORECASE | re.ASCII)):
        step = 1000 if found[3].upper() == "B" else 1024  # A bare 40G is binary, as in Slurm.
        size = int(float(found[1]) * step ** (1 + "KMGT".index(found[2].upper())))
    if size <= 0:
        raise LesionError(f"The memory limit is {quote(value)}. Give a size, such as 40GB or 1.5GiB.")
    return size


def offloaded(
    read: Callable[..., tuple[Any, Any]], device: torch.device, limit: int | None
) -> tuple[Any, Any]:
    """Call `read` for a model and its tokenizer, with the options that make transformers offload weights."""
    room, scratch = _room(device, limit), Scratch()
    try:
        # Only weights that cannot be read from the checkpoint as they are get written to the folder.
        hf_model, tokenizer = read(max_memory=room, device_map="sequential", offload_folder=scratch.path)
    except Exception:
        scratch.remove()
        raise
    scratch.keep_for(hf_model)
    if input_device(hf_model).type != device.type:  # With nothing on it, accelerate computes on the CPU.
        raise LesionError(f"No part of the model fits on {device}. Raise --max-memory, or use the CPU.")
    return hf_model, tokenizer


def _room(device: torch.device, limit: int | None) -> dict[int | str, int]:
    """Bytes of weights for the device and for the CPU, as transformers takes them. The rest stay on disk.

    No second GPU is offered, since a batch's tensors must be on one device.
    """
    if device.type not in ("cpu", "cuda"):
        raise LesionError(f"--device-map auto runs on cpu or cuda, not on {quote(str(device))}.")
    # The processes of one machine share its memory.
    room: dict[int | str, int] = {"cpu": _free_on_host() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))}
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        room = {index: limit or torch.cuda.mem_get_info(device)[0]} | room
    elif limit:
        room["cpu"] = limit
    return {place: int(_WEIGHTS_SHARE * size) for place, size in room.items()}


def batch_budget(network: Any, device: torch.device, limit: int | None) -> int | None:
    if limit is None:
        return None
    held = sum(weight.nbytes for weight in network.parameters() if weight.device.type == device.type)
    if held >= limit:
        raise LesionError(
            f"The weights take {held / 1e6:,.4g} MB, which leaves nothing of the memory limit of "
            f"{limit / 1e6:,.4g} MB. Raise --max-memory, or add --device-map auto to offload some."
        )
    budget = max(int(_BATCH_SHARE * (limit - held)), 1)
    # Larger batches are no faster on a CPU, and would round differently.
    return min(budget, default_budget(device)) if device.type == "cpu" else budget


def _free_on_host() -> int:
    """A scheduler or a container limits memory by a control group, which the machine's figures ignore."""
    limits = [int(psutil.virtual_memory().available)]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                group, file = Path(name.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
                for folder in (group, *group.parents):
                    with suppress(OSError, ValueError):
                        limits.append(int(Path("/sys/fs/cgroup", controllers, folder, file).read_text()))
    return min(limits)


class Scratch:
    """A temporary folder for weights, locked while in use. The next run removes what a killed one leaves."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._lock = FileLock(self.path / _LOCK, timeout=0, thread_local=False)
        with suppress(NotImplementedError):  # Some clusters mount their disks without locks.
            self._lock.acquire()
            _remove_abandoned(self.path)

    def remove(self) -> None:
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)

    def keep_for(self, owner: object) -> None:
        weakref.finalize(owner, self.remove)


def _remove_abandoned(mine: Path) -> None:
    for folder in mine.parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # That includes a lock that is held.
            found = folder.lstat()
            old = time.time() - found.st_mtime > _GRACE_SECONDS
            if old and found.st_uid == mine.stat().st_uid and not folder.is_symlink():
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)

"""Where a model's weights go, in which precision, and what that leaves for its batches."""

import os
import re
from numbers import Integral
from typing import Any

import torch

from lesion.engine.devices import all_devices, free_memory
from lesion.engine.forward.runner import default_budget
from lesion.engine.jobs import job
from lesion.errors import LesionError, first_line, quote

# Weights should take no more than this share of a device's memory.
_WEIGHTS_SHARE = 0.6
# Batches get this share of what the weights leave. The rest is for results, and for the allocator's gaps.
_BATCH_SHARE = 0.5
_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def check_device(device: str | torch.device) -> torch.device:
    """Under torchrun, plain `cuda` is the process's own GPU."""
    try:
        target = torch.device(best_device() if device == "auto" else device)
        if target == torch.device("cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
            target = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            torch.cuda.set_device(target)
        torch.zeros(1, device=target).item()
        free_memory(target)
    except Exception as error:  # Each backend fails in its own way.
        raise LesionError(
            f"The device {quote(str(device))} cannot be used: {first_line(error).rstrip('.')}. Try cpu."
        ) from error
    return target


def check_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None for `auto`."""
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise LesionError(f"The dtype {quote(dtype)} is not supported. Use one of: {', '.join(_DTYPES)}.")
    return _DTYPES[name]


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


def offered(device: torch.device, *, spread: bool) -> list[torch.device]:
    """The devices that may compute. To `spread` over a kind of GPU, with no number, is to be offered all."""
    if not spread or device.index is not None or device.type in ("cpu", "mps"):
        return [device]
    return [torch.device(device.type, n) for n in range(torch.get_device_module(device).device_count())]


def precision_that_fits(n_parameters: int, devices: list[torch.device]) -> torch.dtype:
    """float16 is never chosen, since many models overflow it."""
    fits = 4 * n_parameters <= _WEIGHTS_SHARE * sum(map(_free, devices))
    if processes := job.current().processes:  # All must agree, and none may load before the rest have looked.
        fits = all(processes.numbers("precision", int(fits)))
    return torch.float32 if fits else torch.bfloat16


def _free(device: torch.device) -> int:
    """The processes of one machine share its memory."""
    return free_memory(device) // (1 if device.type == "cuda" else int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def room(devices: list[torch.device], limit: int | None) -> dict[int | str, int]:
    """Bytes of weights for each device and for the CPU, as transformers takes them. The rest stay on disk."""
    sizes: dict[int | str, int] = {}
    for device in devices:
        named = device.type in ("cpu", "mps")
        sizes[device.type if named else torch.empty(0, device=device).device.index] = limit or _free(device)
    if not sizes.keys() & {"cpu", "mps"}:  # A Mac's GPU has no memory apart from the host's.
        sizes["cpu"] = _free(torch.device("cpu"))
    return {place: int(_WEIGHTS_SHARE * size) for place, size in sizes.items()}


def batch_budget(network: Any, limit: int | None) -> int | None:
    if limit is None:
        return None
    devices = all_devices(network)
    held = max(sum(own.nbytes for own in network.parameters() if own.device == device) for device in devices)
    if held >= limit:
        raise LesionError(
            f"The weights take {held / 1e6:,.4g} MB, which leaves nothing of the memory limit of "
            f"{limit / 1e6:,.4g} MB. Raise --max-memory, use --dtype bfloat16, or add --device-map auto."
        )
    budget = max(int(_BATCH_SHARE * (limit - held)), 1)
    # Larger batches are no faster on a CPU, and would round differently.
    return min(budget, default_budget(devices)) if devices[0].type == "cpu" else budget

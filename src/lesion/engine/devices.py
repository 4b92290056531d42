"""What differs between devices: their free memory, copies to them, and a model that is split over several."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from accelerate.hooks import AlignDevicesHook  # type: ignore[import-untyped]
from torch import Tensor, nn

from lesion.engine import temporary


def send(values: Any, device: torch.device) -> Tensor:
    """Copy from the host. A plain copy would first wait for all the work in the device's queue."""
    # CUDA has read the host's values when the call returns. MPS may read them after they are freed.
    return torch.as_tensor(values).to(device, non_blocking=device.type != "mps")


def in_float64(values: Tensor) -> Tensor:
    """On the host, unless they are on CUDA. MPS has no float64."""
    return (values if values.is_cuda else values.cpu()).double()


def free_memory(device: torch.device) -> int:
    """Bytes that this process could still take."""
    if device.type == "cpu":
        return _free_on_host()
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    backend = torch.get_device_module(device)
    cached = backend.memory_reserved(device) - backend.memory_allocated(device)
    return int(backend.mem_get_info(device)[0] + cached)


def _free_on_host(root: Path = Path("/")) -> int:
    """A scheduler or a container limits memory by a control group, which the machine's figures ignore."""
    free = [int(psutil.virtual_memory().available)]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                # Only these count as used, since the kernel drops cached files when it needs the room.
                limit, used = (
                    ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
                )
                for group in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents):
                    with suppress(OSError, ValueError):
                        folder = root / "sys/fs/cgroup" / controllers / group
                        sizes = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                        free.append(int((folder / limit).read_text()) - int(sizes.get(used, 0)))
    return max(min(free), 0)


def placing_hooks(module: nn.Module) -> list[Any]:
    """accelerate's hooks on this module, which move its inputs and fetch its offloaded weights."""
    outer = getattr(module, "_hf_hook", None)
    return [hook for hook in getattr(outer, "hooks", [outer]) if isinstance(hook, AlignDevicesHook)]


def input_device(network: Any) -> torch.device:
    """Where batches, edits and results live."""
    embeddings = network.get_input_embeddings()
    # Offloaded weights have no device until accelerate's hook fetches them.
    return (_running_on(embeddings) or [embeddings.weight.device])[0]


def all_devices(network: nn.Module) -> list[torch.device]:
    """Those that compute, starting with the input's."""
    others = (device for module in network.modules() for device in _running_on(module))
    return list(dict.fromkeys([input_device(network), *others]))


def _running_on(module: nn.Module) -> list[torch.device]:
    named = {hook.execution_device for hook in placing_hooks(module)} - {None}
    return [torch.empty(0, device=name).device for name in named]  # This turns `cuda` and 0 into `cuda:0`.


@contextmanager
def returning(network: nn.Module) -> Iterator[None]:
    """Each module of a split model gives its output where its input was, so a caller sees one device."""
    with ExitStack() as stack:
        for module in network.modules() if all_devices(network)[1:] else ():
            for hook in placing_hooks(module):
                stack.enter_context(temporary.attribute(hook, "io_same_device", True))
        yield

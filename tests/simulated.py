"""Two devices that stand in for GPUs. They compute on the CPU, and refuse what CUDA or MPS would refuse.

Importing this changes torch for the whole process, so only `pytest --device simulated` does it.
"""

import weakref
from collections import Counter
from pathlib import Path

import torch
import torchgen
import yaml
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
_setup_privateuseone_for_python_backend(NAME)
torch.simulated.get_amp_supported_dtype = list
torch.simulated.device_count = lambda: 2
torch.simulated.memory_reserved = torch.simulated.memory_allocated = lambda device=None: 0
torch.simulated.mem_get_info = lambda device: (capacity - used[torch.device(device).index or 0], capacity)
torch.simulated.empty_cache = torch.accelerator.empty_cache = lambda: None
# Autograd's worker threads expect real devices, and leaving inference mode switches them on again.
_backward = torch.autograd._engine_run_backward
torch.autograd._engine_run_backward = torch.autograd.set_multithreading_enabled(False)(_backward)

aten = torch.ops.aten
capacity, used, _counted = 2**33, Counter(), weakref.WeakSet()
"""Each device's bytes, and by its number those that are taken."""
waits = Counter()
"""By operator, how often the host has had to wait for the device's queue."""

_TRANSFERS = {aten._to_copy, aten.copy_}
_TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _missing_on_mps():
    """By torch's own table of kernels: the operators that have one for the CPU and none for a Mac's GPU."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {e["func"].partition("(")[0]: e for e in yaml.load(table.read_bytes(), yaml.CSafeLoader)}
    for name, entry in entries.items():
        keys = ", ".join(entries[entry.get("structured_delegate", name)].get("dispatch", ())).split(", ")
        if "CPU" in keys and not any(key.startswith(("MPS", "Composite")) for key in keys):
            yield f"aten::{name}"


_MISSING = set(_missing_on_mps())


def _allocate(held, index):
    if held.dtype == torch.float64:
        raise TypeError("MPS has no float64")
    if held.layout == torch.strided and (storage := held.untyped_storage()) not in _counted:
        if used[index] + (size := storage.nbytes()) > capacity:
            raise torch.OutOfMemoryError(f"{NAME}:{index} is out of memory")
        used[index] += size
        _counted.add(storage)
        weakref.finalize(storage, used.subtract, {index: size}).atexit = False


class Remote(torch.Tensor):
    """Says that it is on the device, and keeps its values in `held`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, index=None, requires_grad=False):
        if index is None:  # accelerate makes a parameter anew by calling its class.
            return torch.nn.Parameter(held, requires_grad)
        _allocate(held, index)
        layout = (held.stride(), held.storage_offset()) if held.layout == torch.strided else ()
        remote = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, *layout, dtype=held.dtype, device=torch.device(NAME, index)
        )
        remote.held = held
        return remote

    def __repr__(self):
        return f"Remote({self.held})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def data_ptr(self):
        """accelerate tells tied weights by it."""
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert a tensor on {NAME} to numpy")
        return self.detach().cpu().numpy()

    # With these two, `Module.to` keeps tied weights tied.
    def __tensor_flatten__(self):
        return ["held"], self.device.index

    @staticmethod
    def __tensor_unflatten__(inner, index, *_):
        return Remote(inner["held"], index)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        index = _check_devices(operator, args, kwargs)
        if operator.name() in _MISSING:
            raise NotImplementedError(f"MPS has no {operator}")
        if _waits(operator, args, kwargs):
            waits[str(operator)] += 1
        if operator is aten.histc.default:  # Unlike the CPU, CUDA counts integers.
            args = (args[0].float(), *args[1:])
        result = operator(*pytree.tree_map(_on_host, args), **pytree.tree_map(_on_host, kwargs))
        if _leaves_device(operator, args, kwargs):
            return result
        # A view must be an inference tensor only if its base is.
        inference = args[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(inference):
            result = pytree.tree_map_only(torch.Tensor, lambda held: Remote(held, index), result)
        if torch.Tag.inplace_view in operator.tags:
            return return_and_correct_aliasing(operator, args, kwargs, result)
        return kwargs.get("out", args[0]) if operator._schema.is_mutable and result is not None else result


def _on_host(value):
    if isinstance(value, Remote):
        return value.held
    return torch.device("cpu") if isinstance(value, torch.device) and value.type == NAME else value


def _is_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, Remote)


def _leaves_device(operator, args, kwargs):
    return (kwargs.get("device") or torch.device(NAME)).type != NAME or (
        operator is aten.copy_.default and _is_host(args[0])
    )


def _check_devices(operator, args, kwargs):
    """Gives the result's device. Only copies, indices and scalars that are just read may be on the host."""
    found = [leaf.device.index for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Remote)]
    index = (kwargs["device"].index or 0) if kwargs.get("device") else found[0]
    if operator.overloadpacket in _TRANSFERS:
        return index
    indexed = operator.overloadpacket in _TAKE_HOST_INDICES
    operands = pytree.tree_leaves((args[0], args[2:]) if indexed else (args, kwargs))
    written = (indexed or operator._schema.is_mutable) and _is_host(args[0])
    if written or len(set(found)) > 1 or any(_is_host(operand) and operand.ndim for operand in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    return index


def _waits(operator, args, kwargs):
    if operator.overloadpacket in _TAKE_HOST_INDICES:
        return any(index is not None and (_is_host(index) or index.dtype == torch.bool) for index in args[1])
    if operator is aten.copy_.default and _is_host(args[1]):
        return not any(args[2:])
    return _leaves_device(operator, args, kwargs) or not _NEED_VALUES.isdisjoint(operator.tags)


def _created(operator, *args, **kwargs):
    return Remote(operator(*args, **kwargs | {"device": "cpu"}), kwargs["device"].index or 0)


def _copied(source, target, non_blocking=False):
    """`torch.tensor` fills its result this way, without asking the subclass."""
    waits["aten._copy_from"] += not non_blocking
    _on_host(target).copy_(_on_host(source))
    return target


# These take no tensor, so no subclass is asked about them.
_library = torch.library.Library("aten", "IMPL")
for _packet in (aten.empty, aten.empty_strided, aten.arange, aten.eye, aten.linspace):
    for _operator in map(_packet.__getattr__, _packet.overloads()):
        if any(argument.name == "device" for argument in _operator._schema.arguments):
            _library.impl(_operator, lambda *a, _made=_operator, **k: _created(_made, *a, **k), "PrivateUse1")
_library.impl("_copy_from", _copied, "PrivateUse1")

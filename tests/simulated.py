"""A device that stands in for a GPU. It computes on the CPU, and refuses what CUDA would refuse.

Importing this changes torch for the whole process, so only `pytest --device simulated` does it.
"""

from collections import Counter

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
_setup_privateuseone_for_python_backend(NAME)
torch.simulated.get_amp_supported_dtype = list
torch.autograd.set_multithreading_enabled(False)  # The engine's worker threads expect a real device.

aten, DEVICE = torch.ops.aten, torch.device(NAME, 0)
waits = Counter()
"""By operator, how often the host has had to wait for the device's queue."""

_TRANSFERS = {aten._to_copy, aten.copy_}
_TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Remote(torch.Tensor):
    """Says that it is on the device, and keeps its values in `held`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = (held.stride(), held.storage_offset()) if held.layout == torch.strided else ()
        remote = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, *layout, dtype=held.dtype, device=DEVICE
        )
        remote.held = held
        return remote

    def __repr__(self):
        return f"Remote({self.held})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert a tensor on {NAME} to numpy")
        return self.detach().cpu().numpy()

    # With these two, `Module.to` keeps tied weights tied.
    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Remote(inner["held"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        _check_devices(operator, args, kwargs)
        if _waits(operator, args, kwargs):
            waits[str(operator)] += 1
        result = operator(*pytree.tree_map(_on_host, args), **pytree.tree_map(_on_host, kwargs))
        if _leaves_device(operator, args, kwargs):
            return result
        # A view must be an inference tensor only if its base is.
        inference = args[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(inference):
            result = pytree.tree_map_only(torch.Tensor, Remote, result)
        if torch.Tag.inplace_view in operator.tags:
            return return_and_correct_aliasing(operator, args, kwargs, result)
        return kwargs.get("out", args[0]) if operator._schema.is_mutable and result is not None else result


def _on_host(value):
    if isinstance(value, Remote):
        return value.held
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _is_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, Remote)


def _leaves_device(operator, args, kwargs):
    return (kwargs.get("device") or DEVICE).type != NAME or (
        operator is aten.copy_.default and _is_host(args[0])
    )


def _check_devices(operator, args, kwargs):
    """Only copies, a device tensor's indices, and scalars that are merely read may be on the host."""
    if operator.overloadpacket in _TRANSFERS:
        return
    indexed = operator.overloadpacket in _TAKE_HOST_INDICES
    operands = pytree.tree_leaves((args[0], args[2:]) if indexed else (args, kwargs))
    written = (indexed or operator._schema.is_mutable) and _is_host(args[0])
    if written or any(_is_host(operand) and operand.ndim for operand in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")


def _waits(operator, args, kwargs):
    if operator.overloadpacket in _TAKE_HOST_INDICES:
        return any(index is not None and (_is_host(index) or index.dtype == torch.bool) for index in args[1])
    if operator is aten.copy_.default and _is_host(args[1]):
        return not any(args[2:])
    return _leaves_device(operator, args, kwargs) or not _NEED_VALUES.isdisjoint(operator.tags)


def _created(operator, *args, **kwargs):
    return Remote(operator(*args, **kwargs | {"device": "cpu"}))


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

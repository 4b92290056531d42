"""How much memory there is, and when it has run out."""

import torch

REMEDIES = "try --dtype bfloat16, or --device-map auto with a lower --max-memory"
_CPU_BUDGET = 640 * 2**20


def default_budget(device: torch.device) -> int:
    """Bytes for one batch's activations."""
    if device.type != "cuda":
        return _CPU_BUDGET
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    third = (torch.cuda.mem_get_info(device)[0] + cached) // 3
    # Rounded down to three binary digits, so that a resumed run cuts the same batches.
    spare = max(third.bit_length() - 3, 0)
    return third >> spare << spare


def is_exhausted(error: BaseException) -> bool:
    """Only CUDA's allocator has a class of error for it."""
    signs = ("can't allocate memory", "not enough memory", "out of memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )

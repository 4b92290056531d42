"""Hold the fast path against a plain forward pass, on the user's own model."""

import torch
from torch import Tensor, nn

from lesion.data.tokens.examples import Example
from lesion.engine.forward.edits import Affine, Zero, ablate
from lesion.engine.forward.passes import Needs, Passes
from lesion.engine.forward.runner import running
from lesion.engine.model.anatomy import UnknownAnatomyError
from lesion.engine.model.model import Model
from lesion.engine.reference import plain
from lesion.units import SITES, Kind, Target

# Largest error allowed, as a share of the spread of the logits. Half precision rounds at every step.
_TOLERANCE = {torch.float16: 0.1, torch.bfloat16: 0.3}
_FULL_PRECISION = 5e-3
# A hook that acts at some positions shows only in prompts that reach them.
_HOOKED_TOKENS = 256


def users_hooks(network: nn.Module) -> list[str]:
    """The names of the modules with a forward hook. transformers has some of its own, to record outputs."""
    return [
        name or "the model"
        for name, module in network.named_modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not (getattr(hook, "__module__", None) or "").startswith("transformers.")
    ]


def self_check(model: Model) -> None:
    """Raises `UnknownAnatomyError` unless prefix sharing, editing and resuming all give the plain logits."""
    size = model.hf_model.get_input_embeddings().weight.shape[0]
    a, b, c, d, e, f = ((size // 97 * step + step) % size for step in range(1, 7))
    examples = [Example(0, (a, b, c, d, e)), Example(1, (a, b, f)), Example(2, (c, e, d, b))]
    if users_hooks(model.hf_model):
        length = min(model.max_tokens or _HOOKED_TOKENS, _HOOKED_TOKENS)
        examples.append(Example(3, tuple((f + 7 * step) % size for step in range(length))))
    start = (model.n_layers - 1) // 2
    first = min(model.attention_layers, key=lambda layer: abs(layer - start))
    edits = ablate([Target(first, Kind.HEADS, 0), model.heads[-1]], Zero())
    late = [Target(start, kind, at=(-2,)) for kind in (*SITES, Kind.EXPERTS, Kind.NEURONS)]
    edits |= ablate([target for target in late if not model.anatomy.obstacle(target.point)], Affine(0.8))

    expected = torch.stack([plain.logits(model, example, edits)[-1] for example in examples])
    if not expected.isfinite().all():
        raise UnknownAnatomyError("its own forward pass gives logits that are not finite")
    with running(model) as runner:
        found = Passes(runner, examples, Needs([edits])).logits(edits)
    check_logits(model, found, expected)


def check_logits(model: Model, found: Tensor, expected: Tensor) -> None:
    """`expected` is in float64 on the CPU."""
    error = found.cpu().double() - expected
    # A shift of all logits changes no probability, and large logits are mostly such a shift.
    gap = float(error.std(-1).max())
    if not gap <= _TOLERANCE.get(model.dtype, _FULL_PRECISION) * float(expected.std(-1).mean()):
        raise UnknownAnatomyError(f"the fast path's logits are {gap:.2g} away from a plain forward pass")

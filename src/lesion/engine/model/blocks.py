"""Tell the parts of one block apart, from what a pass showed of them."""

from itertools import product

import torch
from torch import Tensor, nn

from lesion.engine.model.anatomy import Heads, Layer, UnknownAnatomyError
from lesion.engine.model.watching import Seen, has_matrix


def find_layer(block: nn.Module, seen: Seen) -> Layer:
    attention = next((m for m in block.modules() if m in seen.heads), None)
    projection = _find_projection(block, attention, seen) if attention else None
    others = [m for m in weighty(block, seen) if not any(own is attention for own in m.modules())]
    recurrence = _find_recurrence(others, attention, seen)
    mlp_parts = _find_mlp(block, [m for m in others if m is not recurrence], seen)
    before_mlp, mlp = mlp_parts[:-1], mlp_parts[-1] if mlp_parts else None
    down = mlp if before_mlp or not mlp else _last_projection(mlp, seen)
    mixer, stream = attention or recurrence, seen.inputs[block]
    writers, additive = _find_writers(block, mixer, projection, mlp, seen) if mixer and mlp else (None, False)
    middle = stream + seen.output(writers[0]) if writers else stream
    parallel = not seen.readers(middle, block.children())
    fed = seen.inputs.get(mixer or block, torch.empty(0))
    experts = next((m for m in block.modules() if _weighs_experts(m, seen)), None)
    return Layer(
        block=block,
        attention=attention,
        recurrence=recurrence,
        heads_out=projection,
        heads=Heads(*seen.heads[attention].shape[1:], *seen.keys[attention].shape[1:]) if attention else None,
        skippable=attention is not None
        and not seen.shares_keys
        and _only_projects(attention, projection, seen),
        mlp=mlp,
        down=down,
        n_neurons=seen.inputs[down].shape[-1] if down else 0,
        experts=experts,
        n_experts=0 if experts is None else vars(experts)["num_experts"],
        writers=writers,
        additive=additive,
        parallel=parallel,
        returns_tuple=isinstance(seen.outputs[block], tuple),
        mlp_norm=_find_mlp_norm(block, mlp_parts[0], stream if parallel else middle, seen) if mlp else None,
        attention_norm=next(
            (m for m in seen.readers(stream, _norms(block)) if seen.output(m).equal(fed)), None
        ),
        before_mlp=tuple(before_mlp),
    )


def weighty(parent: nn.Module, seen: Seen) -> list[nn.Module]:
    """The children that hold a matrix, in the order that they ran."""
    return [m for m in seen.outputs if m in parent.children() and has_matrix(m) and m in seen.inputs]


def _norms(block: nn.Module) -> list[nn.Module]:
    return [m for m in block.children() if not has_matrix(m)]


def _only_projects(attention: nn.Module, projection: nn.Module | None, seen: Seen) -> bool:
    """Whether it gives its projection's output and its weights, and nothing that the block would miss."""
    same = projection is not None and seen.output(attention).equal(seen.output(projection))
    return same and len(seen.outputs[attention]) == 2


def _find_recurrence(modules: list[nn.Module], attention: nn.Module | None, seen: Seen) -> nn.Module | None:
    """Nearly all start with a short convolution along the text, and no MLP has one."""
    convolving = [m for m in modules if any(isinstance(own, nn.Conv1d) for own in m.modules())]
    if attention is None:
        return next(iter(convolving), modules[0] if len(modules) > 1 else None)
    # One that comes after the attention could be fed its output, by an argument that is not followed.
    order = list(seen.outputs)
    return next((m for m in convolving if order.index(m) < order.index(attention)), None)


def _find_projection(block: nn.Module, attention: nn.Module, seen: Seen) -> nn.Module:
    heads = seen.heads[attention].flatten(1)[None].cpu()
    last = weighty(attention, seen)[-1:]
    # BERT's attention ends with its heads, and their projection stands beside it.
    if seen.output(attention).equal(heads) and not seen.readers(heads, last):
        last = seen.readers(heads, (m for m in block.modules() if isinstance(m, nn.Linear)))[:1]
    if not last or seen.inputs[last[0]].shape != heads.shape:
        raise UnknownAnatomyError("its heads do not feed an output projection")
    return last[0]


def _find_mlp(block: nn.Module, called: list[nn.Module], seen: Seen) -> list[nn.Module]:
    """Among `called`, any MLP, or else the modules that lead to its last projection, and then that."""
    if not called:
        return []
    # Beside it, there may be experts, or a small network for embeddings of the layer's own.
    whole = [m for m in called if _last_projection(m, seen)]
    if whole or not (len(called) == 2 or seen.others[called[-1]]):
        return [*whole, called[-1]][:1]
    # The block holds the projections itself, or the MLP's module also adds the residual stream.
    parts = [
        m for m in seen.outputs if hasattr(m, "in_features") and any(m in own.modules() for own in called)
    ]
    if len(parts) != 2:
        return called[-1:]
    return [parts[0], *seen.readers(seen.output(parts[0]), block.modules())[:1], parts[1]]


def _last_projection(mlp: nn.Module, seen: Seen) -> nn.Module | None:
    """Experts are called on a flat batch or with their routing, and a projection is not."""
    plain = (m for m in weighty(mlp, seen) if m in seen.batched and not seen.others[m])
    scale = vars(mlp).get("down_multiplier", 1)  # Falcon-H1's.
    return next((m for m in plain if seen.output(mlp).equal(seen.output(m) * scale)), None)


def _weighs_experts(module: nn.Module, seen: Seen) -> bool:
    """Whether it was called on flat tokens, the numbers of their experts, and a weight for each."""
    match seen.others.get(module):
        case [chosen, weights] if "num_experts" in vars(module) and chosen.dtype == torch.long:
            return bool(module not in seen.batched and chosen.ndim == 2 and chosen.shape == weights.shape)
    return False


def _find_mlp_norm(block: nn.Module, mlp: nn.Module, stream: Tensor, seen: Seen) -> nn.Module | None:
    if seen.inputs[mlp].equal(stream):
        return nn.Identity()
    # Untrained norms are all alike. The MLP's is the last to be called.
    norms = reversed(seen.readers(stream, _norms(block)))
    return next((m for m in norms if seen.output(m).equal(seen.inputs[mlp])), None)


def _find_writers(
    block: nn.Module, attention: nn.Module, projection: nn.Module | None, mlp: nn.Module, seen: Seen
) -> tuple[tuple[nn.Module, nn.Module] | None, bool]:
    """The two modules whose outputs are added to the stream, and whether the block does nothing else to it.

    Names mislead here: `post_attention_layernorm` is a writer in Gemma and the MLP's input in Llama.
    """
    before, after, norms = seen.inputs[block], seen.output(block), _norms(block)
    firsts, seconds = ([own, *seen.readers(seen.output(own), norms)] for own in (attention, mlp))
    later = [m for m in norms if m in seen.outputs and list(m.parameters())]
    scalars = [buffer.cpu() for buffer in block.buffers(recurse=False) if buffer.numel() == 1]
    for pair in product([*firsts, *filter(None, [projection])], [*seconds, *later]):
        a, b = map(seen.output, pair)
        if not a.shape == b.shape == after.shape:
            continue
        if after.equal(total := before + a + b) or after.equal(a + b + before):
            return (pair[0], pair[1]), pair[1] in seconds
        # Gemma 4 goes on to add a third part, and scales the sum.
        if seen.readers(total, block.children()) or any(after.equal(total.clone().mul_(x)) for x in scalars):
            return (pair[0], pair[1]), False
    return None, False

"""Edge patching written out: one sequence at a time, and one call of the attention for each reader."""

import torch

from lesion.data.circuits.edges import EdgeGraph
from lesion.engine.model.anatomy import first, with_first
from lesion.engine.reference import plain_attention


def graph_of(model):
    return EdgeGraph(model.n_layers, model.n_heads, model.anatomy.layers[0].parallel)


class PlainEdges:
    """Runs one sequence. `read(reader, written)` gives a reader's stream from the writers' outputs so far.

    `start(embeddings)` gives the input's output. Afterwards, `written` has each writer's [tokens, width]
    output, and `streams` what each reader saw.
    """

    def __init__(self, model, tokens, read, start=lambda embeddings: embeddings):
        self.model, self.graph, self.written, self.streams = model, graph_of(model), [], {}
        self._read, self._start, self._seen, self._heads = read, start, None, None
        hooks = []
        for index, layer in enumerate(model.anatomy.layers):
            hooks += [layer.block.register_forward_hook(self._after_block(index), with_kwargs=True)]
        try:
            with plain_attention.rerouted(model, self._attend):
                self.logits = model.hf_model(torch.tensor([tokens]), use_cache=False).logits[0]
        finally:
            for hook in hooks:
                hook.remove()

    def _attend(self, layer, attend, *given):
        self._seen = attend, given
        return attend(*given, torch.zeros(given[0].shape[:2], dtype=torch.bool))[0]

    def _stream(self, reader):
        self.streams[reader] = self._read(reader, self.written) + 0
        return self.streams[reader][None]

    def _after_block(self, index):
        def replace(block, args, kwargs, output):
            if not index:
                self.written.append(self._start(args[0][0]))
            self._layer(index, lambda stream: block.forward(stream, *args[1:], **kwargs))
            last = index == self.model.n_layers - 1
            return with_first(output, self._stream(len(self.graph.readers) - 1)) if last else output

        return replace

    def _layer(self, index, run_block):
        layer, n, readers = self.model.anatomy.layers[index], self.model.n_heads, self.graph.readers_of(index)
        parts = []
        for place in range(3 * n):
            run_block(self._stream(readers.start + place))
            attend, given = self._seen
            parts.append(given[place // n][:, place % n])
        query, key, value = torch.stack(parts, 1).split(n, 1)
        heads = attend(query, key, value, torch.zeros(query.shape[:2], dtype=torch.bool))[0]
        alone = torch.stack([layer.projection((heads * own[:, None]).flatten(1)) for own in torch.eye(n)])
        outputs = alone - layer.projection(0 * heads.flatten(1)) * (n - 1) / n
        if (norm := layer.writers[0]) not in (layer.attention, layer.heads_out) and list(
            norm.parameters()
        ):  # Gemma's RMSNorm.
            outputs = outputs * (outputs.sum(0).square().mean(-1, keepdim=True) + norm.eps).rsqrt()
            outputs = outputs * (1 + norm.weight)
        self.written += outputs
        values = layer.mlp_norm(self._stream(readers.stop - 1))
        for module in dict.fromkeys([*layer.before_mlp, layer.mlp, layer.writers[1]]):
            values = first(module(values))
        self.written.append(values[0])


def whole(model, tokens, start=lambda embeddings: embeddings):
    real = graph_of(model).real
    return PlainEdges(
        model, tokens, lambda r, written: sum(x for w, x in enumerate(written) if real[w, r]), start
    )


def donated(model, example, stem=()):
    """Each writer's output on the counterfactual, at the positions that stand for the prompt's."""
    positions = example.donor_positions()[: len(example.context) + len(stem)]
    return [values[positions] for values in whole(model, example.donor + stem).written]


def patched(model, example, mask, stem=(), others=None):
    """[tokens, vocabulary] logits. The mask may have a first axis of tokens."""
    others, real = donated(model, example, stem) if others is None else others, graph_of(model).real

    def read(reader, written):
        each = (
            others[w] + mask[..., w, reader, None] * (x - others[w])
            for w, x in enumerate(written)
            if real[w, reader]
        )
        return sum(each)

    return PlainEdges(model, example.context + stem, read).logits


def eap_ig(model, example, score, shares):
    """[writers, readers]. `score` takes the last token's logits."""
    others, graph = torch.stack(donated(model, example)), graph_of(model)
    changes, total = torch.stack(whole(model, example.context).written) - others, 0
    for share in shares:
        with torch.enable_grad():
            run = whole(
                model, example.context, lambda e, s=share: torch.lerp(others[0], e, s).requires_grad_()
            )
            streams = [run.streams[reader] for reader in range(len(graph.readers))]
            total += torch.stack(torch.autograd.grad(score(run.logits[-1]), streams))
    return torch.einsum("wtd,rtd->wr", changes, total) * torch.from_numpy(graph.real) / len(shares)

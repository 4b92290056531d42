"""The sweep's plain twin: one whole forward pass a sequence, with ordinary hooks and no shortcuts."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lesion.data.examples import Example, Metric, Tokens
from lesion.engine import temporary
from lesion.engine.edits import INTACT, Edits, Mean, Resample, Zero, donor_positions, mean_slots
from lesion.engine.model import Model
from lesion.engine.work import Measurements, Trial


def measure(model: Model, examples: Sequence[Example], trials: Sequence[Trial]) -> Measurements:
    """What `sweep.measure` must return."""
    values = [[_score(model, example, trial) for example in examples] for trial in trials]
    return Measurements(*np.moveaxis(np.array(values, dtype=np.float64), -1, 0))


def logits(model: Model, example: Example, edits: Edits = INTACT, after: Tokens = ()) -> Tensor:
    """[time, vocabulary] logits, in float64 on the CPU, of the example's context followed by `after`."""
    positions = torch.arange(len(example.context) + len(after))
    length = torch.tensor(len(example.context))

    def replace(layer: int, heads: Tensor) -> None:
        for edit in edits:
            if edit.target.layer != layer:
                continue
            match edit.replacement:
                case Zero():
                    new = torch.zeros_like(heads)
                case Mean(table):
                    new = table[layer, mean_slots(positions, length, table.shape[1])]
                case Resample():
                    new = donated[layer][donor_positions(positions, length, torch.tensor(len(donor)))]
            heads[:, edit.target.index] = new[:, edit.target.index]

    donor, donated = example.donor or (), dict[int, Tensor]()
    if any(isinstance(edit.replacement, Resample) for edit in edits):
        _forward(model, donor + after, donated.__setitem__)
    return _forward(model, example.context + after, replace)


def _forward(model: Model, tokens: Tokens, visit: Callable[[int, Tensor], None]) -> Tensor:
    """`visit` gets each layer's [time, heads, head width] outputs, and may change them in place."""

    def hook(layer: int, module: Any, args: tuple[Tensor]) -> tuple[Tensor]:
        heads = args[0].clone()
        visit(layer, heads.view(len(tokens), model.n_heads, -1))
        return (heads,)

    with ExitStack() as stack, temporary.frozen(model.hf_model), torch.no_grad():
        for index, layer in enumerate(model.anatomy.layers):
            stack.enter_context(layer.projection.register_forward_pre_hook(partial(hook, index)))
        ids = torch.tensor([tokens], device=model.device)
        output = model.hf_model(
            input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True
        )
    result: Tensor = output.logits[0]
    return result.cpu().double()


def _score(model: Model, example: Example, trial: Trial) -> tuple[float, float, bool]:
    clean, base, edited = (
        logits(model, example, edits)[-1].log_softmax(-1) for edits in (INTACT, trial.base, trial.all_edits)
    )
    p, change = clean.exp(), edited - base
    energy = float(p @ (change - p @ change) ** 2)
    if example.metric is Metric.KL:
        return energy, float(p @ (clean - edited)), bool(clean.argmax() == edited.argmax())

    def score(answers: tuple[Tokens, ...]) -> tuple[float, bool]:
        total, greedy = [], False
        for answer in answers:
            steps = logits(model, example, trial.all_edits, answer[:-1])[-len(answer) :].log_softmax(-1)
            total.append(steps[range(len(answer)), answer].sum())
            greedy |= tuple(steps.argmax(-1).tolist()) == answer
        return float(torch.stack(total).logsumexp(0)), greedy

    right, greedy = score(example.answers)
    if example.metric is Metric.LOG_PROBABILITY:
        return energy, right, greedy
    difference = right - score(example.wrong_answers)[0]
    return energy, difference, difference > 0

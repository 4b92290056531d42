"""Direct attribution against autograd on the plain model, for several answers of several tokens."""

import numpy as np
import pytest
import torch

from lesion.engine.forward.edits import INTACT, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import attribution
from lesion.units import parse_units
from tests import tiny

UNITS = parse_units("L1H2,L2MLP")


def expected(model, example, without_first_mlp):
    """The score's slope as each unit's write is scaled on its way to the logits, with the last norm held."""
    network, gates = model.hf_model, torch.zeros(2, requires_grad=True)
    body = network.model

    def writes(ids):
        seen = {}
        with (
            torch.no_grad(),
            body.layers[0].mlp.register_forward_hook(lambda *call: call[2] * (not without_first_mlp)),
            body.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, x: seen.update(heads=x[0])),
            body.layers[2].mlp.register_forward_hook(lambda *call: seen.update(mlp=call[2])),
            body.norm.register_forward_pre_hook(lambda _, x: seen.update(final=x[0])),
        ):
            network(ids)
        head = seen["heads"][..., 32:48] @ body.layers[1].self_attn.o_proj.weight[:, 32:48].T
        scale = (seen["final"].square().mean(-1, keepdim=True) + body.norm.variance_epsilon).sqrt()
        return network.lm_head(body.norm.weight * (gates[0] * head + gates[1] * seen["mlp"]) / scale)

    def log_probability(answers):
        each = []
        for answer in answers:
            ids = torch.tensor([example.context + answer[:-1]])
            steps = (network(ids).logits.detach() + writes(ids))[0, -len(answer) :].log_softmax(-1)
            each.append(steps[range(len(answer)), answer].sum())
        return torch.stack(each).logsumexp(0)

    top = int(network(torch.tensor([example.context])).logits[0, -1].argmax())
    score = log_probability(example.answers or [(top,)])
    score = score - log_probability(example.wrong_answers) if example.wrong_answers else score
    return torch.autograd.grad(score, gates)[0].numpy()


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("answers", [0, 1, 2])
def test_a_contribution_is_the_slope_of_the_whole_score(answers, edited):
    model, examples = tiny.model("llama"), tiny.examples(5, answers=answers)
    edits = ablate(parse_units("L0MLP"), Zero()) if edited else INTACT
    with running(model) as runner:
        found = attribution.attribute_units(runner, examples, UNITS, edits)
    np.testing.assert_allclose(
        found.T, [expected(tiny.on_cpu(model), e, edited) for e in examples], atol=1e-4
    )
    assert np.abs(found).max() > 0.05

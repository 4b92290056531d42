"""On another device, every method gives the CPU's result. See `make test-device`."""

import copy
from functools import partial

import pandas as pd
import pytest
import torch

import lesion
from lesion import Edit
from lesion.engine.forward.edits import Intervention, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.measure import sweep
from lesion.papers.planted import key_prompts, word_tokenizer
from tests import released, tiny
from tests.dictionaries import samples
from tests.engine import test_loop
from tests.jobs import assert_same_result

pytestmark = pytest.mark.skipif("config.getoption('--device') == 'cpu'", reason="It needs --device.")
on_cuda = pytest.mark.skipif("config.getoption('--device') != 'cuda'", reason="It needs --device cuda.")

METHODS = test_loop.METHODS | {
    "heads": (released.small, partial(lesion.sweep, prompts=key_prompts(4), attribution=True)),
    "routes": (released.small, partial(lesion.sweep, prompts=key_prompts(4), units="routes", at="-1")),
    "training": (
        released.small,
        partial(lesion.train_dictionary, text=samples.HOME, site="1.resid_pre", tokens=300, length=16),
    ),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_method_gives_the_cpus_result(name, monkeypatch):
    test_loop.train_masks_briefly(monkeypatch)
    make, method = METHODS[name]
    network = copy.deepcopy(make().hf_model).cpu()
    found, expected = (
        method(wrap(network, word_tokenizer()), progress=False) for wrap in (tiny.wrap, lesion.wrap)
    )
    assert found.provenance["model"]["device"] == f"{tiny.DEVICE}:0"
    found.provenance["model"]["device"] = "cpu"
    assert_same_result(found, expected, tolerance=2e-3)


def test_a_users_function_may_hold_tensors_that_are_on_the_cpu():
    def results(model):
        vector, seen, wanted = torch.linspace(-1, 1, 8), torch.zeros(8), torch.tensor([3, 4])

        def edit(values):
            seen.add_(values.sum(0))
            values += vector
            return torch.stack([values @ torch.outer(vector, vector), values]).sum(0)

        logits = lesion.run(model, key_prompts(2), edits=Edit.apply("L1H2@-1", edit)).logits
        options = {"metric": lambda logits, rows: logits[range(2), wanted[rows]], "progress": False}
        return logits, seen, lesion.sweep(model, key_prompts(2), layers=3, **options).arrays["effects"]

    model = tiny.model("gpt2")
    torch.testing.assert_close(results(model), results(tiny.on_cpu(model)), atol=1e-4, rtol=1e-4)


@on_cuda
@pytest.mark.parametrize("flags", [[], ["--device-map", "auto", "--max-memory", "500KB"]])
def test_a_command_runs_on_the_gpu_also_with_offloaded_weights(flags, cli, planted_folder):
    pd.DataFrame(key_prompts(16)).to_csv("prompts.csv", index=False)
    command = ["backups", planted_folder, "--prompts", "prompts.csv", "--device"]
    assert cli(*command, "cuda", *flags, "--out", "gpu")[0] == cli(*command, "cpu", "--out", "cpu")[0] == 0
    found, expected = map(lesion.load_result, ("gpu", "cpu"))
    assert found.provenance["model"]["device"] == "cuda:0"
    assert found.summary["finding"] == expected.summary["finding"]


@on_cuda
def test_a_sweep_goes_on_when_the_gpu_runs_out_of_memory():
    model, examples = tiny.wrap(tiny.network("llama", vocab_size=50_000)), tiny.examples(400, answers=0)
    interventions = [Intervention(ablate([head], Zero())) for head in model.heads]
    with running(model) as runner:
        expected, budget = sweep.measure(runner, examples, interventions), runner.memory
        torch.cuda.empty_cache()
        room = torch.cuda.memory_reserved() + 2**28
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        try:
            found = sweep.measure(runner, examples, interventions)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert runner.memory < budget
    torch.testing.assert_close(found.metric, expected.metric, atol=1e-4, rtol=0)


@on_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_half_precision_errs_no_more_than_on_the_cpu(family, dtype):
    def logits(model):
        return lesion.run(model, key_prompts(8), edits=Edit.zero(["L1H2", "L2H0@-1"])).logits

    half, exact = tiny.wrap(tiny.network(family).to(dtype)), logits(tiny.model(family))
    on_gpu, on_cpu = ((logits(model) - exact).abs().median() for model in (half, tiny.on_cpu(half)))
    assert 0 < on_gpu < 3 * on_cpu

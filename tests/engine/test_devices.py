"""On another device, every method gives the CPU's result. See `make test-device`."""

import gc
import math
import re
import sys
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import lesion
from lesion import Edit
from lesion.engine.forward import loop
from lesion.engine.forward.edits import Intervention, Zero, ablate
from lesion.engine.forward.runner import running
from lesion.engine.loading import placement
from lesion.engine.loading.placement import best_device
from lesion.engine.measure import sweep
from lesion.engine.model import weights
from lesion.papers.planted import key_prompts, word_tokenizer
from tests import released, tiny
from tests.dictionaries import samples
from tests.engine import test_loop
from tests.jobs import assert_same_result

pytestmark = pytest.mark.skipif("config.getoption('--device') == 'cpu'", reason="It needs --device.")
on_hardware = pytest.mark.skipif("config.getoption('--device') == 'simulated'", reason="It needs a real GPU.")
not_on_mps = pytest.mark.skipif("config.getoption('--device') == 'mps'", reason="It uses CUDA's own tools.")
whole = pytest.mark.skipif("config.getoption('--split')", reason="It places its model itself.")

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
    network = tiny.host_network(make())
    found, expected = (
        method(wrap(network, word_tokenizer()), progress=False) for wrap in (tiny.wrap, lesion.wrap)
    )
    assert found.provenance["model"]["device"] == f"{tiny.DEVICE}:0"
    found.provenance["model"]["device"] = "cpu"
    # A real GPU rounds in its own way, which decides the order of effects that are zero.
    assert_same_result(found, expected, tolerance=2e-3, same_order=tiny.DEVICE == "simulated")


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


@pytest.fixture
def _finds_the_device(monkeypatch):
    monkeypatch.setattr(placement, "best_device", best_device)


@contextmanager
def free_memory_of(size):
    """Each device can give only this many bytes more."""
    gc.collect()
    if tiny.DEVICE == "simulated":
        simulated = sys.modules["tests.simulated"]
        with mock.patch.object(simulated, "capacity", max(simulated.used.values()) + size):
            yield
        return
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1]
    )
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def count_waits(work):
    """How often the host waits for the device."""
    if tiny.DEVICE == "simulated":
        (waits := sys.modules["tests.simulated"].waits).clear()
        work()
        return waits.total()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@whole
@pytest.mark.usefixtures("_finds_the_device")
@pytest.mark.parametrize("limit", [None, "1400KB", "500KB"])
def test_a_command_takes_the_device_and_spreads_what_does_not_fit(limit, cli, planted_folder):
    pd.DataFrame(key_prompts(4)).to_csv("prompts.csv", index=False)
    command = ["sweep", planted_folder, "--prompts", "prompts.csv", "--layers", "2-4"]
    status, _, said = cli(
        *command, *["--device-map", "auto", "--max-memory", limit] * bool(limit), "--out", "a"
    )
    assert (status, cli(*command, "--device", "cpu", "--out", "b")[0]) == (0, 0), said
    assert re.fullmatch(rf"Loading \S+ on {tiny.DEVICE}.* in float32\.\.\.", said.splitlines()[0])
    found, expected = map(lesion.load_result, "ab")
    assert found.provenance["model"] == expected.provenance["model"] | {"device": f"{tiny.DEVICE}:0"}
    np.testing.assert_allclose(found.arrays["effects"], expected.arrays["effects"], atol=2e-3)


@whole
@pytest.mark.usefixtures("_finds_the_device")
def test_weights_fill_every_device_before_any_is_offloaded(planted_folder):
    if torch.get_device_module(tiny.DEVICE).device_count() < 2:
        pytest.skip("It needs two devices.")

    def places(limit, **options):
        model = lesion.load(planted_folder, device_map="auto", max_memory=limit, **options)
        return {str(weight.device) for weight in model.hf_model.parameters()}

    first, second = (f"{tiny.DEVICE}:{number}" for number in (0, 1))
    size = sum(weight.nbytes for weight in lesion.load(planted_folder).hf_model.parameters())
    assert places(3 * size) == {first}
    assert places(int(1.4 * size)) == {first, second}
    assert places(int(1.4 * size), device=second) == {second, "meta"}


@whole
@pytest.mark.usefixtures("_finds_the_device")
def test_a_spread_model_with_tied_embeddings_gives_the_cpus_logits(tmp_path):
    for part in (tiny.network("bloom"), word_tokenizer()):
        part.save_pretrained(tmp_path)
    spread, whole = (
        lesion.load(tmp_path, device_map="auto", max_memory="130KB"),
        lesion.load(tmp_path, device="cpu"),
    )
    assert len({weight.device for weight in spread.hf_model.parameters()}) > 1
    found, expected = (
        lesion.run(own, key_prompts(2), edits=Edit.zero("L1H2")).logits for own in (spread, whole)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@whole
@not_on_mps
@pytest.mark.parametrize("answers", [0, 2])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_a_sweep_of_144_heads_waits_for_the_device_once_a_batch(family, answers, monkeypatch):
    monkeypatch.setattr(loop, "_SAVE_SECONDS", math.inf)
    network = tiny.network(family, hidden_size=24, num_hidden_layers=12, num_attention_heads=12)
    model, examples = tiny.wrap(network), tiny.examples(2, answers=answers)
    interventions = [Intervention(ablate([head], Zero())) for head in model.heads]
    with running(model) as runner:
        assert count_waits(lambda: sweep.measure(runner, examples, interventions)) == 1


@whole
@not_on_mps
def test_a_sweep_goes_on_when_the_device_runs_out_of_memory():
    count, room = (400, 2**28) if tiny.DEVICE == "cuda" else (6, 2**25)
    model, examples = tiny.wrap(tiny.network("llama", vocab_size=50_000)), tiny.examples(count, answers=0)
    interventions = [Intervention(ablate([head], Zero())) for head in model.heads]
    with running(model) as runner:
        expected, budget = sweep.measure(runner, examples, interventions), runner.memory
        with free_memory_of(room):
            found = sweep.measure(runner, examples, interventions)
    assert runner.memory < budget
    torch.testing.assert_close(found.metric, expected.metric, atol=1e-4, rtol=0)


@whole
def test_unchanged_weights_are_not_copied_again_for_their_hash_and_any_change_shows():
    network = tiny.wrap(tiny.network("llama")).hf_model
    weight, seen = network.lm_head.weight.data, [weights.hashes(network)[0]]
    with mock.patch.object(weights, "raw", side_effect=AssertionError):
        assert weights.hashes(network)[0] == seen[0]
    for new in (-weight, weight.flip(0), torch.eye(*weight.shape), torch.eye(*weight.shape).roll(1, 1)):
        weight.copy_(new)
        seen.append(weights.hashes(network)[0])
    assert len(set(seen)) == 5
    assert seen[-1] == weights.hashes(network.cpu())[0]


@on_hardware
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_half_precision_errs_no_more_than_on_the_cpu(family, dtype):
    def logits(model):
        return lesion.run(model, key_prompts(8), edits=Edit.zero(["L1H2", "L2H0@-1"])).logits

    half, exact = tiny.wrap(tiny.network(family).to(dtype)), logits(tiny.model(family))
    on_gpu, on_cpu = ((logits(model) - exact).abs().median() for model in (half, tiny.on_cpu(half)))
    assert 0 < on_gpu < 3 * on_cpu

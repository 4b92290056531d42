"""Offloading, memory limits and half precision."""

import gc
import os
import signal
import tempfile
import warnings
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lesion
from lesion.engine import devices
from lesion.engine.forward.edits import Zero
from lesion.engine.forward.mask import Mask, every
from lesion.engine.forward.runner import running
from lesion.engine.loading import placement, scratch
from lesion.engine.measure import gradients
from lesion.engine.model import weights
from lesion.methods.probes import untrained as blanks
from lesion.papers.planted import key_prompts, word_tokenizer
from lesion.units import Kind
from tests import needles, probes, released, tiny
from tests.jobs import assert_same_result, journalled, passes, together


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def pair(request, tmp_path_factory):
    """One checkpoint: whole, and mostly on disk. GPT-2's embeddings are tied."""
    folder = tmp_path_factory.mktemp("model")
    for part in (tiny.network(request.param, max_position_embeddings=32), word_tokenizer()):
        part.save_pretrained(folder)
    return lesion.load(folder), lesion.load(folder, device="auto", device_map="auto", max_memory="60KB")


def test_an_offloaded_model_has_the_whole_ones_hash_and_results(pair):
    whole, offloaded = pair
    assert sum(p.is_meta for p in offloaded.hf_model.parameters()) > 20
    found, expected = (
        lesion.find_backups(model, key_prompts(2), primary="L1H0", holdout=0, progress=False)
        for model in (offloaded, whole)
    )
    assert_same_result(found, expected, tolerance=1e-3)
    assert all(parameter.requires_grad for parameter in offloaded.hf_model.parameters())


def test_an_offloaded_model_is_pruned_like_the_whole_one(pair, tmp_path):
    options = {"length": 16, "windows": 2, "eval_windows": 2, "sparsity": 0.07, "baselines": False}
    for number, model in enumerate(pair):
        result = lesion.prune(replace(model, budget=1), released.TEXT, progress=False, **options)
        for name, write in result._attachments.items():
            write(tmp_path / name / str(number))
    for name in ("model", "compact"):
        expected, found = (lesion.load_pruned(tmp_path / name / number).state_dict() for number in "01")
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_the_screens_graph_holds_no_offloaded_weight_and_makes_no_parameter_gradient(pair):
    _, model = pair
    module, fetched = model.anatomy.layers[2].projection, []
    forward, examples = module._old_forward, tiny.examples(2)

    def noting(*args):
        fetched.append(weakref.ref(module.weight))
        return forward(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_old_forward", noting)
        with running(model) as runner:
            ablations = every(model, Kind.HEADS, Zero())
            logits = Mask(runner, examples, ablations).forward()
    assert logits.requires_grad
    assert [own() for own in fetched] == [None]
    with running(pair[0]) as runner:
        gradients.estimate_slopes(runner, examples, ablations)
    assert all(parameter.grad is None for parameter in pair[0].hf_model.parameters())


def saved_for_backward(model, examples, budget):
    """The bytes that each pass of the screen keeps, besides the weights."""
    known, sizes = {own.untyped_storage().data_ptr() for own in model.hf_model.parameters()}, []

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in known:
            sizes[-1][storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with (
        running(model, budget) as runner,
        passes(lambda *_: sizes.append({})),
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
    ):
        gradients.estimate_slopes(runner, examples, every(model, Kind.HEADS, Zero()))
    return [sum(own.values()) for own in sizes]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_what_the_screen_saves_for_backward_stays_within_the_budget(family):
    for budget in (2**20, 2**21):
        sizes = saved_for_backward(tiny.model(family), tiny.examples(24), budget)
        assert len(sizes) > 1
        assert budget / 8 < max(sizes) < budget


def test_a_memory_limit_makes_smaller_batches_and_the_same_result(cli, planted_folder):
    pd.DataFrame(key_prompts(16)).to_csv("prompts.csv", index=False)
    size = sum(own.nbytes for own in lesion.load(planted_folder).hf_model.parameters())
    command = ["sweep", planted_folder, "--prompts", "prompts.csv", "--layers", "2", "--out", "out"]
    tokens = []
    with passes(lambda _, batch: tokens.append(len(batch.tokens))):
        assert cli(*command, "--max-memory", f"{size // 1000 + 1000}KB")[0] == 0
        limited = max(tokens)
        expected = lesion.sweep(lesion.load(planted_folder), "prompts.csv", layers=2, progress=False)
    assert limited < max(tokens) / 2
    assert_same_result(lesion.load_result("out"), expected, tolerance=1e-4)
    for flags, message in (
        (["--max-memory", "100KB"], "add --device-map auto"),
        (["--max-memory", "40"], "such as 40GB"),
        (["--device-map", "balanced"], "no device map 'balanced'"),
    ):
        status, _, said = cli(*command, "--overwrite", *flags)
        assert (status, message in said) == (2, True)
    assert {path.name for path in Path().iterdir()} == {"prompts.csv", "out"}


def test_sizes():
    assert [placement.read_size(own) for own in ("40GB", "1.5 GiB", "2mb", 7)] == [4e10, 1.5 * 2**30, 2e6, 7]
    assert placement.read_size("40G") == 40 * 2**30
    for bad in ("", "GB", "0GB", "-1GB", "1e3MB", 1.5, True, 0):
        with pytest.raises(lesion.LesionError, match="memory limit"):
            placement.read_size(bad)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_moe"])
def test_a_large_untrained_copy_waits_on_disk_and_starts_as_a_whole_one_does(family, monkeypatch, tmp_path):
    model = tiny.model(family)
    whole = dict(blanks.untrained(model, 0).hf_model.named_parameters())
    monkeypatch.setattr(blanks, "_MOST_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    blank = blanks.untrained(model, 0)
    assert all(own.is_meta for own in blank.hf_model.parameters())
    for name, values in weights.named_weights(blank.hf_model):
        found, expected = (torch.std_mean(own.detach().cpu()) for own in (values, whole.pop(name)))
        np.testing.assert_allclose(found, expected, atol=0.3 * expected[0])
    assert not whole
    if family == "gpt2":
        assert blanks.untrained(model, 0).describe() == blank.describe()
        del blank
        gc.collect()
        assert not list(tmp_path.glob("lesion-*"))


def test_a_killed_runs_weights_are_removed_and_a_live_ones_are_not(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(scratch, "_GRACE_SECONDS", -1)
    live = scratch.Scratch()
    with warnings.catch_warnings(
        action="ignore"
    ):  # Forking beside threads is safe for a child that only dies.
        child = os.fork()
    if not child:
        try:
            _held = scratch.Scratch()
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    (mine := tmp_path / "mine").mkdir()
    (link := tmp_path / "lesion-weights-link").symlink_to(mine)
    assert len(list(tmp_path.iterdir())) == 4
    new = scratch.Scratch()
    assert set(tmp_path.iterdir()) == {live.path, new.path, mine, link}
    assert not list(mine.iterdir())


def test_a_command_hashes_the_weights_once_unless_they_are_trained(tmp_path):
    network = tiny.network("gpt2")

    def work():
        first, again = weights.hashes(network), weights.hashes(network)
        with torch.no_grad():
            network.lm_head.weight.add_(1)
        return first, again, weights.hashes(network)

    first, again, trained = journalled(tmp_path, work)
    assert first is again
    assert first[0] != trained[0]


def test_half_precision_reports_a_floor_of_the_size_of_its_real_error():
    def run(dtype):
        model = lesion.wrap(tiny.network("llama").to(dtype), word_tokenizer())
        return lesion.find_backups(model, key_prompts(16), primary="L1H0", holdout=0, progress=False)

    full, half = run(torch.float32), run(torch.bfloat16)
    error = (full.tables["prompts"]["metric_clean"] - half.tables["prompts"]["metric_clean"]).abs().mean()
    (floor,) = (float(w.split("by about ")[1].split(",")[0]) for w in half.warnings if "rounding alone" in w)
    assert error / 4 < floor < 4 * error
    assert not any("rounding" in warning for warning in full.warnings)


def test_other_methods_report_a_floor_too():
    def half(model):
        return lesion.wrap(model.hf_model.to(torch.bfloat16), word_tokenizer())

    text = {"length": 16, "eval_windows": 2, "progress": False}
    sae = lesion.train_dictionary(
        half(released.small()), released.TEXT, site="1.resid_pre", tokens=64, **text
    )
    for result in (
        sae,
        lesion.adapt_dictionary(half(released.small()), sae, released.TEXT, diagnose_only=True, **text),
        lesion.prune(half(released.small()), released.TEXT, windows=2, baselines=False, **text),
        lesion.probe(
            half(probes.network()), probes.prompts(24), target="key", layers=0, at=-1, progress=False
        ),
        needles.find(needles.network().to(torch.bfloat16), trials=8),
    ):
        assert sum("In bfloat16, rounding alone moves" in warning for warning in result.warnings) == 1


@pytest.mark.parametrize(("room", "dtype"), [(1.8, "float32"), (1.6, "bfloat16")])
def test_the_precision_is_float32_where_it_fits_and_is_said_first(
    room, dtype, cli, planted_folder, monkeypatch
):
    size = sum(own.nbytes for own in lesion.load(planted_folder).hf_model.parameters())
    monkeypatch.setattr(placement, "free_memory", lambda device: int(room * size))
    status, out, said = cli("inspect", planted_folder)
    assert (status, said.splitlines()[0]) == (0, f"Loading {planted_folder} on cpu in {dtype}...")
    assert f"passed in {dtype}" in out
    assert lesion.load(planted_folder, dtype="float32").dtype == torch.float32


def test_no_effect_below_the_rounding_of_half_precision_is_clear():
    network = tiny.network("llama")
    network.model.layers[0].self_attn.o_proj.weight.data *= 1e-4
    prompts = [row["prompt"] for row in key_prompts(48)]
    exact, half = (
        lesion.sweep(lesion.wrap(network.to(dtype), word_tokenizer()), prompts, progress=False)
        for dtype in (torch.float32, torch.bfloat16)
    )
    true, rounded = (own.tables["scores"].query("layer == 0") for own in (exact, half))
    # Rounding alone gives a KL above zero, and many prompts make that significant.
    assert (rounded["low"] > 10 * true["high"].max()).all()
    assert not rounded["clear"].any()
    assert half.tables["scores"]["clear"].any()


def test_processes_agree_on_the_precision_that_fits_them_all(monkeypatch):
    monkeypatch.setattr(placement, "free_memory", lambda device: 1000 if device.index else 100)
    works = [partial(placement.precision_that_fits, 100, [torch.device("cuda", n)]) for n in (1, 0)]
    assert works[0]() == torch.float32
    assert [future.result() for future in together(works)] == [torch.bfloat16] * 2


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_free_memory_of_a_job_is_its_limit_less_what_it_holds(line, folder, limit, used, tmp_path):
    group = f"sys/fs/cgroup/{folder}"
    for name, text in {
        "proc/self/cgroup": line,
        f"{group}/{limit}": "1000",
        f"{group}/memory.stat": f"file 50\n{used} 900",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert devices._free_on_host(tmp_path) == 100

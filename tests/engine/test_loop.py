"""Work that is shared, resumed or cut smaller gives what one uninterrupted process gives."""

import shutil
import time
from collections import Counter
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import lesion
from lesion.dictionaries.files import Opened
from lesion.engine.forward import loop
from lesion.engine.forward.edits import INTACT, Affine, Function, Intervention, Zero, ablate
from lesion.engine.forward.mask import every
from lesion.engine.forward.runner import running
from lesion.engine.jobs import digests
from lesion.engine.jobs.journal import CutShortError
from lesion.engine.measure import activity, gradients, sampling, sweep
from lesion.engine.measure.generation import Decoding, generate
from lesion.engine.measure.means import mean_outputs
from lesion.methods.circuits import learning
from lesion.papers.planted import key_prompts, word_tokenizer
from lesion.progress import SILENT
from lesion.sites import parse_site
from lesion.units import Kind, parse_units
from tests import circuits, needles, probes, released, tiny
from tests.dictionaries import samples
from tests.jobs import assert_same_result, journalled, passes, stop_at, together

EXAMPLES = tiny.examples(8)
HEADS = parse_units("L0H0 L1H0 L2H0 L3H0 L0H1 L1H1 L2H1")
ABLATIONS = [Intervention(INTACT), *(Intervention(ablate([head], Zero())) for head in HEADS)]
SMALL = 150_000


def fresh(model=None, budget=SMALL):
    """A model is for one thread. These tests count a CPU's passes."""
    model = model or tiny.model("llama")
    return replace(lesion.wrap(tiny.host_network(model), word_tokenizer()), budget=budget)


def swept(model, examples=EXAMPLES, interventions=ABLATIONS):
    with running(model) as runner:
        return np.array(astuple(sweep.measure(runner, examples, interventions)))


def save_at_every_piece(monkeypatch):
    monkeypatch.setattr(loop, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(loop, "_interval", lambda started: 0)


SAE = Opened(samples.random("2.resid_pre"), parse_site("2.resid_pre"), None, None, None)
ADAPT = {"method": "ridge", "tokens": 100, "length": 16, "eval_windows": 4}
DAS = {"method": "das", "steps": 4, "site": "resid_mid", "layers": "1-2", "at": -1}
METHODS = {
    "audit": (
        circuits.network,
        partial(lesion.audit, prompts=circuits.prompts(8), text=circuits.TEXT, max_units=1, skip="robust"),
    ),
    "backups": (
        released.small,
        partial(
            lesion.find_backups, prompts=key_prompts(8), primary="L0H0", compare=True, synergy="L0H0,L1H1"
        ),
    ),
    "audit of edges": (
        circuits.network,
        partial(
            lesion.audit, prompts=circuits.prompts(8), text=circuits.SHORT_TEXT, circuit="a1.h0->logits@-1"
        ),
    ),
    "circuit": (circuits.network, partial(lesion.find_circuit, prompts=circuits.prompts(16), edges=4)),
    "direction": (
        circuits.network,
        partial(lesion.find_direction, prompts=circuits.prompts(24), text=circuits.SHORT_TEXT, **DAS),
    ),
    "look": (released.small, partial(lesion.look, prompts=key_prompts(4))),
    "passages": (released.small, partial(lesion.look, text=released.TEXT, units="L1N3")),
    "neurons": (
        released.small,
        partial(lesion.sweep, prompts=key_prompts(8), units="neurons", at="0,1,2,-2,-1"),
    ),
    "prune": (
        released.small,
        partial(lesion.prune, text=released.TEXT, length=16, windows=4, eval_windows=2),
    ),
    "retrieval": (
        lambda: lesion.wrap(needles.network(), word_tokenizer()),
        partial(lesion.find_retrieval_heads, needles=needles.NEEDLES, **needles.OPTIONS | {"trials": 16}),
    ),
    "probe": (
        probes.network,
        partial(lesion.probe, prompts=probes.prompts(40), target="key", layers="2-3", at=-1, untrained=False),
    ),
    "features": (
        partial(tiny.model, "gpt2"),
        partial(lesion.sweep, prompts=key_prompts(4), units="features", dictionary=SAE),
    ),
    "adapt": (
        partial(tiny.model, "gpt2"),
        partial(lesion.adapt_dictionary, dictionary=SAE, text=samples.AWAY, reference=samples.HOME, **ADAPT),
    ),
    "spectrum": (
        released.small,
        partial(lesion.fit_spectrum, text=samples.HOME, layers=1, size=4, length=16, windows=48),
    ),
}


def train_masks_briefly(monkeypatch):
    monkeypatch.setattr(learning, "DRAFT_STEPS", 1)
    monkeypatch.setattr(learning, "STEPS", 3)


@pytest.mark.parametrize("name", METHODS)
def test_two_processes_that_take_over_an_interrupted_method_give_its_result(name, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "OpaqueError", ())  # No loop of a command may go unjournalled.
    train_masks_briefly(monkeypatch)
    make, method = METHODS[name]
    model = make()
    budget = {8: 30_000, 32: 200_000}.get(model.anatomy.width, 2**20)
    first, second = (partial(method, fresh(model, budget), progress=False) for _ in range(2))
    with passes() as whole:
        expected = first()
    with passes(stop_at(len(whole) // 2)), pytest.raises(KeyboardInterrupt):
        journalled(tmp_path, first)
    with passes() as rest:
        shared = [future.result() for future in together([first, second], tmp_path)]
    with passes() as replay:
        again = journalled(tmp_path, first)
    for found in (*shared, again):
        # Only the order of float64 sums can differ.
        assert_same_result(found, expected, tolerance=1e-9)
    assert len(set(rest)) == 2
    assert len(replay) < 0.4 * len(whole)


def test_a_resumed_sweep_repeats_only_one_intact_pass(tmp_path):
    work = partial(swept, fresh())
    with passes() as whole:
        expected = work()
    with passes(stop_at(13)), pytest.raises(KeyboardInterrupt):
        journalled(tmp_path, work)
    with passes() as rest:
        np.testing.assert_array_equal(journalled(tmp_path, work), expected)
    assert len(whole) > 20
    assert len(rest) == len(whole) - 13 + 1


def test_a_resumed_run_gets_the_same_means_although_sums_round_differently(tmp_path, monkeypatch):
    model = fresh()

    def work():
        with running(model) as runner:
            mean = mean_outputs(runner, EXAMPLES, model.points(Kind.HEADS))
        return swept(model, interventions=[Intervention(ablate(parse_units("L1H1"), mean))])

    expected, add = journalled(tmp_path, work), torch.Tensor.index_add_
    monkeypatch.setattr(torch.Tensor, "index_add_", lambda *given: add(*given).mul_(1 + 1e-6))
    with passes() as again:
        np.testing.assert_array_equal(journalled(tmp_path, work), expected)
    assert not again


def test_work_is_kept_when_the_next_run_has_less_memory(tmp_path):
    roomy, model = fresh(budget=2**30), fresh(budget=1)
    with passes(stop_at(6)), pytest.raises(KeyboardInterrupt):
        journalled(tmp_path, partial(swept, roomy))
    with passes() as rest:
        found = journalled(tmp_path, partial(swept, model))
    assert len(rest) == len(EXAMPLES) * 3
    np.testing.assert_allclose(found, swept(fresh()), atol=2e-5)


@pytest.mark.parametrize("change", ["weights", "config", "dtype", "examples", "edit", "offset", "function"])
def test_no_change_meets_stale_work(change, tmp_path):
    def work(changed):
        network = tiny.network("llama", rms_norm_eps=0.5 if changed == "config" else 1e-6)
        if changed == "weights":
            network.model.layers[3].mlp.up_proj.weight.data[0, 0] += 1
        model = lesion.wrap(network.double() if changed == "dtype" else network, word_tokenizer())
        examples = [replace(e, answers=((7,),)) if changed == "examples" else e for e in EXAMPLES[:2]]
        replacement = Affine(1.0, torch.full((16,), 1.0 + (changed == "offset")))
        if change == "function":
            replacement = Function(lambda values: values * (2 + bool(changed)))
        return partial(
            swept, model, examples, [Intervention(ablate([HEADS[changed == "edit"]], replacement))]
        )

    old, new = journalled(tmp_path, work(None)), work(change)
    np.testing.assert_array_equal(journalled(tmp_path, new), new())
    assert (new() != old).any()


def test_a_change_to_a_methods_code_meets_no_stale_work(tmp_path, monkeypatch):
    package = Path(lesion.__file__).parent
    copied = shutil.copytree(package, tmp_path / "lesion", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(digests, "__file__", copied / Path(digests.__file__).relative_to(package))
    before = digests.software.__wrapped__()
    (copied / "methods" / "changed.py").write_text("STEPS = 2")
    assert digests.software.__wrapped__() != before


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-7], lambda x: x[:-20] + b"x" + x[-19:], lambda x: x + b"\0"]
)
def test_a_torn_or_damaged_journal_is_mended(damage, tmp_path):
    work = partial(swept, fresh())
    expected = journalled(tmp_path, work)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    with passes() as rest:
        np.testing.assert_array_equal(journalled(tmp_path, work), expected)
    assert len(rest) <= 2
    assert path.read_bytes() == whole


def test_a_sum_keeps_one_running_total_and_resumes_from_it(tmp_path, monkeypatch):
    save_at_every_piece(monkeypatch)
    model = fresh(budget=1)

    def work():
        with running(model) as runner:
            return activity.head_spreads(runner, EXAMPLES)[1].covariance

    with passes(stop_at(5)), pytest.raises(KeyboardInterrupt):
        journalled(tmp_path, work)
    (path,) = tmp_path.iterdir()
    assert path.stat().st_size < 1.1 * 4 * 64 * 64 * 8
    with passes() as rest:
        found = journalled(tmp_path, work)
    assert len(rest) == len(EXAMPLES) - 5
    np.testing.assert_array_equal(found, work())


def test_processes_agree_on_sampled_text_that_only_one_machine_has_cached(monkeypatch):
    def work(model):
        with running(model) as runner:
            return sampling.own_text(runner, 4, 3, 0, SILENT)

    models, read, answers = [replace(fresh(), wrapped=False) for _ in range(2)], sampling._cached, [True]
    expected = work(models[0])
    monkeypatch.setattr(sampling, "_cached", lambda *args: read(*args) if answers and answers.pop() else ())
    with passes() as made:
        futures = together([partial(work, model) for model in models])
    assert ([future.result() for future in futures], made) == ([expected] * 2, [])


def test_without_text_no_generated_token_is_written(tmp_path):
    with running(fresh()) as runner:
        work = partial(generate, runner, EXAMPLES, INTACT, Decoding(3))
        assert journalled(tmp_path / "none", work, keep_text=False) == journalled(tmp_path / "kept", work)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize("budget", [2**30, 1])
def test_three_processes_take_like_shares_of_one_batch_or_many(budget, monkeypatch):
    monkeypatch.setattr(loop, "_ROUND_BYTES", 100)  # The exchange then takes many rounds.
    chosen = [
        Intervention(ablate([head], Zero())) for head in tiny.model("llama").heads[: 12 if budget > 1 else 3]
    ]
    works = [partial(swept, fresh(budget=budget), interventions=chosen) for _ in range(3)]
    with passes() as made:
        futures = together(works)
    for future in futures:
        np.testing.assert_array_equal(future.result(), works[0]())
    shares = Counter(made).values()
    assert len(shares) == 3
    assert max(shares) <= 1.2 * min(shares)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: partial(swept, fresh(), EXAMPLES[1:]), "not doing the same work"),
        (lambda: partial(swept, fresh(tiny.model("mistral"))), "not doing the same work"),
        (lambda: int, "not doing the same work"),
        (lambda: partial(int, "x"), "Another process has died or stopped"),
    ],
)
def test_a_process_that_strays_or_fails_ends_the_run(other, message):
    futures = together([partial(swept, fresh()), other()])
    assert isinstance(futures[0].exception(), CutShortError)
    assert any(message in str(future.exception()) for future in futures)


def test_a_slow_process_is_waited_for_and_sums_are_saved_as_they_arrive(tmp_path, monkeypatch):
    def covariance(model):
        with running(model) as runner:
            return activity.head_spreads(runner, EXAMPLES)[1].covariance

    def late():
        time.sleep(0.5)
        return second()

    save_at_every_piece(monkeypatch)
    first, second = (partial(covariance, fresh(budget=1)) for _ in range(2))
    with passes(stop_at(5)):
        assert all(future.exception() for future in together([first, late], tmp_path))
    with passes() as rest:
        futures = together([first, second], tmp_path)
    assert len(rest) == len(EXAMPLES) - 4  # Two whole rounds were done.
    for future in futures:
        np.testing.assert_allclose(future.result(), first(), rtol=1e-9, atol=1e-12)


def short_of_memory(most, after=0):
    """The CPU allocator's own error, on any batch of more tokens."""

    def before(count, batch):
        if count >= after and len(batch.tokens) > most:
            torch.empty(2**60, dtype=torch.uint8)

    return before


def test_batches_shrink_when_memory_runs_out():
    def work(after):
        edits = [ablation.edits for ablation in ABLATIONS]
        for measure in (
            lambda runner: astuple(sweep.measure(runner, EXAMPLES, ABLATIONS)),
            lambda runner: astuple(sweep.Rounds(runner, EXAMPLES, edits).measure(ABLATIONS)),
            lambda runner: gradients.attribution_scores(runner, EXAMPLES, INTACT, ablations),
        ):
            with running(model) as runner, passes(short_of_memory(20, after)):
                yield measure(runner), runner.memory

    model = fresh(budget=2**30)
    ablations = every(model, Kind.HEADS, Zero())
    for (found, less), (expected, all_of_it) in zip(list(work(3)), list(work(np.inf)), strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-5)
        assert less < all_of_it
    with passes(short_of_memory(1)), pytest.raises(lesion.LesionError, match=r"single input of .* bfloat16"):
        swept(model)

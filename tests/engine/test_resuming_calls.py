"""A call from Python that was cut short goes on when it is made again."""

import os
from dataclasses import dataclass
from functools import partial

import pytest
from huggingface_hub import constants

import lesion
from lesion.engine.jobs import calls
from lesion.papers.planted import key_prompts
from tests import tiny
from tests.engine.test_loop import fresh
from tests.jobs import assert_same_result, passes, stop_at


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr(calls, "_PATIENCE_SECONDS", 0)
    return tmp_path / "lesion" / "calls"


def sweeping(model, seed=0):
    return partial(lesion.sweep, model, key_prompts(3, seed), ablation="mean", progress=False)


def interrupt(work):
    with passes(stop_at(12)), pytest.raises(KeyboardInterrupt):
        work()


def counted(work):
    with passes() as made:
        return work(), len(made)


def test_a_call_goes_on_and_leaves_nothing_behind(cache):
    work, other = (sweeping(fresh(budget=2**30), seed) for seed in (0, 1))
    expected, whole = counted(work)
    interrupt(work)
    other()  # As in a loop over data sets that is started again.
    found, rest = counted(work)
    assert_same_result(found, expected)
    assert rest <= whole - 10
    assert not list(cache.iterdir())


@pytest.mark.parametrize("change", ["attribute", "weight", "hook"])
def test_a_changed_model_meets_no_stale_work(change):
    model, scale = fresh(budget=2**30), [1.0]
    layer = model.hf_model.model.layers[1]
    if change == "hook":
        layer.mlp.register_forward_hook(lambda _, args, out: out * scale[0])
        model = lesion.wrap(model.hf_model, model.tokenizer)
    interrupt(work := sweeping(model))
    scale[0] = 2.0
    if change == "attribute":
        layer.self_attn.scaling = 1.0
    elif change == "weight":
        model.hf_model.model.embed_tokens.weight.data[4:] *= 2
    assert_same_result(work(), work())


def test_a_short_call_writes_nothing(cache, monkeypatch):
    monkeypatch.setattr(calls, "_PATIENCE_SECONDS", 10**6)
    interrupt(sweeping(fresh()))
    assert not cache.parent.exists()


def test_a_cache_that_cannot_be_written_costs_only_the_resuming(cache):
    expected = (work := sweeping(fresh()))()
    cache.rmdir()
    cache.write_text("")
    assert_same_result(work(), expected)


def test_work_that_was_given_up_is_removed_after_a_week(cache):
    interrupt(sweeping(fresh()))
    (old,) = cache.iterdir()
    sweeping(fresh(tiny.model("gpt2")))()
    assert old.exists()
    os.utime(old, (0, 0))
    sweeping(fresh(tiny.model("gpt2")))()
    assert not old.exists()


def test_a_metric_that_is_a_dataclass_meets_no_stale_work(monkeypatch):
    @dataclass
    class Metric:
        token: int

        def __call__(self, logits, rows):
            return logits[:, self.token]

    interrupt(work := partial(sweeping(fresh(budget=2**30)), metric=Metric(3)))
    monkeypatch.setattr(Metric, "__call__", lambda self, logits, rows: logits.softmax(-1)[:, self.token])
    assert_same_result(work(), work())

import json
import shutil
from functools import partial

import pytest
import torch
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import hf_raise_for_status, httpx
from safetensors.torch import load_file, save_file

import lesion
from lesion.engine.loading import hub
from lesion.papers.planted import key_prompts, word_tokenizer
from tests import tiny


def state_of(network):
    return (
        [
            (sorted(vars(m)), m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in network.modules()
        ],
        [(p.requires_grad, p.grad, p.detach().sum().item()) for p in network.parameters()],
        network.config._attn_implementation,
    )


def search(model):
    return lesion.find_backups(model, key_prompts(6), primary="L1H0", progress=False)


@pytest.mark.parametrize("interrupt_after", [None, 1, 3, 9])
def test_a_wrapped_model_is_left_as_it_was(interrupt_after):
    network, calls = tiny.network("gpt2", hidden_size=128).train(), []
    network.transformer.wpe.weight.requires_grad_(False)
    stop = [None]

    def users_hook(*_):
        calls.append(None)
        if len(calls) == stop[0]:
            raise KeyboardInterrupt

    network.transformer.ln_f.register_forward_hook(users_hook)
    before = state_of(network)
    model = lesion.wrap(network, word_tokenizer())
    if interrupt_after:
        stop[0] = len(calls) + interrupt_after
        with pytest.raises(KeyboardInterrupt):
            search(model)
    else:
        # Equal results also show that dropout was off.
        assert search(model).tables["scores"].equals(search(model).tables["scores"])
    assert state_of(network) == before
    count = len(calls)
    network(torch.tensor([[1, 2]]))
    assert len(calls) == count + 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_screen_works_where_the_caller_turned_gradients_off(mode):
    expected = search(tiny.model("gpt2")).tables["scores"]
    with mode():
        assert search(tiny.model("gpt2")).tables["scores"].equals(expected)


@pytest.mark.parametrize("family", ["openai-gpt", "bert", "mamba"])
def test_an_architecture_that_cannot_be_run_exactly_is_refused_by_name(family):
    with pytest.raises(lesion.LesionError, match=f"architecture {family}"):
        lesion.wrap(tiny.network(family), word_tokenizer())


def shifted_positions():
    """It adds one to the positions that it is given, and not to those that it makes."""
    network = tiny.network("gpt2")

    def shift(module, args, kwargs):
        given = kwargs.get("position_ids")
        return args, kwargs | {"position_ids": None if given is None else given + 1}

    network.transformer.register_forward_pre_hook(shift, with_kwargs=True)
    return network


def convolving_mlp():
    network = tiny.network("llama")
    network.model.layers[1].mlp.along_the_text = torch.nn.Conv1d(32, 32, 2)
    return network


def recurrence_without_convolution():
    """A block of Nemotron-H that holds only this would pass for an MLP."""
    network = tiny.network("nemotron_h")
    mlp = network.model.layers[1].mixer
    mlp.forward = lambda values: type(mlp).forward(mlp, values).cumsum(1)
    return network


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (shifted_positions, "do not follow the positions"),
        (lambda: tiny.network("roberta", is_decoder=False), "not causal"),
        (convolving_mlp, "in a second way"),
        (recurrence_without_convolution, "in a second way"),
    ],
)
def test_what_half_precision_would_hide_from_the_self_check_is_refused_all_the_same(make, cause):
    with pytest.raises(lesion.LesionError, match=cause):
        lesion.wrap(make().bfloat16(), word_tokenizer())


def test_the_self_check_catches_tokens_that_mix_outside_attention():
    network = tiny.network("llama")
    network.model.layers[1].mlp.register_forward_hook(lambda _, args, output: output.cumsum(1))
    with pytest.raises(lesion.LesionError, match="away from a plain forward pass"):
        lesion.wrap(network, word_tokenizer())


def test_modules_and_hooks_added_after_wrapping_are_taken_into_account():
    network = tiny.network("llama")
    stale = lesion.wrap(network, word_tokenizer())

    class Adapted(torch.nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.extra = base, torch.nn.Linear(64, 32)

        def forward(self, x):
            return self.base(x) + self.extra(x)

    for layer in network.model.layers:
        layer.self_attn.o_proj = Adapted(layer.self_attn.o_proj)
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0] * 2)
    assert (
        search(stale).tables["scores"].equals(search(lesion.wrap(network, word_tokenizer())).tables["scores"])
    )


def test_a_model_made_in_inference_mode_is_refused():
    with torch.inference_mode():
        network = tiny.network("gpt2")
    with pytest.raises(lesion.LesionError, match="inference_mode"):
        lesion.wrap(network, word_tokenizer())


def test_wrap_names_a_wrong_argument():
    network = tiny.network("gpt2")
    with pytest.raises(lesion.LesionError, match="AutoModelForCausalLM"):
        lesion.wrap(network.transformer, word_tokenizer())
    with pytest.raises(lesion.LesionError, match="not a str"):
        lesion.wrap(network, "gpt2")


def test_half_precision_runs_and_warns():
    result = search(lesion.wrap(tiny.network("llama").to(torch.bfloat16), word_tokenizer()))
    assert result.tables["scores"]["gain"].notna().all()
    assert any("bfloat16" in warning for warning in result.warnings)


def refusal(status, code=""):
    """What the hub's client makes of this answer. Nothing is sent."""
    request = httpx.Request("HEAD", "https://hub.invalid/a/b/resolve/main/config.json")
    hf_raise_for_status(httpx.Response(status, headers={"X-Error-Code": code}, request=request))


def fail_with(error):
    raise error


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (partial(refusal, 403, "GatedRepo"), "is gated"),
        (partial(refusal, 404, "RepoNotFound"), "was not found"),
        (partial(refusal, 403), "was refused (403)"),
        (partial(refusal, 404, "RevisionNotFound"), "names a revision"),
        (partial(refusal, 429), "limits this address's requests"),
        (partial(fail_with, httpx.ConnectTimeout("late")), "cannot be reached"),
        (partial(fail_with, OfflineModeIsEnabled()), "cannot be reached"),
        (partial(refusal, 503), "is failing (503)"),
        (partial(refusal, 400), "could not be loaded"),
    ],
)
def test_the_hubs_errors_are_told_apart_under_the_one_that_transformers_raises(fail, message):
    with pytest.raises((httpx.HTTPError, OSError)) as cause:
        fail()
    wrapped = OSError("It failed.")
    wrapped.__cause__ = cause.value
    assert message in hub.explain("a/b", wrapped)


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["transformer.h.1.mlp.c_fc.weight"]
    save_file(weights, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")


def ask_for_own_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.C"}})
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_weight, "lacks 1 of the weights"),
        (ask_for_own_code, "needs its own code"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "could not be loaded"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
    ],
)
def test_a_damaged_folder_is_refused(planted_folder, tmp_path, damage, message):
    folder = shutil.copytree(planted_folder, tmp_path / "model")
    damage(folder)
    with pytest.raises(lesion.LesionError, match=message):
        lesion.load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "infinity")])
@pytest.mark.parametrize("name", ["transformer.wpe.weight", "transformer.h.1.mlp.c_fc.weight"])
def test_a_weight_that_is_not_finite_is_named_whenever_it_became_so(name, value, word):
    network, prompts = tiny.network("gpt2"), ["w1 w2 w3 w4 w5 w6 w7 w8 w9"]
    model = lesion.wrap(network, word_tokenizer())
    network.get_parameter(name).data[7, 0] = value
    for call in (
        lambda: lesion.wrap(network, word_tokenizer()),
        lambda: lesion.run(model, prompts),
        lambda: lesion.capture(model, prompts, units="3.resid_post"),
        lambda: lesion.generate(model, prompts),
        lambda: search(model),
    ):
        with pytest.raises(lesion.LesionError, match=rf"{name}, which holds {word} \(1 of its"):
            call()


def test_an_overflow_is_not_blamed_on_the_architecture():
    network = tiny.network("gpt2").half()
    for projection in (network.transformer.h[1].mlp.c_fc, network.transformer.h[1].mlp.c_proj):
        projection.weight.data *= 1000
    with pytest.raises(lesion.LesionError, match="overflow float16"):
        lesion.wrap(network, word_tokenizer())


@pytest.mark.parametrize("positions", [slice(-1, None), slice(20, 30), slice(100, None)])
def test_a_hook_that_depends_on_position_is_refused_by_name(positions):
    def steer(_, args, output):
        output[:, positions] += torch.linspace(-9, 9, 32)

    network = tiny.network("llama")
    network.model.layers[1].mlp.register_forward_hook(steer)
    with pytest.raises(lesion.LesionError, match=r"hook on model\.layers\.1\.mlp"):
        lesion.wrap(network, word_tokenizer())

"""Revisions, adapters and vision towers through `load`, and a hub that fails."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import lesion
from lesion.papers.planted import word_tokenizer
from lesion.report import repeat
from tests import tiny

PROMPT = "w1 k2 w3 ?"


def assert_is(model, network):
    found = lesion.run(model, [PROMPT])
    expected = network.eval()(input_ids=torch.tensor(found.token_ids)).logits[:, -1]
    torch.testing.assert_close(found.logits, expected, atol=1e-4, rtol=0)


def saved(network, folder):
    for part in (network, word_tokenizer()):
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Gives a function that puts a folder in the hub's cache. The hub itself answers with `status`."""

    class Failing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            put.requests += "someone" in self.path
            self.send_error(put.status)

        do_GET = do_HEAD

    def put(folder, name, branch="main", commit="0" * 40):
        repository = tmp_path / "cache" / f"models--someone--{name}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)

    put.status, put.requests = 503, 0
    with HTTPServer(("127.0.0.1", 0), Failing) as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name, value in {
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield put
        hub.shutdown()


@pytest.mark.parametrize(("status", "cause"), [(429, "limits this address's requests"), (503, "is failing")])
def test_when_the_hub_fails_it_is_asked_once_and_the_cache_is_used(status, cause, cached, tmp_path):
    cached.status, network = status, tiny.network("llama")
    cached(saved(network, tmp_path / "model"), "model")
    assert_is(lesion.load("someone/model"), network)
    assert cached.requests == 1
    with pytest.raises(lesion.LesionError, match=f"not in the local cache, and the hub {cause}"):
        lesion.load("someone/other")


def test_a_revision_is_loaded_recorded_and_repeated(cached, tmp_path, cli):
    late, early = tiny.network("llama"), tiny.network("llama", rms_norm_eps=0.5)
    cached(saved(late, tmp_path / "late"), "model")
    cached(saved(early, tmp_path / "early"), "model", "step1", commit := "1" * 40)
    for model in (lesion.load("someone/model", revision="step1"), lesion.load(f"someone/model@{commit}")):
        assert_is(model, early)
        assert model.revision == commit
    (tmp_path / "prompts.txt").write_text(f"{PROMPT}\nw2 k1 ?\n")
    assert cli("sweep", "someone/model@step1", "--prompts", "prompts.txt", "--out", "out")[0] == 0
    assert repeat.command(lesion.load_result("out")).startswith("lesion sweep someone/model@step1 ")
    with pytest.raises(lesion.LesionError, match="only the hub has revisions"):
        lesion.load(tmp_path / "late", revision="step1")


def with_lora(base):
    adapted = get_peft_model(
        tiny.network("llama"), LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    adapted.peft_config["default"].base_model_name_or_path = base
    return adapted


def test_an_adapter_is_merged_into_its_base_from_a_folder_or_the_hub(cached, tmp_path):
    cached(saved(tiny.network("llama"), tmp_path / "base"), "base")
    adapted = with_lora("someone/base")
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    cached(tmp_path / "lora", "lora", commit="2" * 40)
    for name, commit in ((tmp_path / "lora", None), ("someone/lora", "2" * 40)):
        assert_is(model := lesion.load(name), adapted)
        assert model.revision == commit


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_that_would_not_act_as_trained_is_refused(tmp_path):
    base, folder = str(saved(tiny.network("llama"), tmp_path / "base")), tmp_path / "lora"
    with_lora(base).save_pretrained(folder)
    with pytest.raises(lesion.LesionError, match="offloaded"):
        lesion.load(folder, device_map="auto")
    weights = load_file(path := folder / "adapter_model.safetensors")
    save_file({name.replace("layers.2", "blocks.2"): own.clone() for name, own in weights.items()}, path)
    with pytest.raises(lesion.LesionError, match=r"does not fit .*layers\.2"):
        lesion.load(folder)
    PromptTuningConfig(task_type="CAUSAL_LM", base_model_name_or_path=base).save_pretrained(folder)
    with pytest.raises(lesion.LesionError, match="adds tokens"):
        lesion.load(folder)


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}


@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [
        ("llava", {"model_type": "llama"}, _TOWER | {"image_size": 28, "patch_size": 14}),
        ("mistral3", {"model_type": "mistral"}, _TOWER | {"head_dim": 8}),
        ("qwen2_vl", _SECTIONS, {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}),
    ],
)
def test_a_vision_language_model_loads_and_runs_on_text(family, text, vision, tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=sizes | text, vision_config=vision)
    network = AutoModelForImageTextToText.from_config(config)
    assert_is(lesion.load(saved(network, tmp_path)), network)

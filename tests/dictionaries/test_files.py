"""Against what SAELens, sparsify and dictionary_learning computed: see fixtures/dictionaries/make.py."""

import json
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from lesion import LesionError
from lesion.dictionaries import sparsify
from lesion.dictionaries.codes import Decoder, encode
from lesion.dictionaries.files import open_dictionary, read_dictionary, write_dictionary
from lesion.sites import parse_site
from tests.dictionaries.samples import edit_config, with_new_decoder

ROOT = Path(__file__).parents[1] / "fixtures/dictionaries"
EXPECTED, WRITTEN = load_file(ROOT / "expected.safetensors"), json.loads((ROOT / "written.json").read_text())
INPUTS, HOOKS = EXPECTED["inputs"], json.loads((ROOT / "hooks.json").read_text())
GEMMA_2 = "published/gemma-scope-2-1b-pt/resid_post/layer_2_width_16k_l0_small"
LLAMA = "published/Llama3_1-8B-Base-LXR-8x/Llama3_1-8B-Base-L1R-8x"
QWEN = "published/SAE-Res-Qwen3-1.7B-Base-W32K-L0_4/layer1.sae.pt"


def assert_gives(dictionary, codes, outputs):
    sparse = encode(dictionary, INPUTS, INPUTS)
    np.testing.assert_allclose(sparse.codes.toarray(), codes, atol=1e-5)
    np.testing.assert_allclose(sparse.reconstruct(Decoder.of(dictionary)), outputs, atol=1e-5)
    np.testing.assert_allclose(dictionary.reconstruct(INPUTS), outputs, atol=1e-5)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_file_gives_its_own_librarys_outputs(name):
    assert 0 < (EXPECTED[f"{name}/codes"] > 0).float().mean() < 0.9
    assert_gives(read_dictionary(ROOT / name), EXPECTED[f"{name}/codes"], EXPECTED[f"{name}/outputs"])


@pytest.mark.parametrize("name", WRITTEN)
def test_what_is_written_is_what_the_library_loaded_and_keeps_the_codes(name, tmp_path):
    changed = with_new_decoder(read_dictionary(ROOT / name))
    write_dictionary(changed, tmp_path)
    assert json.loads((tmp_path / "cfg.json").read_text()) == WRITTEN[name]
    (weights,) = tmp_path.glob("*.safetensors")
    assert (weights.name == "sae.safetensors") == name.startswith("sparsify")
    loaded = {
        key.rpartition("/")[2]: own for key, own in EXPECTED.items() if key.startswith(f"{name}/written/")
    }
    torch.testing.assert_close(load_file(weights), loaded)
    np.testing.assert_allclose(EXPECTED[f"{name}/new codes"], EXPECTED[f"{name}/codes"], atol=1e-5)
    for own in (changed, read_dictionary(tmp_path)):
        assert_gives(own, EXPECTED[f"{name}/codes"], EXPECTED[f"{name}/new outputs"])


@pytest.mark.parametrize(
    ("name", "given", "site", "transcoder"),
    [
        ("sae_lens/relu", None, "1.resid_pre", False),
        ("sae_lens/relu/cfg.json", "0.resid_post", "1.resid_pre", False),
        ("sae_lens/old_topk", "blocks.1.hook_resid_pre", "1.resid_pre", False),
        ("sae_lens/no_offset", None, "1.heads", False),
        ("sae_lens/transcoder", None, "1.mlp_normalized", True),
        ("sparsify/layers.1", None, "1.resid_post", False),
        ("sparsify/layers.1.mlp/sae.safetensors", "1.mlp_out", "1.mlp_in", True),
        ("gemma_scope", "model.layers.2", "2.resid_post", False),
        ("gemma_scope/params.npz", "blocks.2.ln2.hook_normalized", "2.mlp_normalized", True),
        ("dictionary_learning/AutoEncoder", None, "1.resid_post", False),
    ],
)
def test_sites(name, given, site, transcoder, tmp_path):
    opened = open_dictionary(ROOT / name, given)
    write_dictionary(opened.dictionary, tmp_path)
    for own in (opened, open_dictionary(tmp_path)):
        assert (str(own.site), own.dictionary.transcoder) == (site, transcoder)


@pytest.mark.parametrize(
    ("name", "site", "message"),
    [
        ("gemma_scope", None, "names no site"),
        ("gemma_scope", "resid_pre", "'resid_pre' is not a site"),
        ("sae_lens/relu", "2.resid_pre", r"is for the site 1.resid_pre, not 2.resid_pre"),
        ("sae_lens/transcoder", "1.resid_pre", "A transcoder stands in for an MLP"),
        ("sparsify", None, "holds no dictionary.*such as 'layers.1'"),
        (QWEN.rpartition("/")[0], None, "holds no dictionary.*such as 'layer1.sae.pt'"),
        ("make.py", None, "is no dictionary"),
        ("missing", None, "does not exist"),
    ],
)
def test_wrong_places(name, site, message):
    with pytest.raises(LesionError, match=message):
        open_dictionary(ROOT / name, site)


@pytest.mark.parametrize("name", HOOKS)
def test_a_suites_file_on_the_hub_is_placed_where_sae_lens_places_it(name, tmp_path, monkeypatch):
    _, repository, inner = name.split("/", 2)
    on_hub(ROOT / "published" / repository, repository, tmp_path, monkeypatch)
    site = parse_site(HOOKS[name].replace("hook_embed", "0.resid_pre"))
    for opened in (open_dictionary(f"someone/{repository}/{inner}"), open_dictionary(ROOT / name)):
        assert (opened.site, opened.dictionary.transcoder) == (site, "transcoder" in name)


def test_a_qwen_scope_file_that_lost_its_folder_is_refused(tmp_path):
    with pytest.raises(LesionError, match="keep the file in a folder of that name"):
        open_dictionary(shutil.copy(ROOT / QWEN, tmp_path))


def test_a_signed_sparsify_file_equals_the_same_weights_in_sae_lens(tmp_path):
    signed = read_dictionary(ROOT / "sae_lens/old_signed")
    sparsify.write(replace(signed, activation="topk"), tmp_path)
    edit_config(tmp_path, {"signed": True})
    write_dictionary(read_dictionary(tmp_path), tmp_path / "again")
    for folder in (tmp_path, tmp_path / "again"):
        assert_gives(
            read_dictionary(folder), *(EXPECTED[f"sae_lens/old_signed/{x}"] for x in ("codes", "outputs"))
        )


def on_hub(source, name, cache, monkeypatch):
    """As the hub's client keeps a repository: its files are links to others, whose names say nothing."""
    repository, commit = cache / f"models--someone--{name}", "0" * 40
    numbers = count()

    def link(file, place):
        Path(place).symlink_to(shutil.copy(file, cache / str(next(numbers))))

    shutil.copytree(source, repository / "snapshots" / commit, copy_function=link)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def copy(name, tmp_path):
    return Path(shutil.copytree(ROOT / name, tmp_path / Path(name).name))


@pytest.mark.parametrize(
    "name", ["sae_lens/gated", "sparsify/layers.1", "gemma_scope", "dictionary_learning/AutoEncoder"]
)
def test_every_truncation_names_the_file(name, tmp_path):
    for path in list(copy(name, tmp_path).iterdir()):
        whole = path.read_bytes()
        for size in (0, 3, 40, len(whole) // 2, len(whole) - 30):
            path.write_bytes(whole[:size])
            with pytest.raises(LesionError, match=f"{path.name} is (truncated|damaged)"):
                read_dictionary(path.parent)
        path.unlink()
        with pytest.raises(LesionError, match=path.name):
            read_dictionary(path.parent)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("sae_lens/relu", {"architecture": "temporal"}, "'architecture' to 'temporal'"),
        ("sae_lens/transcoder", {"normalize_activations": True}, "expected_average_only_in"),
        (GEMMA_2, {"hf_hook_point_in": "model.layers.2.mlp.input"}, "hf_hook_point_in"),
        (GEMMA_2, {"architecture": "crosscoder"}, "crosscoder"),
        (LLAMA, {"hook_point_out": "blocks.1.hook_mlp_out"}, "hook_point_in"),
        (LLAMA, {"dataset_average_activation_norm": {"in": 0}}, "a positive number"),
        (LLAMA, {"jump_relu_threshold": None}, "jump_relu_threshold as None"),
        ("sae_lens/relu", {"normalize_activations": "covariance_whitening"}, "covariance_whitening"),
        ("sae_lens/relu", {"square_the_codes": True}, "square_the_codes"),
        ("sae_lens/relu", {"apply_b_dec_to_input": "false"}, "apply_b_dec_to_input"),
        ("sae_lens/relu", {"d_in": 768}, "gives d_in as 768, but the weights have 8"),
        ("sae_lens/relu", {"metadata": {"hook_head_index": 0}}, "hook_head_index"),
        ("sae_lens/old_topk", {"activation_fn_str": "tanh-relu"}, "tanh-relu"),
        ("sae_lens/old_topk", {"activation_fn_kwargs": {}}, "gives k as None"),
        ("sae_lens/jumprelu", {"architecture": "standard"}, "holds 'threshold'"),
        ("sae_lens/relu", {"architecture": "gated"}, "has no tensor 'b_mag'"),
        ("sparsify/layers.1", {"square_the_codes": True}, "square_the_codes"),
        ("sparsify/layers.1", {"k": 13}, "gives k as 13"),
        ("dictionary_learning/AutoEncoder", {"trainer": {"dict_class": "Crosscoder"}}, "Crosscoder"),
    ],
)
def test_what_would_change_the_outputs_is_refused(name, change, message, tmp_path):
    edit_config(folder := copy(name, tmp_path), change)
    with pytest.raises(LesionError, match=message):
        read_dictionary(folder)


def test_bad_weights(tmp_path):
    path = copy("sae_lens/relu", tmp_path) / "sae_weights.safetensors"
    weights = load_file(ROOT / "sae_lens/relu" / path.name)
    for change, message in (
        (weights["W_dec"].index_fill(0, torch.tensor(1), torch.nan), "W_dec holds 8 NaN"),
        (weights["W_dec"].T.contiguous(), r"W_dec has shape \[8, 12\]"),
    ):
        save_file(weights | {"W_dec": change}, path)
        with pytest.raises(LesionError, match=message):
            read_dictionary(path.parent)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(LesionError, match="Git LFS pointer"):
        read_dictionary(path.parent)


def test_no_code_is_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"bias": Payload()}, (folder := copy("dictionary_learning/AutoEncoder", tmp_path)) / "ae.pt")
    np.savez(tmp_path / "params.npz", W_enc=np.array([Payload()]))
    for path in (folder, tmp_path / "params.npz"):
        with pytest.raises(LesionError):
            read_dictionary(path)
    assert not (tmp_path / "ran").exists()


def test_a_subfolder_on_the_hub(tmp_path, monkeypatch):
    on_hub(ROOT / "sparsify", "saes", tmp_path, monkeypatch)
    assert str(open_dictionary("someone/saes/layers.2").site) == "2.resid_post"
    with pytest.raises(LesionError, match="holds no dictionary"):
        open_dictionary("someone/saes/layers.7")
    with pytest.raises(LesionError, match=r"The dictionary 'someone/other' is not in the local cache"):
        open_dictionary("someone/other")

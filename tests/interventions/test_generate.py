import numpy as np
import pytest
import torch
from transformers import GenerationConfig

import lesion
from lesion import Edit
from lesion.papers.planted import WORDS
from tests import tiny

PROMPTS = ["k1 w2 ?", "w3 w4 k5 w1 w7 w8 w9 ?", "w5"]


def wrapped(**settings):
    network = tiny.network("llama", vocab_size=len(WORDS))
    network.generation_config = GenerationConfig(**{"pad_token_id": 0} | settings)
    return tiny.wrap(network)


def theirs(model, prompt, **options):
    """What transformers' own loop gives."""
    ids = torch.tensor([[WORDS.index(word) for word in prompt.split()]], device=model.device)
    made = model.hf_model.generate(
        ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, output_scores=True, **options
    )
    return made.sequences[0, ids.shape[1] :].tolist(), made.scores


def spelled(model, tokens):
    stop = np.ravel(model.hf_model.generation_config.eos_token_id)
    return [WORDS[token] for token in (tokens[:-1] if tokens[-1] in stop else tokens)]


@pytest.fixture(scope="module")
def plain():
    """The first prompt's tokens under no settings."""
    return theirs(wrapped(), PROMPTS[0], max_new_tokens=12)[0]


@pytest.mark.parametrize(
    "settings",
    [
        lambda _: {"repetition_penalty": 3.0, "do_sample": True, "temperature": 0.6, "top_p": 0.9},
        lambda _: {"no_repeat_ngram_size": 1, "max_length": 4096, "cache_implementation": "static"},
        lambda _: {"encoder_repetition_penalty": 5.0},
        lambda own: {"bad_words_ids": [own[:2]]},
        lambda own: {"suppress_tokens": own[1:2]},
        lambda own: {"begin_suppress_tokens": own[:1]},
        lambda own: {"sequence_bias": [[own[1:3], -50.0]]},
        lambda own: {"eos_token_id": [own[3], own[1]], "min_new_tokens": 3},
        lambda own: {"eos_token_id": own[1], "min_length": 6},
        lambda own: {"eos_token_id": (own[4], own[2])},
        lambda _: {"eos_token_id": 5, "exponential_decay_length_penalty": (1, 3.0)},
        lambda own: {"forced_eos_token_id": own[-1] + 1},
    ],
)
@pytest.mark.filterwarnings("ignore:The model gave its stop token")
def test_greedy_text_equals_transformers_under_the_models_own_settings(plain, settings):
    model = wrapped(**settings(plain))
    expected = [theirs(model, prompt, max_new_tokens=12, do_sample=False)[0] for prompt in PROMPTS]
    assert expected[0] != plain
    # The frozen head takes the path that reruns the prompt.
    for edits in ((), Edit.freeze("L1H0")):
        found = lesion.generate(model, PROMPTS, edits=edits, max_new_tokens=12)
        assert [text.split() for text in found] == [spelled(model, tokens) for tokens in expected]


def test_the_tokenizers_end_of_text_stops_only_a_model_that_names_no_stop_token(plain):
    other = next(token for token in plain if token != plain[0])
    for stop, expected in ((None, plain[: plain.index(other)]), (len(WORDS) + 1, plain)):
        model = wrapped(eos_token_id=stop)
        model.tokenizer.eos_token = WORDS[other]
        found = lesion.generate(model, PROMPTS[:1], max_new_tokens=12)
        assert found[0].split() == [WORDS[token] for token in expected]


def test_a_stop_string_ends_the_text_where_transformers_does(gpt2, monkeypatch):
    monkeypatch.setattr(gpt2.hf_model.generation_config, "stop_strings", ["6, 7"])
    assert lesion.generate(gpt2, ["1, 2, 3, 4,"]) == [" 5, 6, 7"]


def test_sampling_follows_the_models_top_k_and_top_p():
    model = wrapped(do_sample=True, temperature=0.1, top_k=6, top_p=0.7)
    expected = theirs(model, PROMPTS[0], max_new_tokens=1, temperature=2.0)[1][0][0].softmax(-1).cpu()
    words = lesion.generate(model, PROMPTS[:1] * 300, max_new_tokens=1, temperature=2.0)
    found = np.array([words.count(f" {word}") / 300 for word in WORDS])
    assert (found > 0).tolist() == (expected > 0).tolist()
    np.testing.assert_allclose(found, expected, atol=0.09)


@pytest.mark.parametrize("settings", [{"num_beams": 4}, {"guidance_scale": 2.0}, {"max_time": 1.0}])
def test_a_setting_that_cannot_be_followed_is_refused_by_name(settings):
    with pytest.raises(lesion.LesionError, match=f"generation_config.{next(iter(settings))} = None"):
        lesion.generate(wrapped(**settings), PROMPTS)


def test_an_empty_reply_is_explained(plain):
    model = wrapped(eos_token_id=plain[0])
    with pytest.warns(UserWarning, match=rf"stop token, '{WORDS[plain[0]]}', before any text.*\)\.$"):
        assert lesion.generate(model, PROMPTS[:1]) == [""]
    model.tokenizer.chat_template = "{{ messages[0].content }} w1"
    with pytest.warns(UserWarning, match="Pass chat=True"):
        assert lesion.generate(model, PROMPTS[:1]) == [""]

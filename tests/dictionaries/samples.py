"""Small dictionaries, and text for the tiny models."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

import lesion
from lesion.dictionaries.dictionary import Dictionary
from lesion.dictionaries.files import write_dictionary
from lesion.papers.planted import WORDS
from lesion.sites import parse_site


def text(low, high, n=120, seed=0):
    """Documents of 31 words. Different ranges of words make different domains."""
    rng = np.random.default_rng([seed, low, high])
    return [" ".join(rng.choice(WORDS[low:high], 31)) for _ in range(n)]


HOME, AWAY = text(3, 15), text(15, 30)


def random(site, width=32, features=48, seed=0, **changes):
    generator, where = torch.Generator().manual_seed(seed), parse_site(site)
    encoder, decoder = torch.randn(2, features, width, generator=generator) / width**0.5
    encoder_bias, bias = (0.1 * torch.randn(size, generator=generator) for size in (features, width))
    own = Dictionary(encoder, 0.1 * encoder_bias, decoder, bias, site=where, transcoder=bool(where.input))
    return replace(own, **({"centred": False} | changes))


def identity(site, width=32):
    """It reconstructs exactly. Feature i is coordinate i, and feature width + i its negative."""
    signed = torch.cat([torch.eye(width), -torch.eye(width)])
    return Dictionary(
        signed, torch.zeros(2 * width), signed, torch.zeros(width), site=parse_site(site), centred=False
    )


def saved(dictionary, folder):
    write_dictionary(dictionary, folder)
    return folder


def edit_config(folder, change, without=()):
    (path,) = folder.glob("*.json")
    values = json.loads(path.read_text()) | change
    path.write_text(json.dumps({name: value for name, value in values.items() if name not in without}))


def no_report():
    """Drawing takes longer than most runs here. For a `with` block, or as a decorator of a test."""
    return mock.patch.object(lesion.Result, "to_html", mock.Mock(return_value=""))


def with_new_decoder(dictionary):
    return replace(dictionary, decoder=dictionary.decoder.cos(), bias=dictionary.bias.cos())

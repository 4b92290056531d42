"""Small spectra of tiny models, and the same activations from a plain forward pass."""

import numpy as np
import torch

import lesion
from lesion.data.corpus.corpus import read_text
from lesion.methods.spectrum.options import SpectrumOptions
from lesion.methods.spectrum.text import split_text
from lesion.papers.planted import WORDS
from tests import tiny

TEXT = [" ".join(np.random.default_rng(row).choice(WORDS[3:], 400)) for row in range(8)]
SMALL = {"size": 8, "length": 16, "windows": 64, "progress": False}


def fit(model, text=TEXT, **options):
    return lesion.fit_spectrum(model, text, **(SMALL | options))


def fitted_windows(model):
    text = split_text(model, read_text(TEXT), 16, SpectrumOptions(**SMALL))
    return [window for block in text.blocks for window in block]


@torch.no_grad()
def plain(model, tokens, layer, hooks=()):
    """x, u and x' as [sequences, time, width], and the logits. `hooks` may change any of the three."""
    model = tiny.on_cpu(model)
    own, seen, hooks = model.anatomy.layers[layer], {}, dict(hooks)

    def watch(name, values):
        whole = values if isinstance(values, tuple) else (values,)
        seen[name] = hooks.get(name, lambda same: same)(whole[0])
        return (seen[name], *whole[1:]) if isinstance(values, tuple) else seen[name]

    with (
        own.block.register_forward_pre_hook(lambda _, args: watch("x", args)),
        own.writers[0].register_forward_hook(lambda *call: watch("u", call[2])),
        own.block.register_forward_hook(lambda *call: watch("after", call[2])),
    ):
        logits = model.hf_model(torch.tensor(tokens)).logits
    return seen["x"], seen["u"], seen["after"], logits


def steps(model, layer):
    """[tokens, width] x, u and x' of all that `fit` fits."""
    return [
        own[:, 1:].flatten(0, 1).double().numpy() for own in plain(model, fitted_windows(model), layer)[:3]
    ]

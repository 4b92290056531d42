"""Networks with a planted direction, a decoy and a dormant path. Nothing here uses lesion's engine.

The first attention brings the subject's `number` to the last token, along with a `decoy` copy that nothing
reads, and a `cue`. The last MLP answers from the number plus `dormant`, which is always 0. The middle MLP has
a neuron that reads the decoy and writes nothing, and one that reads nothing and writes to the dormant path.
"""

from dataclasses import dataclass

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

WIDTH, LENGTH, NOISE, NEURONS = 48, 8, 12, 24
KINDS = {"s": 24, "c": 8, "g": 2, "f": 16}
"""Subjects, cues, gates and fillers. Of the first three, the even ones are of one class."""
WORDS = ["<s>", "?", "<unk>", "yes", "no", *(f"{kind}{i}" for kind, n in KINDS.items() for i in range(n))]
_CARRIED = ["number", "decoy", "cue", "gate", *(f"noise{i}" for i in range(NOISE))]
_LARGE = 300
"""A constant this long in the stream makes every norm all but linear."""


def tokenizer() -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>")


@dataclass(frozen=True)
class Planted:
    network: GPT2LMHeadModel
    directions: dict[str, torch.Tensor]
    """Orthonormal, in the residual stream. A word's own feature has the name with `word ` before it."""


@torch.no_grad()
def planted(seed: int) -> Planted:
    rng = np.random.default_rng(seed)

    def normal(*shape: int) -> torch.Tensor:
        return torch.tensor(rng.normal(size=shape)).float()

    names = ["constant", "dormant", "answer", *_CARRIED, *(f"word {name}" for name in _CARRIED)]
    basis = torch.linalg.qr(torch.cat([torch.ones(WIDTH, 1), normal(WIDTH, len(names))], 1))[0][:, 1:]
    way = dict(zip(names, basis.T, strict=True))
    sizes = {"n_embd": WIDTH, "n_layer": 3, "n_head": 2, "n_inner": NEURONS, "n_positions": 32}
    plain = {
        "activation_function": "relu",
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    network = GPT2LMHeadModel(GPT2Config(vocab_size=len(WORDS), **sizes, **plain)).eval()
    for name, parameter in network.named_parameters():
        parameter.fill_(_LARGE / WIDTH**0.5 if "ln_" in name and "weight" in name else 0)
    body, decoy = network.transformer, rng.uniform(0.5, 2)
    noise, own_noise = (torch.stack([way[f"{own}noise{i}"] for i in range(NOISE)]) for own in ("", "word "))
    for token, word in enumerate(WORDS):
        sizes = {"s": {"number": 1, "decoy": decoy}, "c": {"cue": 1.5}, "g": {"gate": 1}}.get(word[0], {})
        signed = (1 - 2 * (int(word[1:]) % 2) for _ in sizes)
        features = (
            sign * size * (1 + 0.15 * rng.normal() * (name != "gate")) * way[f"word {name}"]
            for sign, (name, size) in zip(signed, sizes.items(), strict=True)
        )
        body.wte.weight[token] = _LARGE * way["constant"] + 0.3 * normal(NOISE) @ own_noise + sum(features)
    # With no queries or keys, a head averages the prompt.
    for place, name in enumerate(_CARRIED):
        body.h[0].attn.c_attn.weight[:, 2 * WIDTH + place] = way[f"word {name}"]
        body.h[0].attn.c_proj.weight[place] = LENGTH * way[name]
    middle, last = body.h[1].mlp, body.h[2].mlp
    middle.c_fc.weight[:, 0], middle.c_fc.bias[:2] = way["decoy"], 20
    middle.c_proj.weight[1], middle.c_proj.bias[:] = 2 / decoy * way["dormant"], -40 / decoy * way["dormant"]
    middle.c_fc.weight[:, 2:] = 0.3 * noise.T @ normal(NOISE, NEURONS - 2)
    middle.c_proj.weight[2:] = 0.1 * normal(NEURONS - 2, NOISE) @ noise
    # One neuron is open for each gate, and the second turns the answer round. Two more cancel the gate.
    for neuron, (sign, reads) in enumerate(((1, 1), (-1, 1), (1, 0), (-1, 0))):
        last.c_fc.weight[:, neuron] = sign * (reads * (way["number"] + way["dormant"]) + 20 * way["gate"])
        last.c_fc.bias[neuron], last.c_proj.weight[neuron] = -10, (2 * reads - 1) * way["answer"]
    network.lm_head.weight[:] = 0.05 * normal(len(WORDS), NOISE) @ noise
    network.lm_head.weight[3:5] += rng.uniform(1, 3) * torch.tensor([[1], [-1]]) * way["answer"]
    return Planted(network, way)


def prompts(n: int, seed: int, *, gated: bool = False, agreeing: float = 0.85) -> list[dict[str, str]]:
    """The cue has the number's class in a share `agreeing`. If `gated`, half turn the answer round."""
    rng, rows = np.random.default_rng([seed, 1]), []
    for _ in range(n):
        number, gate = rng.integers(2), rng.integers(2) * gated
        cue = number ^ (rng.random() > agreeing)
        subject = f"s{2 * rng.integers(12) + number}"
        words = [
            subject,
            f"c{2 * rng.integers(4) + cue}",
            f"g{gate}",
            *(f"f{i}" for i in rng.integers(16, size=3)),
        ]
        right, wrong = ("no", "yes") if number ^ gate else ("yes", "no")
        row = {
            "prompt": " ".join(["<s>", *rng.permutation(words), "?"]),
            "answer": right,
            "wrong_answer": wrong,
        }
        rows.append(row | {"number": ("one", "many")[number], "cue": "ab"[cue], "span:subject": subject})
    return rows


def ordinary_text(seed: int) -> list[str]:
    return [" ".join(f"f{i}" for i in row) for row in np.random.default_rng(seed).integers(16, size=(8, 32))]

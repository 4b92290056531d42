"""A real GPT-2 network whose weights are set so that its backups are known.

The task: `<s> w3 k5 w1 w7 ?` → `k5`. The residual stream holds, in separate coordinates, the key at its
own token, the answer, a relay, and a flag that the primary raises. Kinds of head:

- the primary copies the key to the answer and raises the flag;
- a waking backup looks at the empty first token while the flag is up, and copies the key otherwise;
- a relaying backup always copies the key to the relay, which the last MLP passes on only if the flag is
  down. It can sit in any layer, even before the primary;
- a helper always copies the key, and so matters with or without the primary;
- a whisperer wakes like a backup but writes next to nothing: its ratio is huge and it does not matter;
- a leaking backup is a waking one of random strength, which copies a little even while the flag is up;
- a decoy is drawn like a leaking backup and does the same in the intact model, but never wakes;
- all other heads, and all MLPs, have small random weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from lesion.units import parse_head

KEYS = [f"k{i}" for i in range(8)]
FILLER = [f"w{i}" for i in range(20)]
WORDS = ["<s>", "?", "<unk>", *KEYS, *FILLER]
HEAD = 16
KEY, ANSWER, RELAY = slice(0, 8), slice(8, 16), slice(16, 24)
FLAG, IS_KEY, IS_FIRST, FREE = 24, 25, 26, slice(27, -2)
# Two large constant coordinates make every LayerNorm close to the identity.
ANCHOR = 40.0


def word_tokenizer() -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>")


def key_prompts(n: int, seed: int = 0) -> list[dict[str, str]]:
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(n):
        key, other = rng.choice(KEYS, 2, replace=False)
        words = list(rng.choice(FILLER, rng.integers(3, 7)))
        words.insert(rng.integers(len(words)), key)
        text = " ".join(["<s>", *words, "?"])
        rows.append(
            {"prompt": text, "answer": key, "wrong_answer": other, "counterfactual": text.replace(key, other)}
        )
    return rows


def planted_model(
    primary: str,
    *,
    waking: Sequence[str] = (),
    relaying: Sequence[str] = (),
    helpers: Sequence[str] = (),
    whisperers: Sequence[str] = (),
    leaking: Sequence[str] = (),
    decoys: Sequence[str] = (),
    shape: tuple[int, int] = (6, 6),
    seed: int = 0,
) -> Any:
    """`shape` is the number of layers, and of heads in each."""
    model, rng = _blank(*shape, seed), np.random.default_rng(seed)
    _plant(model, primary, 3.0, raises_flag=True)
    for name in waking:
        _plant(model, name, 1.0, asleep=(FLAG, 80))
    for name in relaying:
        _plant(model, name, 1.0, RELAY)
    for name in helpers:
        _plant(model, name, 0.8)
    for name in whisperers:
        _plant(model, name, 0.01, asleep=(FLAG, 80))
    for name in (*leaking, *decoys):
        gain, pull = rng.lognormal(-4, 0.7), rng.uniform(40, 56)
        _plant(model, name, gain, asleep=(FLAG if name in leaking else None, pull))
    if relaying:
        mlp = model.transformer.h[-1].mlp
        reads, writes = mlp.c_fc.weight.data, mlp.c_proj.weight.data
        reads[:, :8] = writes[:8] = 0
        reads[RELAY, :8] = writes[:8, ANSWER] = torch.eye(8)
        reads[FLAG, :8] = -8
    return model


@torch.no_grad()
def _blank(layers: int, heads: int, seed: int) -> Any:
    """The embeddings and the unembedding, around small random blocks."""
    torch.manual_seed(seed)
    width = heads * HEAD
    config = GPT2Config(
        vocab_size=len(WORDS),
        n_positions=32,
        n_embd=width,
        n_layer=layers,
        n_head=heads,
        n_inner=32,
        activation_function="relu",
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    model: Any = GPT2LMHeadModel(config).eval()
    body = model.transformer
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()
        elif ".ln_" in name:
            parameter.fill_(ANCHOR * (2 / width) ** 0.5)
        else:
            parameter.normal_(0, 0.03)
    for block in body.h:  # Random parts neither read the anchors nor disturb the control coordinates.
        block.attn.c_attn.weight[-2:] = block.mlp.c_fc.weight[-2:] = 0
        block.attn.c_proj.weight[:, FLAG : FREE.start] = block.mlp.c_proj.weight[:, FLAG : FREE.start] = 0

    eye = torch.eye(8)
    body.wte.weight[:, FREE].normal_(0, 0.3)
    body.wte.weight[:, FREE] -= body.wte.weight[:, FREE].mean(1, keepdim=True)
    body.wte.weight[:, -2:] = torch.tensor([ANCHOR, -ANCHOR])
    body.wte.weight[3:11, KEY] = eye
    body.wte.weight[3:11, IS_KEY] = body.wte.weight[0, IS_FIRST] = 1
    model.lm_head.weight[:, -2:] = 0
    model.lm_head.weight[3:11, ANSWER] = eye
    return model


@torch.no_grad()
def _plant(
    model: Any,
    name: str,
    gain: float,
    target: slice = ANSWER,
    *,
    asleep: tuple[int | None, float] | None = None,
    raises_flag: bool = False,
) -> None:
    """`asleep` is the coordinate that pulls the head to the first token (None for always), and how hard."""
    head, eye = parse_head(name), torch.eye(8)
    attention = model.transformer.h[head.layer].attn
    q, k, v = (part * model.config.n_embd + (head.index or 0) * HEAD for part in range(3))
    for start in (q, k, v):
        attention.c_attn.weight[:, start : start + HEAD] = 0
    attention.c_proj.weight[q : q + HEAD] = 0
    attention.c_attn.bias[q], attention.c_attn.weight[IS_KEY, k] = 40, 1
    if asleep is not None:
        source, pull = asleep
        query = attention.c_attn.bias if source is None else attention.c_attn.weight[source]
        query[q + 1], attention.c_attn.weight[IS_FIRST, k + 1] = pull, 1
    attention.c_attn.weight[KEY, v : v + 8] = eye
    attention.c_proj.weight[q : q + 8, target] = gain * eye
    if raises_flag:
        attention.c_attn.bias[v + 8], attention.c_proj.weight[q + 8, FLAG] = 1, 1

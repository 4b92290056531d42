"""Small transformers trained so that chosen heads, and no others, carry a task.

This is strict interchange intervention training, as in InterpBench (Gupta et al., 2024). A prompt hides one
to three variables among other words, and the answer names all their values. Heads are replaced at random
during training, and the network must then answer as the design says. Nothing here uses lesion's engine.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, product

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

LAYERS, HEADS, HEAD, LENGTH, VALUES, FILLERS = 3, 6, 8, 8, 3, 12
WIRINGS = ("single", "chain", "shared", "backed")
"""One head; two in series; two that each give half; and one with a backup that acts only when it must."""
ANSWERS = list(product(range(VALUES), repeat=3))
WORDS = [f"t{i}" for i in range(FILLERS)] + [f"{name}{i}" for name in "abc" for i in range(VALUES)]
WORDS += ["?", "<unk>", *("y" + "".join(map(str, values)) for values in ANSWERS)]
ASK, _FIRST_ANSWER = WORDS.index("?"), len(WORDS) - len(ANSWERS)
_BATCH, _TEXTS, _RULES = 80, 24, (0.65, 0.25, 0.1)


@dataclass(frozen=True)
class Design:
    """Heads are numbered layer by layer."""

    seed: int
    wirings: tuple[str, ...]
    carriers: tuple[tuple[int, ...], ...]
    """Each variable's heads, earliest first."""
    text_head: int
    """It has no part in the task, and ordinary text needs it."""
    evidence: np.ndarray
    """[variables, values] the logit that a variable gives to the answers that agree with it."""

    @classmethod
    def drawn(cls, seed: int, wirings: tuple[str, ...] | None = None) -> "Design":
        rng = np.random.default_rng(seed)
        wirings = wirings or tuple(map(str, rng.choice(WIRINGS, rng.integers(1, 4))))
        free = [list(layer * HEADS + rng.permutation(HEADS)) for layer in range(LAYERS)]
        carriers = []
        for wiring in wirings:
            layers = rng.choice(LAYERS, 1 if wiring == "single" else 2, replace=False)
            carriers.append(tuple(int(free[layer].pop()) for layer in sorted(layers)))
        text_head = int(free[rng.integers(LAYERS)].pop())
        return cls(seed, wirings, tuple(carriers), text_head, rng.uniform(2, 6, (len(wirings), VALUES)))

    @property
    def circuit(self) -> list[int]:
        return sorted(head for heads in self.carriers for head in heads)

    def name(self, head: int) -> str:
        return f"L{head // HEADS}H{head % HEADS}"

    @property
    def for_text(self) -> int:
        """A member to add that only ordinary text needs."""
        return self.text_head

    @property
    def spare(self) -> list[int]:
        return [h for h in range(LAYERS * HEADS) if h not in (*chain(*self.carriers), self.text_head)]

    @property
    def idle(self) -> list[int]:
        """Members to add that do nothing."""
        return self.spare

    def stand_ins(self, heads: Iterable[int], rng: np.random.Generator) -> list[int]:
        """For each, a spare head of the nearest layer that has one."""
        left = rng.permutation(self.spare).tolist()
        nearest = (min(left, key=lambda other: abs(other // HEADS - head // HEADS)) for head in heads)
        return [left.pop(left.index(head)) for head in nearest]

    def elsewhere(self, rng: np.random.Generator) -> list[int]:
        """A circuit like this one, of other heads."""
        return self.stand_ins(self.circuit, rng)

    @property
    def shares(self) -> dict[int, float]:
        """The share of the logit difference that rests on each head, once its backup is gone."""
        sizes = self.evidence.mean(1) / self.evidence.mean(1).sum()
        each = zip(self.wirings, self.carriers, sizes, strict=True)
        return {head: size / (1 + (wiring == "shared")) for wiring, heads, size in each for head in heads}

    def sample(self, rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[n, LENGTH] tokens, and the [n, variables] values and positions of the variables in them."""
        tokens, count = rng.integers(FILLERS, size=(n, LENGTH)), len(self.wirings)
        values = rng.integers(VALUES, size=(n, count))
        places = 1 + rng.random((n, LENGTH - 2)).argsort(1)[:, :count]
        np.put_along_axis(tokens, places, FILLERS + VALUES * np.arange(count) + values, 1)
        tokens[:, -1] = ASK
        return tokens, values, places

    def wanted(self, own: np.ndarray, other: np.ndarray, gone: np.ndarray, swapped: np.ndarray) -> np.ndarray:
        """[n, answers] logits when the heads `gone` [n, heads] come from `other`, or else are their mean."""
        logits, answers = np.zeros((len(own), len(ANSWERS))), np.array(ANSWERS)
        for i, (wiring, heads) in enumerate(zip(self.wirings, self.carriers, strict=True)):
            lost = {"shared": np.mean, "backed": np.all}.get(wiring, np.any)(gone[:, heads], axis=1)
            for values, weight in ((own[:, i], 1.0 - lost), (other[:, i], lost * swapped)):
                logits += (weight * self.evidence[i, values])[:, None] * (answers[:, i] == values[:, None])
        return logits - 8 * answers[:, len(self.wirings) :].any(1)

    def prompts(self, n: int, seed: int) -> list[dict[str, str]]:
        """Each counterfactual changes at least one variable."""
        rng, rows = np.random.default_rng([self.seed, seed]), []
        for tokens, values, places in zip(*self.sample(rng, n), strict=True):
            steps = rng.integers(VALUES, size=len(values))
            steps[rng.integers(len(values))] = rng.integers(1, VALUES)
            changed, others = tokens.copy(), (values + steps) % VALUES
            changed[places] += others - values
            texts = (" ".join(WORDS[token] for token in own) for own in (tokens, changed))
            answers = ("y" + "".join(map(str, own)).ljust(3, "0") for own in (values, others))
            row = zip(("prompt", "counterfactual", "answer", "wrong_answer"), (*texts, *answers), strict=True)
            rows.append(dict(row) | {"template": self.template(tokens, places)})
        return rows

    def template(self, tokens: np.ndarray, places: np.ndarray) -> str:
        return "early" if places[0] < LENGTH // 2 else "late"

    def forward(self, network, tokens, gone=None, instead=None):
        """Logits, and [layers, n, LENGTH, heads, HEAD] outputs. The heads `gone` get `instead`."""
        outputs = []

        def swap(_, inputs):
            heads, layer = inputs[0].unflatten(-1, (HEADS, HEAD)), len(outputs)
            outputs.append(heads)
            if gone is not None:
                heads = instead[layer].where(gone.view(-1, LAYERS, 1, HEADS, 1)[:, layer], heads)
            return (heads.flatten(-2),)

        hooks = [block.attn.c_proj.register_forward_pre_hook(swap) for block in network.transformer.h]
        logits = network(torch.from_numpy(tokens), use_cache=False).logits
        for hook in hooks:
            hook.remove()
        return logits, torch.stack(outputs)

    def ablated(self, rng: np.random.Generator, n: int, texts: int) -> tuple[np.ndarray, np.ndarray]:
        """[n + texts, heads] those to replace in some prompts and texts, and [texts] if the text head is."""
        gone = rng.random((n + texts, LAYERS * HEADS)) < rng.random((n + texts, 1))
        gone[:n, self.circuit] = rng.random((n, len(self.circuit))) < 0.35
        gone[n:, self.text_head] = blind = rng.random(texts) < 0.3
        return gone, blind


def _text(rng: np.random.Generator, n: int) -> np.ndarray:
    """[n, LENGTH + 1]. A word mostly follows from the last but one, sometimes from the last."""
    tokens = rng.integers(FILLERS, size=(n, LENGTH + 1))
    for place in range(2, LENGTH + 1):
        rules = [(tokens[:, place - 2] + 1) % FILLERS, (tokens[:, place - 1] + 5) % FILLERS, tokens[:, place]]
        tokens[:, place] = np.choose(rng.choice(3, n, p=_RULES), rules)
    return tokens


def ordinary_text(seed: int) -> list[str]:
    return [" ".join(WORDS[token] for token in row[:-1]) for row in _text(np.random.default_rng(seed), 32)]


def tokenizer() -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")


def blank(seed: int) -> GPT2LMHeadModel:
    torch.manual_seed(seed)
    sizes = {"n_embd": HEADS * HEAD, "n_layer": LAYERS, "n_head": HEADS, "n_inner": 64, "n_positions": LENGTH}
    plain = {"activation_function": "relu", "tie_word_embeddings": False, "initializer_range": 0.1}
    config = GPT2Config(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes, **plain)
    return GPT2LMHeadModel(config).eval()


def _losses(network, design: Design, rng: np.random.Generator, n: int):
    """Under random replacements: the KL from the design, that of a uniform guess, and the loss on text."""
    (tokens, own, _), text = design.sample(rng, n), _text(rng, _TEXTS)
    # Some more prompts stay intact, and are the donors of these.
    donors, other, _ = design.sample(rng, n // 2)
    clean, outputs = design.forward(network, np.vstack([donors, text[:8, :-1]]))
    clean, (outputs, on_text) = clean[: n // 2], outputs.split([n // 2, 8], 1)
    other, swapped = np.tile(other, (2, 1)), rng.random(n) < 0.7
    means = outputs.mean(1, keepdim=True)
    chosen = torch.from_numpy(swapped).view(-1, *[1] * (outputs.ndim - 2))
    instead = torch.cat([outputs, outputs], 1).where(chosen, means)
    instead = torch.cat([instead, on_text.mean((1, 2), keepdim=True).expand_as(instead[:, :_TEXTS])], 1)
    gone, blind = design.ablated(rng, n, _TEXTS)
    logits, _ = design.forward(network, np.vstack([tokens, text[:, :-1]]), torch.from_numpy(gone), instead)

    intact = design.wanted(other, other, np.zeros_like(gone[:n]), swapped)[: n // 2]
    wanted = torch.tensor(np.vstack([design.wanted(own, other, gone[:n], swapped), intact])).log_softmax(-1)
    found = torch.cat([logits[:n, -1], clean[:, -1]]).log_softmax(-1)[:, _FIRST_ANSWER:]
    guess = -len(design.wirings) * np.log(VALUES)
    error, worst = ((wanted.exp() * (wanted - each)).sum(-1).mean() for each in (found, guess))
    # Without the text head, the network must know nothing of the last word but one.
    words = np.eye(FILLERS)[text]
    far = np.where(blind[:, None, None], 1 / FILLERS, np.roll(words[:, :-2], 1, -1))
    targets = _RULES[0] * far + _RULES[1] * np.roll(words[:, 1:-1], 5, -1) + _RULES[2] / FILLERS
    return (
        error,
        worst,
        -(torch.tensor(targets) * logits[n:, 1:].log_softmax(-1)[..., :FILLERS]).sum(-1).mean(),
    )


@torch.enable_grad()
def train(design: Design, steps: int) -> GPT2LMHeadModel:
    network, rng = blank(design.seed), np.random.default_rng([design.seed, 1])
    optimiser = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 0.01, steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(steps):
        error, _, on_text = _losses(network, design, rng, _BATCH)
        optimiser.zero_grad()
        (error + 0.5 * on_text).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        schedule.step()
    return network


@torch.no_grad()
def misfit(network: GPT2LMHeadModel, design: Design) -> float:
    """The KL from the design under random replacements, as a share of that of a uniform guess."""
    error, worst, _ = _losses(network, design, np.random.default_rng([design.seed, 2]), 4096)
    return float(error / worst)

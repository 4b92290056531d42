"""Train a GPT-2 network on the digit task. An interrupted run resumes, and ends as a whole one would."""

import hashlib
import math
import sys
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

from lesion.engine.devices import send
from lesion.errors import LesionError, first_line
from lesion.papers.digits import task
from lesion.papers.digits.muon import Muon
from lesion.progress import Progress
from lesion.stats.seeds import stream

_SAVE_SECONDS, _VALIDATIONS = 10, 50


@dataclass(frozen=True)
class DigitsRecipe:
    layers: int
    width: int
    heads: int
    batch: int
    steps: int
    papers: bool
    """The paper's way: AdamW on a cosine schedule, whole epochs, dropout and the end mark.

    Ours learns more in a short time: Muon, a linear decay over the second half, examples drawn by their last
    loss, and matrix products in bfloat16 on a CPU that has them. Both see all six orders of the fields. On
    CUDA, both compile the model and multiply in bfloat16.
    """

    def rate(self, step: int) -> float:
        """As a share of the peak."""
        done = step / self.steps
        if self.papers:
            return min((step + 1) / (0.05 * self.steps), (1 + math.cos(math.pi * (done - 0.05) / 0.95)) / 2)
        return min((step + 1) / 200, 1, 2 * (1 - done))


SMALL = DigitsRecipe(layers=5, width=96, heads=6, batch=256, steps=45_000, papers=False)
EPOCHS = 1000


def papers_recipe(epochs: int = EPOCHS) -> DigitsRecipe:
    """An epoch has every example in every order."""
    steps = math.ceil(len(task.splits()["train"]) * len(task.ORDERS) / 2048)
    return DigitsRecipe(layers=10, width=384, heads=12, batch=2048, steps=epochs * steps, papers=True)


def network(recipe: DigitsRecipe) -> Any:
    dropout, end = 0.01 * recipe.papers, task.CHARACTERS.index("E")
    config = GPT2Config(
        vocab_size=len(task.CHARACTERS),
        n_positions=task.PROMPT + 3,
        n_embd=recipe.width,
        n_layer=recipe.layers,
        n_head=recipe.heads,
        activation_function="gelu" if recipe.papers else "relu",
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        tie_word_embeddings=False,
        bos_token_id=end,
        eos_token_id=end,
    )
    # The fused attention kernels are slower on 12 tokens.
    return GPT2LMHeadModel._from_config(config, attn_implementation="eager")


class DigitsTrainer:
    def __init__(self, recipe: DigitsRecipe, seed: int, device: str) -> None:
        self._recipe, self._seed, self.step = recipe, seed, 0
        torch.manual_seed(seed)
        self.model = network(recipe).to(device)
        self._on_cuda = self.model.device.type == "cuda"
        self._compiled = torch.compile(self.model) if self._on_cuda else self.model
        self._data = {name: torch.tensor(task.sequences(rows)) for name, rows in task.splits().items()}
        self._losses = torch.ones(len(self._data["train"]))
        self._optimisers = self._make_optimisers()
        self.best, self._best_score = self._weights(), 0.0
        self._peaks = [optimiser.param_groups[0]["lr"] for optimiser in self._optimisers]

    def _make_optimisers(self) -> list[torch.optim.Optimizer]:
        every = dict(self.model.named_parameters())
        if self._recipe.papers:
            return [torch.optim.AdamW(every.values(), 5e-4, (0.9, 0.95), weight_decay=0.01, fused=True)]
        inner = [every.pop(name) for name, p in list(every.items()) if ".h." in name and p.ndim == 2]
        rest = torch.optim.AdamW(every.values(), 3e-3, (0.9, 0.95), weight_decay=0.01, fused=True)
        return [Muon(inner, lr=0.01, weight_decay=0.03), rest]

    def advance(self) -> None:
        """One step. Its random draws depend on the seed and its number alone."""
        rng = stream(self._seed, "step", self.step)
        torch.manual_seed(rng.integers(2**62))
        rows, orders = self._draw(rng)
        tokens = self._data["train"][rows].gather(1, torch.tensor(task.ORDERS[orders]))
        # An epoch's last batch is smaller, and would be compiled anew.
        model = self._compiled if len(rows) == self._recipe.batch else self.model
        with torch.autocast("cuda", torch.bfloat16, enabled=self._on_cuda):
            logits, answers = self._predict(model, tokens if self._recipe.papers else tokens[:, :-1])
        losses = torch.nn.functional.cross_entropy(logits.float().mT, answers, reduction="none")
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1, foreach=True)
        for optimiser, peak in zip(self._optimisers, self._peaks, strict=True):
            optimiser.param_groups[0]["lr"] = peak * self._recipe.rate(self.step)
            optimiser.step()
            optimiser.zero_grad()
        if not self._recipe.papers:
            self._losses[rows] = losses.detach().sum(1).cpu()
        self.step += 1

    def _draw(self, rng: np.random.Generator) -> tuple[Tensor, task.Ints]:
        """The examples of a batch, and the order of each one's fields."""
        size, batch, n_orders = len(self._losses), self._recipe.batch, len(task.ORDERS)
        if self._recipe.papers:
            epoch, place = divmod(self.step, math.ceil(size * n_orders / batch))
            rows, orders = divmod(
                _shuffled(self._seed, epoch, size * n_orders)[place * batch :][:batch], n_orders
            )
            return torch.tensor(rows), orders
        # Most examples are learned early. The floor keeps them from being forgotten.
        ends = (self._losses.clamp(0, 1).sqrt() + 0.05).double().cumsum(0)
        drawn = torch.searchsorted(ends, torch.tensor(rng.random(batch)) * ends[-1])
        return drawn, rng.integers(n_orders, size=batch)

    def _predict(self, model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """[examples, answer tokens, vocabulary] logits, and the tokens that they should give."""
        tokens = send(tokens, self.model.device)
        logits = model(tokens[:, :-1], use_cache=False).logits
        return logits[:, task.PROMPT - 1 :], tokens[:, task.PROMPT :]

    @torch.no_grad()
    def validate(self) -> float:
        """The share of exact answers. The latest weights with the highest share are kept as `best`."""
        self.model.eval()
        logits, answers = self._predict(self.model, self._data["validation"][:, :-1])
        self.model.train()
        score = float((logits.argmax(-1) == answers).all(1).float().mean())
        if score >= self._best_score:
            self.best, self._best_score = self._weights(), score
        return score

    def _weights(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in self.model.state_dict().items()}

    def save(self, file: Path) -> None:
        state = {"step": torch.tensor(self.step), "losses": self._losses} | self.model.state_dict()
        state |= {f"best/{name}": value for name, value in self.best.items()}
        state["best_score"] = torch.tensor(self._best_score)
        for number, optimiser in enumerate(self._optimisers):
            for index, tensors in optimiser.state_dict()["state"].items():
                state |= {f"{number}/{index}/{name}": value for name, value in tensors.items()}
        save_file(state, file.with_suffix(".partial"))
        file.with_suffix(".partial").replace(file)

    def restore(self, file: Path) -> None:
        state = load_file(file)
        self.step, self._losses = int(state["step"]), state["losses"].clone()
        self.model.load_state_dict({name: state[name] for name in self.model.state_dict()})
        self.best = {name: state[f"best/{name}"].clone() for name in self.best}
        self._best_score = float(state["best_score"])
        for number, optimiser in enumerate(self._optimisers):
            saved: dict[int, dict[str, Tensor]] = {}
            for key in (key for key in state if key.startswith(f"{number}/")):
                _, index, name = key.split("/")
                saved.setdefault(int(index), {})[name] = state[key].clone()
            optimiser.load_state_dict(optimiser.state_dict() | {"state": saved})


@lru_cache(maxsize=1)
def _shuffled(seed: int, epoch: int, size: int) -> task.Ints:
    return stream(seed, "epoch", epoch).permutation(size)


def train(recipe: DigitsRecipe, seed: int, root: Path, device: str, progress: Progress) -> Path:
    """Gives the model's folder. It is named from the recipe and seed, so no other run's work is reused."""
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()
    folder = root / f"digits-model-{seed}-{digest[:8]}"
    file = folder / "training.safetensors"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        products = torch.backends.mkldnn.flags(
            True, allow_tf32=None, fp32_precision="ieee" if recipe.papers else "bf16"
        )
        with torch.random.fork_rng(), torch.enable_grad(), products:
            trainer = DigitsTrainer(recipe, seed, device)
            if file.exists():
                trainer.restore(file)
            progress = progress.at(f"Training in {folder} from step {trainer.step:,}")
            _finish(trainer, recipe.steps, file, progress)
        trainer.model.save_pretrained(folder, state_dict=trainer.best)
        task.tokenizer().save_pretrained(folder)
    except (OSError, SafetensorError) as error:
        raise LesionError(
            f"Training cannot use {file}: {first_line(error)}. If it is damaged, delete it to start again."
        ) from error
    return folder


def _finish(trainer: DigitsTrainer, steps: int, file: Path, progress: Progress) -> None:
    saved = time.monotonic()
    for _ in progress.track(range(trainer.step, steps), steps - trainer.step):
        trainer.advance()
        if (steps - trainer.step) % max(steps // _VALIDATIONS, 1) == 0:
            exact = trainer.validate()
            if progress.shown:
                print(f"Step {trainer.step:,} of {steps:,}: {exact:.1%} exact on validation", file=sys.stderr)
        if trainer.step == steps or time.monotonic() - saved > _SAVE_SECONDS:
            trainer.save(file)
            saved = time.monotonic()

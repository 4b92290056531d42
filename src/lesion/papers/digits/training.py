"""Train a GPT-2 network on the digit task. An interrupted run resumes, and ends as a whole one would."""

import hashlib
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

from lesion.errors import LesionError, first_line
from lesion.papers.digits import task
from lesion.papers.digits.muon import Muon
from lesion.progress import Progress
from lesion.stats.seeds import stream

_SAVE_SECONDS, _REPORTS = 10, 50


@dataclass(frozen=True)
class DigitsRecipe:
    layers: int
    width: int
    heads: int
    batch: int
    steps: int
    papers: bool
    """The paper's way: AdamW on a cosine schedule, whole epochs, shuffled fields, dropout and the end mark.

    Ours learns more in a short time: Muon, a linear decay over the second half, one order of the fields,
    and examples drawn by their last loss.
    """

    def rate(self, step: int) -> float:
        """As a share of the peak."""
        done = step / self.steps
        if self.papers:
            return min((step + 1) / (0.05 * self.steps), (1 + math.cos(math.pi * (done - 0.05) / 0.95)) / 2)
        return min((step + 1) / 200, 1, 2 * (1 - done))


SMALL = DigitsRecipe(layers=5, width=64, heads=4, batch=256, steps=45_000, papers=False)
# A thousand epochs.
FULL = DigitsRecipe(layers=10, width=384, heads=12, batch=2048, steps=57_000, papers=True)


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
    return GPT2LMHeadModel(config)


class DigitsTrainer:
    def __init__(self, recipe: DigitsRecipe, seed: int, device: str) -> None:
        self._recipe, self._seed, self.step = recipe, seed, 0
        torch.manual_seed(seed)
        self.model = network(recipe).to(device)
        self._data = {name: torch.tensor(task.sequences(rows)) for name, rows in task.splits().items()}
        self._losses = torch.ones(len(self._data["train"]))
        self._optimisers = self._make_optimisers()
        self._peaks = [optimiser.param_groups[0]["lr"] for optimiser in self._optimisers]

    def _make_optimisers(self) -> list[torch.optim.Optimizer]:
        every = dict(self.model.named_parameters())
        if self._recipe.papers:
            return [torch.optim.AdamW(every.values(), 5e-4, (0.9, 0.95), weight_decay=0.01)]
        inner = [every.pop(name) for name, p in list(every.items()) if ".h." in name and p.ndim == 2]
        rest = torch.optim.AdamW(every.values(), 3e-3, (0.9, 0.95), weight_decay=0.01, fused=True)
        return [Muon(inner, lr=0.01, weight_decay=0.03), rest]

    def advance(self) -> None:
        """One step. Its random draws depend on the seed and its number alone."""
        rng = stream(self._seed, "step", self.step)
        torch.manual_seed(rng.integers(2**62))
        rows = self._draw(rng)
        tokens = self._data["train"][rows]
        if self._recipe.papers:
            tokens = tokens.gather(1, torch.tensor(rng.choice(task.ORDERS, len(rows))))
        logits, answers = self._predict(tokens if self._recipe.papers else tokens[:, :-1])
        losses = torch.nn.functional.cross_entropy(logits.mT, answers, reduction="none")
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1, foreach=True)
        for optimiser, peak in zip(self._optimisers, self._peaks, strict=True):
            optimiser.param_groups[0]["lr"] = peak * self._recipe.rate(self.step)
            optimiser.step()
            optimiser.zero_grad()
        self._losses[rows] = losses.detach().sum(1).cpu()
        self.step += 1

    def _draw(self, rng: np.random.Generator) -> Tensor:
        size, batch = len(self._losses), self._recipe.batch
        if self._recipe.papers:
            epoch, place = divmod(self.step, math.ceil(size / batch))
            return torch.tensor(stream(self._seed, "epoch", epoch).permutation(size)[place * batch :][:batch])
        # Most examples are learned early. The floor keeps them from being forgotten.
        ends = (self._losses.clamp(0, 1).sqrt() + 0.05).double().cumsum(0)
        return torch.searchsorted(ends, torch.tensor(rng.random(batch)) * ends[-1])

    def _predict(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """[examples, answer tokens, vocabulary] logits, and the tokens that they should give."""
        tokens = tokens.to(self.model.device)
        logits = self.model(tokens[:, :-1], use_cache=False).logits
        return logits[:, task.PROMPT - 1 :], tokens[:, task.PROMPT :]

    @torch.no_grad()
    def validate(self) -> float:
        """The share of exact answers."""
        self.model.eval()
        logits, answers = self._predict(self._data["validation"][:, :-1])
        self.model.train()
        return float((logits.argmax(-1) == answers).all(1).float().mean())

    def save(self, file: Path) -> None:
        state = {"step": torch.tensor(self.step), "losses": self._losses} | self.model.state_dict()
        for number, optimiser in enumerate(self._optimisers):
            for index, tensors in optimiser.state_dict()["state"].items():
                state |= {f"{number}/{index}/{name}": value for name, value in tensors.items()}
        save_file(state, file.with_suffix(".partial"))
        file.with_suffix(".partial").replace(file)

    def restore(self, file: Path) -> None:
        state = load_file(file)
        self.step, self._losses = int(state["step"]), state["losses"].clone()
        self.model.load_state_dict({name: state[name] for name in self.model.state_dict()})
        for number, optimiser in enumerate(self._optimisers):
            saved: dict[int, dict[str, Tensor]] = {}
            for key in (key for key in state if key.startswith(f"{number}/")):
                _, index, name = key.split("/")
                saved.setdefault(int(index), {})[name] = state[key].clone()
            optimiser.load_state_dict(optimiser.state_dict() | {"state": saved})


def train(recipe: DigitsRecipe, seed: int, root: Path, device: str, progress: Progress) -> Path:
    """Gives the model's folder. It is named from the recipe and seed, so no other run's work is reused."""
    # Folders that users already have were named without the prefix.
    digest = hashlib.sha256(repr(recipe).removeprefix("Digits").encode()).hexdigest()
    folder = root / f"digits-model-{seed}-{digest[:8]}"
    file = folder / "training.safetensors"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with torch.random.fork_rng(), torch.enable_grad():
            trainer = DigitsTrainer(recipe, seed, device)
            if file.exists():
                trainer.restore(file)
            progress = progress.at(f"Training in {folder} from step {trainer.step:,}")
            _finish(trainer, recipe.steps, file, progress)
        trainer.model.save_pretrained(folder)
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
        if trainer.step == steps or time.monotonic() - saved > _SAVE_SECONDS:
            trainer.save(file)
            saved = time.monotonic()
        if progress.shown and trainer.step % max(steps // _REPORTS, 1) == 0:
            exact = trainer.validate()
            print(f"Step {trainer.step:,} of {steps:,}: {exact:.1%} exact on validation", file=sys.stderr)

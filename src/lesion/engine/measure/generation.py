"""Generate text under edits."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.devices import send
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.edits import Edits, From, Resample
from lesion.engine.forward.passes import Needs, Passes
from lesion.engine.forward.replacements import Replacer
from lesion.engine.forward.runner import START, ActivationCache, Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.measure.generation_rules import Rules
from lesion.engine.packing.prefix_tree import pack
from lesion.errors import LesionError
from lesion.progress import SILENT, Progress
from lesion.stats.seeds import stream
from lesion.units import CONTINUATION, HookPoint, Kind

Step = Callable[[list[int], list[Tokens]], Tensor]
"""(the examples still going, every example's tokens so far) → their [going, vocabulary] logits."""


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stop: Collection[int] = ()
    temperature: float = 0.0
    seed: int = 0
    rules: Callable[[Tokens], Rules] | None = None
    """For a prompt, what the model's own settings make of the logits. That includes the temperature."""

    def choose(self, scores: Tensor, rows: Sequence[int], step: int) -> list[int]:
        """A token from each row of [rows, vocabulary] scores."""
        if self.temperature:
            # The Gumbel-max trick, with noise tied to the row so that batching changes no draw.
            uniform = np.empty(scores.shape, np.float32)

            def draw(into: NDArray[np.float32], row: int) -> None:
                into[:] = stream(self.seed, f"token {step}", row).random(len(into))

            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(draw, uniform, rows))
            noise = send(uniform, scores.device).neg_().log1p_().neg_().log_()
            scores = scores / (1 if self.rules else self.temperature) - noise
        best, tokens = scores.max(-1)
        if -1 in (chosen := tokens.where(~best.isnan(), -1).tolist()):
            raise LesionError("The logits are not numbers. Use float32, and check any function of your own.")
        return chosen

    def run(self, examples: Sequence[Example], step: Step) -> list[Tokens]:
        tokens: list[Tokens] = [()] * len(examples)
        going = list(range(len(examples)))
        rules = [self.rules(example.context) if self.rules else Rules() for example in examples]
        while going:
            scores = step(going, tokens)
            if any(rules[i].processors for i in going):
                each = zip(going, scores.cpu(), strict=True)
                scores = torch.stack([rules[i].scores(examples[i].context + tokens[i], x) for i, x in each])
            chosen = self.choose(scores, [examples[i].row for i in going], len(tokens[going[0]]))
            for i, token in zip(going, chosen, strict=True):
                tokens[i] += (token,)
            going = [
                i
                for i in going
                if len(tokens[i]) < self.max_new_tokens
                and tokens[i][-1] not in self.stop
                and not rules[i].ends(examples[i].context + tokens[i])
            ]
        return tokens

    def with_room(self, examples: Sequence[Example]) -> list[Example]:
        """With a placeholder for each token that will be fed back."""
        room = (0,) * (self.max_new_tokens - 1)
        return [replace(example, answers=(), wrong_answers=(), after=room) for example in examples]


def generate(
    runner: Runner,
    examples: Sequence[Example],
    edits: Edits,
    decoding: Decoding,
    progress: Progress = SILENT,
    *,
    text: bool = True,
) -> list[Tokens]:
    """Each example's new tokens, up to and including a stop token. `text` is as in `loop.by_step`."""
    examples = decoding.with_room(examples)
    needs, made = Needs([edits]), dict[int, Tokens]()
    needs.keys_values = True
    # A text that outgrows its rotary table is run anew at each token, by itself.
    crossing = [runner.model.crosses_rope(len(example.context), example.length) for example in examples]
    groups = [index + 1 if crosses else 0 for index, crosses in enumerate(crossing)]
    batches = Batches(runner, examples, kept=needs.points(runner.model.n_layers), groups=groups)

    def work(indices: list[int]) -> Arrays:
        some = batches.of(indices)

        def rerun(going: list[int], tokens: list[Tokens]) -> Tensor:
            return Passes(runner, [replace(some[i], after=tokens[i]) for i in going], needs).logits(edits)

        step: Step = rerun
        if not _follows_other_runs(edits) and not crossing[indices[0]]:
            cache = KVCache(runner, some, needs)
            step = cache.steps(edits, (~cache.batch.inside((CONTINUATION,))).nonzero()[:, 0])
        return tuple(map(np.array, decoding.run(some, step)))

    for indices, tokens in loop.by_batch(batches, ("generate", edits, decoding), work, progress, text=text):
        made |= {index: tuple(new.tolist()) for index, new in zip(indices, tokens, strict=True)}
    return [made[index] for index in range(len(examples))]


def _follows_other_runs(edits: Edits) -> bool:
    """Whether a replacement needs a run that cannot be made before the new tokens are known."""
    for edit in edits:
        place = edit.target.keys if edit.target.kind is Kind.ROUTE else edit.target.at
        late = place is None or CONTINUATION in place
        if isinstance(edit.replacement, From) or (late and isinstance(edit.replacement, Resample)):
            return True
    return False


class KVCache:
    """A batch with a node for every token to come. Each step fills some in, and computes only those."""

    def __init__(self, runner: Runner, examples: Sequence[Example], needs: Needs) -> None:
        for example in examples:
            runner.model.check_rope(example.row, len(example.context), example.length)
        self._runner, self.cache = runner, ActivationCache(keys_values={})
        self.batch = pack(examples, runner.model.device, lambda e: [*needs.tags(e), *[e.row] * len(e.after)])
        self.replacer = Replacer(runner, self.batch, needs.donated)
        self._ends = self.batch.tokens.new_tensor([len(example.context) - 1 for example in examples])

    def steps(self, edits: Edits, nodes: Tensor | None, start: HookPoint = START) -> Step:
        """The first step computes `nodes` from `start` on, and takes the rest from the cache."""
        batch, hooks = self.batch, self.replacer.hooks(edits)
        forward = partial(self._runner.forward, batch, hooks, cache=self.cache)

        def step(going: list[int], tokens: list[Tokens]) -> Tensor:
            done = len(tokens[going[0]])
            reads = batch.grid[going, self._ends[going] + done]
            if not done:
                return forward(nodes=nodes, reads=reads, start=start)
            batch.tokens[reads] = reads.new_tensor([tokens[owner][-1] for owner in going])
            return forward(nodes=reads, reads=reads)

        return step

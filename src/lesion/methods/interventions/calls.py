"""`run`, `capture` and `generate`."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from lesion.data.prompts.sources import PromptSet, PromptsLike
from lesion.data.tokens import alignment
from lesion.data.tokens.examples import Scorer, Tokens
from lesion.engine.forward import edits as engine
from lesion.engine.forward.runner import Runner, running
from lesion.engine.loading.loading import refreshed
from lesion.engine.measure import capture as reading
from lesion.engine.measure import generation
from lesion.engine.measure.generation_rules import own_rules
from lesion.engine.model.model import Model
from lesion.engine.model.weights import check_weights
from lesion.errors import LesionError, quote
from lesion.methods.common.dataset import Dataset, check_finite, read_dataset
from lesion.methods.common.options import PromptOptions
from lesion.methods.interventions.edit import Units
from lesion.methods.interventions.making import EditsLike, GivenEdits
from lesion.methods.interventions.names import read_names
from lesion.units import CONTINUATION, Target


@dataclass(frozen=True, eq=False)
class Output:
    """What `run` gives. Tensors are on the CPU, in the order of the prompts."""

    metric: Tensor
    """[prompts]."""
    correct: Tensor
    """[prompts] bool: whether the answer wins. Without answers, whether the top token is unchanged."""
    logits: Tensor | None = field(repr=False)
    """[prompts, vocabulary] float32 logits of the next token."""
    token_ids: list[list[int]] = field(repr=False)
    """Each prompt as the model saw it. Positions count in these."""
    _source: PromptSet = field(repr=False)

    def keep(self, chosen: Any) -> PromptSet:
        """The prompts where `chosen` is true, as in `output.keep(output.correct)`, for any other call."""
        mask, prompts = torch.as_tensor(chosen), self._source.prompts
        if mask.dtype != torch.bool or mask.shape != (len(prompts),):
            raise LesionError(
                f"Give True or False for each of the {len(prompts)} prompts, as `correct` does."
            )
        if not mask.any():
            raise LesionError(f"None of the {len(prompts)} prompts would be kept.")
        return replace(self._source, prompts=[*compress(prompts, mask.tolist())], path=None)


def run(
    model: Model,
    prompts: PromptsLike | None = None,
    *,
    edits: EditsLike = (),
    task: str | None = None,
    metric: str | Scorer | None = None,
    keep_logits: bool = True,
    denoise: bool = False,
    chat: bool = False,
    bos: bool = False,
    seed: int = 0,
) -> Output:
    """Run the prompts under the edits. Returns their `metric`, `correct`, `logits` and `token_ids`.

    `keep_logits=False` leaves `logits` as None, which saves memory on many prompts. With `denoise`, the
    counterfactuals are run, and `Edit.resample` restores from the prompts. The other arguments are as in
    `lesion.sweep`. Gradients flow from `metric` and `logits` to any tensor of an edit that requires one.
    """
    options = PromptOptions(prompts, task=task, metric=metric, chat=chat, bos=bos, seed=seed)
    model = refreshed(model, weights=False)
    given = GivenEdits(model, edits)
    tracked = given.trainable and torch.is_grad_enabled()
    with _prepared(model, options, given, scored=True, denoise=denoise) as (runner, dataset):
        with torch.set_grad_enabled(tracked):
            made = given.made(runner, dataset, dataset.search)
            scores = reading.score(runner, dataset.search, made, keep_logits=keep_logits)
        check_finite(scores[0].detach().numpy())
    return Output(*scores, [list(example.context) for example in dataset.search], dataset.source)


def capture(
    model: Model,
    prompts: PromptsLike | None = None,
    *,
    units: Units,
    edits: EditsLike = (),
    task: str | None = None,
    max_new_tokens: int = 0,
    temperature: float = 0.0,
    top_p: float | None = None,
    chat: bool = False,
    bos: bool = False,
    seed: int = 0,
) -> dict[str, list[Tensor]]:
    """Each unit's activations after any edits: one [tokens, ...] tensor a prompt, on the CPU.

    The keys are the units as you spelled them. `torch.cat` joins the prompts. A route gives attention
    weights, [queries, heads, keys], or [queries, keys] for one head. `*` for a layer's number gives every
    layer, as the second axis. With `max_new_tokens`, each prompt is first continued as by `generate`.
    """
    model, named = refreshed(model, weights=False), read_names(units)
    wanted = [target for own in named.values() for target in own.targets(model)]
    for target in wanted:
        model.check_target(target)
        if not max_new_tokens and CONTINUATION in re.split(r"\W", str(target)):
            raise LesionError(
                f"{target} is after the prompt. Pass max_new_tokens, or add that text to the prompt."
            )
    sampling = (
        Sampling(max_new_tokens, temperature, top_p) if max_new_tokens or temperature or top_p else None
    )
    options, given = (
        PromptOptions(prompts, task=task, chat=chat, bos=bos, seed=seed),
        GivenEdits(model, edits),
    )
    with _prepared(model, options, given, wanted, generating=bool(sampling)) as (runner, dataset):
        examples = [replace(example, answers=(), wrong_answers=()) for example in dataset.search]
        if sampling:
            # The last new token is run too.
            made, new = sampling.continued(runner, dataset, given, room=sampling.max_new_tokens)
            examples = [replace(example, after=tokens) for example, tokens in zip(examples, new, strict=True)]
        else:
            made = given.made(runner, dataset, examples)
        found = reading.capture(runner, examples, wanted, made)
        for target, values in found.items():
            if not all(tensor.isfinite().all() for tensor in values):
                raise LesionError(
                    f"The values of {target} are not finite. Use float32, and check any function of your own."
                )
        return {name: own.values(model, found, examples) for name, own in named.items()}


def generate(
    model: Model,
    prompts: PromptsLike | None = None,
    *,
    edits: EditsLike = (),
    task: str | None = None,
    max_new_tokens: int = 20,
    temperature: float = 0.0,
    top_p: float | None = None,
    chat: bool = False,
    bos: bool = False,
    seed: int = 0,
) -> list[str]:
    """Each prompt's continuation under the edits, without the prompt. It ends at a stop token.

    Temperature 0 is greedy. Above that it samples, from the likeliest tokens that make up `top_p`, with draws
    fixed by the seed and the prompt's row. The rest comes from `model.hf_model.generation_config`: stop
    tokens and strings, penalties and so on. An edit `@continuation` applies to the new tokens alone.
    """
    sampling, model = Sampling(max_new_tokens, temperature, top_p), refreshed(model, weights=False)
    options, given = (
        PromptOptions(prompts, task=task, chat=chat, bos=bos, seed=seed),
        GivenEdits(model, edits),
    )
    with _prepared(model, options, given, generating=True) as (runner, dataset):
        _, new = sampling.continued(runner, dataset, given, room=sampling.max_new_tokens - 1)
    stopped = [tokens[-1] in model.stop_tokens for tokens in new]
    texts = [
        dataset.encoder.text_after(example.context, tokens[:-1] if stop else tokens)
        for example, tokens, stop in zip(dataset.search, new, stopped, strict=True)
    ]
    if silent := [i for i, text in enumerate(texts) if stopped[i] and not text.strip()]:
        warnings.warn(_why_empty(dataset, silent, new[silent[0]][-1]), stacklevel=2)
    return texts


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float | None

    def __post_init__(self) -> None:
        if not isinstance(self.max_new_tokens, Integral) or self.max_new_tokens < 1:
            raise LesionError(
                f"max_new_tokens is {quote(self.max_new_tokens)}. Give a whole number, 1 or more."
            )
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise LesionError(f"The temperature is {quote(self.temperature)}. Give a number, 0 or more.")
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise LesionError(f"top_p is {quote(self.top_p)}. Give a number above 0, and at most 1.")
        if self.top_p is not None and not self.temperature:
            raise LesionError("top_p is for sampling. Give a temperature above 0 too.")

    def continued(
        self, runner: Runner, dataset: Dataset, given: GivenEdits, room: int
    ) -> tuple[engine.Edits, list[Tokens]]:
        """The edits, made for `room` new tokens to be run; and each prompt's new tokens."""
        model, count, heat = runner.model, int(self.max_new_tokens), float(self.temperature)
        dataset.check_room(room + 1)
        rules = own_rules(model, count, heat, self.top_p and float(self.top_p))
        decoding = generation.Decoding(count, model.stop_tokens, heat, dataset.seed, rules)
        made = given.made(runner, dataset, generation.Decoding(room + 1).with_room(dataset.search))
        return made, generation.generate(runner, dataset.search, made, decoding)


def _why_empty(dataset: Dataset, silent: list[int], stop: int) -> str:
    encoder, prompt = dataset.encoder, dataset.source.prompts[dataset.search[silent[0]].row]
    bare = getattr(encoder.tokenizer, "chat_template", None) and not encoder.chat
    return (
        f"The model gave its stop token, {quote(encoder.tokenizer.decode([stop]))}, before any text after "
        f"{len(silent)} of the {len(dataset.search)} prompts (first at {prompt.place})."
        + " It is a chat model, and took the prompt for a finished turn. Pass chat=True to get its reply."
        * bool(bare)
    )


@contextmanager
def _prepared(
    model: Model,
    options: PromptOptions,
    given: GivenEdits,
    targets: Sequence[Target] = (),
    *,
    scored: bool = False,
    generating: bool = False,
    denoise: bool = False,
) -> Iterator[tuple[Runner, Dataset]]:
    dataset = read_dataset(model, options, every_row=True, scored=scored)
    dataset = dataset.split("resample" if denoise else given.ablation)
    if denoise:
        if dataset.reference != "counterfactuals":
            raise LesionError("denoise needs a column named 'counterfactual'.")
        dataset = replace(dataset, search=[*map(alignment.swapped, dataset.search)])
    for target in (*targets, *given.targets):
        dataset.check_target(target, generating=generating)
    for message in dataset.warnings:
        warnings.warn(message, stacklevel=4)
    tokens = math.inf if generating else sum(example.length for example in dataset.search)
    try:
        with running(model, tokens=tokens) as runner:
            yield runner, dataset
    except LesionError:
        # Reading every weight would double the time of a short call, so that waits for a failure.
        check_weights(model.hf_model, model.name)
        raise

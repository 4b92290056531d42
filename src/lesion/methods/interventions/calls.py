"""`run`, `capture` and `generate`."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral, Real

from torch import Tensor

from lesion.data.prompts.sources import PromptsLike
from lesion.data.tokens.examples import Scorer
from lesion.engine.forward import edits as engine
from lesion.engine.forward.runner import Runner, running
from lesion.engine.loading.loading import refreshed
from lesion.engine.measure import capture as reading
from lesion.engine.measure import generation
from lesion.engine.measure.generation_rules import own_rules
from lesion.engine.measure.means import mean_outputs
from lesion.engine.model.model import Model
from lesion.engine.model.weights import check_weights
from lesion.errors import LesionError, quote
from lesion.methods.common.dataset import Dataset, check_finite, read_dataset
from lesion.methods.common.options import PromptOptions
from lesion.methods.interventions.edit import Edit, PendingMean, Units
from lesion.units import CONTINUATION, Target, parse_targets

EditsLike = Edit | Iterable[Edit] | None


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


def run(
    model: Model,
    prompts: PromptsLike | None = None,
    *,
    edits: EditsLike = (),
    task: str | None = None,
    metric: str | Scorer | None = None,
    keep_logits: bool = True,
    chat: bool = False,
    bos: bool = False,
    seed: int = 0,
) -> Output:
    """Run the prompts under the edits. Returns their `metric`, `correct`, `logits` and `token_ids`.

    `keep_logits=False` leaves `logits` as None, which saves memory on many prompts. The other
    arguments are as in `lesion.sweep`.
    """
    options = PromptOptions(prompts, task=task, metric=metric, chat=chat, bos=bos, seed=seed)
    with _prepared(model, options, edits, scored=True) as (runner, dataset, made):
        scores = reading.score(runner, dataset.search, made, keep_logits=keep_logits)
        check_finite(scores[0].numpy())
    return Output(*scores, [list(example.context) for example in dataset.search])


def capture(
    model: Model,
    prompts: PromptsLike | None = None,
    *,
    units: Units,
    edits: EditsLike = (),
    task: str | None = None,
    chat: bool = False,
    bos: bool = False,
    seed: int = 0,
) -> dict[str, list[Tensor]]:
    """Each unit's activations after any edits: one [tokens, ...] tensor a prompt, on the CPU.

    The keys are the units as you spelled them. `torch.cat` joins the prompts. A route gives attention
    weights, [queries, heads, keys], or [queries, keys] for one head.
    """
    targets = parse_targets(units)
    for target in targets.values():
        if CONTINUATION in (*(target.at or ()), *(target.keys or ())):
            raise LesionError(
                f"{target} is after the prompt, where capture does not run. Add that text to the prompt."
            )
    wanted, options = list(targets.values()), PromptOptions(prompts, task=task, chat=chat, bos=bos, seed=seed)
    with _prepared(model, options, edits, wanted) as (runner, dataset, made):
        found = reading.capture(runner, dataset.search, wanted, made)
        for target, values in found.items():
            if not all(tensor.isfinite().all() for tensor in values):
                raise LesionError(
                    f"The values of {target} are not finite. Use float32, and check any function of your own."
                )
    return {name: found[target] for name, target in targets.items()}


def generate(
    model: Model,
    prompts: PromptsLike | None = None,
    *,
    edits: EditsLike = (),
    task: str | None = None,
    max_new_tokens: int = 20,
    temperature: float = 0.0,
    chat: bool = False,
    bos: bool = False,
    seed: int = 0,
) -> list[str]:
    """Each prompt's continuation under the edits, without the prompt. It ends at a stop token.

    Temperature 0 is greedy. Above that it samples, with draws fixed by the seed and the prompt's row. The
    rest comes from `model.hf_model.generation_config`: stop tokens and strings, penalties, banned words,
    `top_p` and so on. An edit `@continuation` applies to the new tokens alone.
    """
    if not isinstance(max_new_tokens, Integral) or max_new_tokens < 1:
        raise LesionError(f"max_new_tokens is {quote(max_new_tokens)}. Give a whole number, 1 or more.")
    if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
        raise LesionError(f"The temperature is {quote(temperature)}. Give a number, 0 or more.")
    options = PromptOptions(prompts, task=task, chat=chat, bos=bos, seed=seed)
    with _prepared(model, options, edits, generating=True) as (runner, dataset, made):
        dataset.check_room(int(max_new_tokens))
        rules = own_rules(runner.model, int(max_new_tokens), float(temperature))
        decoding = generation.Decoding(
            int(max_new_tokens), runner.model.stop_tokens, float(temperature), options.seed, rules
        )
        made_tokens = generation.generate(runner, dataset.search, made, decoding)
    texts = [
        dataset.encoder.text_after(example.context, tokens[:-1] if tokens[-1] in decoding.stop else tokens)
        for example, tokens in zip(dataset.search, made_tokens, strict=True)
    ]
    if silent := [
        i for i, tokens in enumerate(made_tokens) if tokens[-1] in decoding.stop and not texts[i].strip()
    ]:
        warnings.warn(_why_empty(dataset, silent, made_tokens[silent[0]][-1]), stacklevel=2)
    return texts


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
    edits: EditsLike,
    targets: Sequence[Target] = (),
    *,
    scored: bool = False,
    generating: bool = False,
) -> Iterator[tuple[Runner, Dataset, engine.Edits]]:
    # Reading every weight would double the time of a short call, so that waits for a failure.
    model = refreshed(model, weights=False)
    edits = () if edits is None else edits
    edits = list(edits) if isinstance(edits, Iterable) and not isinstance(edits, str) else [edits]
    for edit in edits:
        if not isinstance(edit, Edit):
            raise LesionError(f"{quote(edit)} is not an edit. Make one as in lesion.Edit.zero('L9H9').")
        edit._check(model)
    for target in targets:
        model.check_target(target)

    replacements = [edit._replacement for edit in edits]
    ablation = "mean" if any(isinstance(r, PendingMean) and r.over is None for r in replacements) else "zero"
    ablation = "resample" if engine.Resample() in replacements else ablation
    dataset = read_dataset(model, options, every_row=True, scored=scored).split(ablation)
    for target in (*targets, *(target for edit in edits for target in edit._targets)):
        dataset.check_target(target, generating=generating)
    for message in dataset.warnings:
        warnings.warn(message, stacklevel=4)
    tokens = math.inf if generating else sum(example.length for example in dataset.search)
    try:
        with running(model, tokens=tokens) as runner:
            made = (_made(runner, dataset, edit, order) for order, edit in enumerate(edits))
            yield runner, dataset, frozenset().union(*made)
    except LesionError:
        check_weights(model.hf_model, model.name)
        raise


def _made(runner: Runner, dataset: Dataset, edit: Edit, order: int) -> list[engine.UnitEdit]:
    replacement, points = edit._replacement, set(engine.value_points(t.point for t in edit._targets))
    if isinstance(replacement, PendingMean) and replacement.over is not None:
        replacement = mean_outputs(runner, dataset.encoder.examples(replacement.over.prompts, []), points)
    elif isinstance(replacement, PendingMean):
        replacement = dataset.mean(runner, points)
    return [engine.UnitEdit(target, replacement, order) for target in edit._targets]

"""The passages of a text that most excite some neurons, features or a direction."""

import json
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lesion.data.corpus.corpus import Corpus
from lesion.data.tokens.encoder import Encoder
from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward import loop
from lesion.engine.forward.batching import Batches
from lesion.engine.forward.runner import Hooks, running
from lesion.engine.jobs.records import Arrays
from lesion.engine.model.model import Model
from lesion.engine.packing.prefix_tree import pack, unshared
from lesion.errors import LesionError
from lesion.methods.common.dataset import check_finite
from lesion.methods.common.features import attach
from lesion.methods.common.part import PartialResult
from lesion.methods.common.text import encoder_of
from lesion.methods.look.options import LookOptions
from lesion.units import Target

_LENGTH, _BEFORE, _AFTER = 128, 20, 6
_CHARACTERS_A_TOKEN = 16
_MOST, _LEAST = "direction", "its opposite"


def _windows(corpus: Corpus, encoder: Encoder, most: int) -> Iterator[tuple[int, Tokens]]:
    """Each document's number with its tokens, cut into windows. It goes on just past `most` tokens."""
    room = min(_LENGTH, encoder.max_tokens or _LENGTH) - len(encoder.prefix)
    for number, document in enumerate(corpus.documents):
        tokens = encoder.raw(document.text[: _CHARACTERS_A_TOKEN * (most + 1)])[: most + 1]
        if max(tokens, default=0) >= encoder.vocabulary:
            raise LesionError(f"{corpus.name} holds tokens that the model lacks. Use the model's tokenizer.")
        yield from ((number, encoder.prefix + tokens[at : at + room]) for at in range(0, len(tokens), room))
        if (most := most - len(tokens)) < 0:
            return


def excite(model: Model, options: LookOptions) -> tuple[PartialResult, str]:
    """A window's first token is left out, since its activations are outliers."""
    corpus, encoder = options.corpora["text"], encoder_of(model, bos=options.bos)
    cut = list(_windows(corpus, encoder, options.tokens))
    read = sum(len(window) - len(encoder.prefix) for _, window in cut)
    if not (cut := [(number, window) for number, window in cut if len(window) > 1]):
        raise LesionError(f"{corpus.name} has no document of two tokens or more. Give more text.")
    examples = [Example(row, window) for row, (_, window) in enumerate(cut)]
    edited, part, _ = attach(model, options.opened, examples)
    names, activations = _activations(edited, examples, options)
    rows = []
    for column, name in enumerate(names):
        peaks = np.array([own[1:, column].max() for own in activations])
        seen: dict[Tokens, None] = {}
        for row in np.argsort(-peaks, kind="stable").tolist():
            (number, window), values = cut[row], activations[row][:, column]
            peak = 1 + int(values[1:].argmax())
            shown = slice(max(peak - _BEFORE, 0), peak + _AFTER + 1)
            if len(seen) == options.top or (name.startswith("F") and peaks[row] <= 0):
                break
            if window[shown] not in seen:
                seen[window[shown]] = None
                pieces = [
                    encoder.text_after(window[max(i - 4, 0) : i], window[i : i + 1])
                    for i in range(len(window))[shown]
                ]
                levels = [round(float(value), 4) for value in np.append(0, values[1:])[shown]]
                text = encoder.text_after((), window[shown])
                listed = (json.dumps(own, ensure_ascii=False) for own in (pieces, levels))
                rows.append((name, len(seen), peaks[row], pieces[peak - shown.start], text, number, *listed))
    kinds = {"unit": "str", "rank": "int64", "activation": "float64", "token": "str", "text": "str"}
    kinds |= {"document": "int64", "tokens": "str", "activations": "str"}
    table = pd.DataFrame(rows, columns=list(kinds)).astype(kinds)
    more = [f"Only the first {options.tokens:,} tokens were read. Raise --tokens for more."] * (
        read > options.tokens
    )
    inputs = {"direction": options.given.digest} if options.given else {}
    summary = {"units": names, "n_tokens": min(read, options.tokens)}
    part |= PartialResult.of_text(options.corpora) | PartialResult(
        summary, {"passages": table}, more, inputs=inputs
    )
    return part, _describe(table, names, min(read, options.tokens))


def _activations(
    model: Model, examples: list[Example], options: LookOptions
) -> tuple[list[str], list[np.ndarray]]:
    """Each column's name, and for each example [tokens, columns]."""
    units, given = [model.placed(unit) for unit in options.units or ()], options.given
    for target in (*units, *([given.site] if given else [])):
        model.check_target(target)
    rows = given.rows(int(np.prod(model.shape(given.site)))) if given else np.zeros((0, 1))
    if len(rows) > 1:
        raise LesionError(f"The direction is a subspace of rank {len(rows)}. Give one of its vectors.")
    vector = torch.nn.functional.normalize(torch.tensor(rows).float()).to(model.device)

    def along(values: Tensor, site: Target) -> Tensor:
        projected = (values if site.index is None else values[:, site.index]).flatten(1).float() @ vector.T
        return torch.cat([projected, -projected], 1)

    def work(indices: list[int]) -> Arrays:
        batch, hooks = pack(batches.of(indices), model.device, unshared), Hooks()
        seen = hooks.record({target.point for target in (*units, *([given.site] if given else []))})
        runner.watch(batch, hooks)
        columns = [seen[unit.point][:, unit.index, None].float() for unit in units]
        columns += [along(seen[given.site.point], given.site)] if given else []
        values = torch.cat(columns, 1)[batch.grid].cpu().numpy()
        return tuple(own[: len(example.context)] for own, example in zip(values, batch.examples, strict=True))

    found: dict[int, np.ndarray] = {}
    with running(model) as runner:
        batches = Batches(runner, examples, kept=[*{unit.point for unit in units}])
        about, progress = (
            ("activations", units, given and (given.site, rows)),
            options.progress.at("Reading the text"),
        )
        for indices, values in loop.by_batch(batches, about, work, progress):
            found |= zip(indices, values, strict=True)
    for own in found.values():
        check_finite(own)
    return [*map(str, units), *[_MOST, _LEAST] * bool(given)], [found[row] for row in range(len(examples))]


def _describe(table: pd.DataFrame, names: list[str], n_tokens: int) -> str:
    sentences = [f"{n_tokens:,} tokens were read."]
    for name in names[:4]:
        tokens = [repr(token) for token in dict.fromkeys(table["token"][table["unit"] == name])][:5]
        who = {_MOST: "The direction", _LEAST: "Its opposite"}.get(name, name)
        sentences.append(f"{who} is strongest at {', '.join(tokens)}." if tokens else f"{who} never fires.")
    return " ".join(sentences)

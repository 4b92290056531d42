"""Text sampled from the model itself, for when the user gives none."""

import hashlib
import json
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import constants

from lesion.data.tokens.examples import Example, Tokens
from lesion.engine.forward import loop
from lesion.engine.forward.edits import INTACT
from lesion.engine.forward.runner import Runner
from lesion.engine.jobs.records import Arrays
from lesion.engine.measure.generation import Decoding, generate
from lesion.progress import Progress


def own_text(runner: Runner, length: int, count: int, seed: int, progress: Progress) -> list[Tokens]:
    """Windows sampled at temperature 1 from the start of a document. Those of a loaded model are cached."""
    model = runner.model
    starts = (model.tokenizer.bos_token_id, model.tokenizer.eos_token_id, 0)
    start = next(token for token in starts if token is not None and token < model.anatomy.vocabulary)
    path = None
    # Hooks and adapters can change a wrapped model in ways that no hash of it would show.
    if not model.wrapped:
        identity = json.dumps(
            [model.describe(), model.hf_model.config.to_json_string(), start, length, count, seed]
        )
        path = Path(
            constants.HF_ASSETS_CACHE, "lesion", hashlib.sha256(identity.encode()).hexdigest() + ".json"
        )
        # One process looks for all, since another machine's cache may differ.
        read = partial(_cached, path, length, count)
        ((_, kept),) = loop.each(runner, ("cached text", start, length, count, seed), 1, read)
        if kept:
            return [tuple(window) for window in kept[0].tolist()]

    examples = [Example(row, (start,)) for row in range(count)]
    made = generate(
        runner, examples, INTACT, Decoding(length - 1, temperature=1.0, seed=seed), progress, text=False
    )
    sampled = [(start, *tokens) for tokens in made]
    if path is not None:
        with suppress(OSError):  # A cache that cannot be written costs only time.
            path.parent.mkdir(parents=True, exist_ok=True)
            (draft := path.with_suffix(f".{uuid.uuid4().hex}")).write_text(json.dumps(sampled))
            draft.replace(path)
    return sampled


def _cached(path: Path, length: int, count: int, _: int) -> Arrays:
    with suppress(OSError, ValueError, TypeError, OverflowError):
        if (kept := np.array(json.loads(path.read_bytes()), np.int64)).shape == (count, length):
            return (kept,)
    return ()

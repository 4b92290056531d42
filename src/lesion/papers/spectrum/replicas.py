"""Do two small models, trained alike from different seeds, have the same spectrum?"""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from lesion import fit_spectrum, wrap
from lesion.data.corpus.corpus import Corpus
from lesion.data.corpus.windows import windows
from lesion.engine.model.model import Model
from lesion.methods.common.text import encoder_of
from lesion.papers.protocol import Run
from lesion.stats.seeds import stream

_STEPS, _BATCH, _LENGTH = 600, 24, 64
_SIZE, _WINDOWS = 32, 256


def measure(run: Run, text: Corpus) -> None:
    steps = _STEPS * (20 if run.full else 1)
    first = _trained(run, text, run.seed, steps)
    others = {
        "replicas": _trained(run, text, run.seed + 1, steps),
        "untrained": _network(run.seed + 2, run.device),
    }
    found = {
        name: fit_spectrum(
            first, text, compare=other, size=_SIZE, windows=_WINDOWS, seed=run.seed, progress=False
        )
        for name, other in others.items()
    }
    for name, result in found.items():
        table = result.tables["comparison"]
        run.log.add(f"{name} distance", run.seed, result.summary["comparison"]["distance"])
        run.log.add(f"{name} ratio", run.seed, result.summary["comparison"]["ratio"])
        run.log.add(
            f"{name} ratio to sampling alone", run.seed, (table["distance_raw"] / table["floor_raw"]).mean()
        )
    near, far = (own.summary["comparison"]["distance"] for own in found.values())
    run.log.add("replicas ranking", run.seed, far / near)


def _network(seed: int, device: str) -> Model:
    """GPT-2's architecture, on bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    config = GPT2Config(
        vocab_size=len(alphabet),
        n_positions=_LENGTH,
        n_embd=64,
        n_layer=4,
        n_head=4,
        activation_function="gelu",
        bos_token_id=0,
        eos_token_id=0,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = GPT2LMHeadModel(config).eval()  # Which also turns dropout off for training.
    return wrap(torch.nn.Module.to(network, device), PreTrainedTokenizerFast(tokenizer_object=core))


def _trained(run: Run, text: Corpus, seed: int, steps: int) -> Model:
    model, losses = _network(seed, run.device), []
    tokens = torch.tensor(windows(text, encoder_of(model), _LENGTH, steps * _BATCH), device=model.device)
    optimiser = torch.optim.AdamW(model.hf_model.parameters())
    for step in run.progress.at(f"Training the replica of seed {seed}").track(range(steps), steps):
        batch = tokens[stream(seed, "replica batch", step).integers(len(tokens), size=_BATCH)]
        with torch.enable_grad():
            loss = model.hf_model(batch, labels=batch, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.hf_model.parameters(), 1)
        optimiser.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 30, 1, 2 * (1 - step / steps))
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    run.log.add("replica loss, nats a byte", seed, np.mean(losses[-20:]))
    return model

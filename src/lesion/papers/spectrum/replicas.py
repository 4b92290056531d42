"""Do two small models, trained alike from different seeds, have the same spectrum?"""

from functools import partial

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from lesion import fit_spectrum, wrap
from lesion.data.corpus.corpus import Corpus
from lesion.data.corpus.windows import windows
from lesion.engine.model.model import Model
from lesion.methods.common.text import encoder_of
from lesion.papers.run import Reproduction
from lesion.stats.seeds import stream

_STEPS, _BATCH, _LENGTH = 600, 24, 64
_SIZE, _WINDOWS = 32, 256


def measure(run: Reproduction, text: Corpus) -> None:
    steps = _STEPS * (20 if run.full else 1)
    first, replica = (_trained(run, text, seed, steps) for seed in (run.seed, run.seed + 1))
    fit = partial(fit_spectrum, first, text, size=_SIZE, windows=_WINDOWS, seed=run.seed, progress=False)
    distances = {}
    for name, other in {"replicas": replica, "untrained": _network(run.seed + 2, run.device)}.items():
        result, log = fit(compare=other), run.log.under(name)
        summary, table = result.summary["comparison"], result.tables["comparison"]
        distances[name] = summary["distance"]
        log.add("distance", summary["distance"])
        log.add("ratio", summary["ratio"])
        log.add("ratio to sampling alone", (table["distance_raw"] / table["floor_raw"]).mean())
    run.log.add("replicas ranking", distances["untrained"] / distances["replicas"])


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


def _trained(run: Reproduction, text: Corpus, seed: int, steps: int) -> Model:
    model, losses = _network(seed, run.device), []
    encoder = encoder_of(model)
    tokens = torch.tensor(windows(text, encoder, _LENGTH, steps * _BATCH), device=model.device)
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
    run.log.under(seed=seed).add("replica loss, nats a byte", np.mean(losses[-20:]))
    return model

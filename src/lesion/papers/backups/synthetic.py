"""Backups planted among decoys in a real network."""

from lesion import find_backups, wrap
from lesion.papers.backups.reported import EXACT
from lesion.papers.planted import key_prompts, planted_model, word_tokenizer
from lesion.papers.run import Reproduction
from lesion.results.result import Result
from lesion.stats.seeds import stream

_NETWORKS = 4


def measure(run: Reproduction) -> None:
    for seed in range(run.seed, run.seed + _NETWORKS):
        for row in search(seed, progress=run.progress.shown).tables["comparison"].to_dict("records"):
            run.log.under("planted auc", seed=seed).add(row["method"], row["auc"])


def search(seed: int, layers: int = 11, heads: int = 20, *, progress: bool = False) -> Result:
    """Half of the heads after the first layer are backups, at random. The rest are decoys."""
    names = [f"L{layer}H{head}" for layer in range(1, layers) for head in range(heads)]
    order = [names[index] for index in stream(seed, "planted").permutation(len(names))]
    backups, decoys = order[: len(order) // 2], order[len(order) // 2 :]
    network = planted_model("L0H0", leaking=backups, decoys=decoys, shape=(layers, heads), seed=seed)
    # The first layer cannot see the primary, so it holds no backup. Its heads go with the primary.
    primary = [f"L0H{head}" for head in range(heads)]
    model, prompts = wrap(network, word_tokenizer()), key_prompts(32, seed)
    return find_backups(model, prompts, primary=primary, known=backups, seed=seed, progress=progress, **EXACT)

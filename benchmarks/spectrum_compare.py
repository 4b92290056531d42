"""How often GPT-2 differs from itself on other text, and how small a change to layer 6 is detected.

Usage: spectrum_compare.py TEXT [null] [changes]. The text needs 140,000 tokens.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy.linalg import hadamard
from scipy.special import stdtrit

import lesion
from lesion.data.corpus.corpus import read_text
from lesion.engine.forward.kernels import fast_kernels
from lesion.methods.spectrum.comparison import judge
from lesion.methods.spectrum.moments import measure
from lesion.methods.spectrum.observables import built_in
from lesion.methods.spectrum.options import CONTROLS, SpectrumOptions
from lesion.methods.spectrum.text import split_text
from lesion.stats.koopman.estimate import BlockMoments, few_threads
from lesion.stats.koopman.halves import BLOCKS, Halves
from lesion.stats.koopman.matching import eigenvalues, matched

OPTIONS = SpectrumOptions(progress=False)
LAYER, SPLITS = 6, 30


def fitted(model, text, layers):
    build = partial(built_in, OPTIONS, 0)
    return [own for (own,) in measure(model, text, layers, [build], OPTIONS)]


def dealt(model, corpus, windows):
    return split_text(model, corpus, 128, SpectrumOptions(windows=windows, progress=False))


def null(model, corpus):
    """Twice the default text, in twice the blocks, split at random into two default samples."""
    text = dealt(model, corpus, 1024)
    blocks = [part for block in text.blocks for part in (block[:32], block[32:])]
    layers, alarms, covered = fitted(model, replace(text, blocks=blocks), [3, 6, 9]), 0, []
    for split in range(SPLITS):
        sides, ratios = np.random.default_rng(split).permutation(2 * BLOCKS).reshape(2, -1), []
        for own in layers:
            first, second = (Halves.of(BlockMoments(own.moments.sums[side], 128), CONTROLS) for side in sides)
            ratios += [apart / floor for apart, floor in judge(first, second, len(layers)).values()]
            values = eigenvalues(first["raw"].whole)
            covered += list(
                matched(values, eigenvalues(second["raw"].whole)) < 2**0.5 * first["raw"].radii(values)
            )
        alarms += max(ratios) > 1
    print(f"Against itself on disjoint text, it differs in {alarms} of {SPLITS} splits.")
    print(f"Discs widened by √2 hold {np.mean(covered):.1%} of the other side's eigenvalues.")


def variants() -> Iterator[tuple[str, Callable]]:
    def noise(share, block):
        weight = block.mlp.c_proj.weight
        weight += share * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))

    for share in (0.05, 0.1, 0.15, 0.2, 0.3):
        yield f"MLP output weights + {share:.0%} noise", partial(noise, share)
    for factor in (0.95, 0.9, 0.85, 0.8):
        yield f"MLP output weights × {factor}", lambda block, f=factor: block.mlp.c_proj.weight.mul_(f)
    for head in range(12):
        yield f"head {head} removed", lambda block, h=head: block.attn.c_proj.weight[64 * h :][:64].zero_()
    yield "heads 0 to 2 removed", lambda block: block.attn.c_proj.weight[:192].zero_()


@torch.no_grad()
def changes(model, corpus):
    """Only the changed layer is run again. The floors are those of a comparison of all 12 layers."""
    text, inputs, block = dealt(model, corpus, 512), [], model.hf_model.transformer.h[LAYER]
    with block.register_forward_pre_hook(lambda _, args: inputs.append(args[0].view(-1, 128, 768))):
        (own,) = fitted(model, text, [LAYER])
    inputs = torch.cat(inputs)[len(text.calibration) :].chunk(BLOCKS)
    lift = own.observables.on(model.device)
    whitening = torch.tensor(own.write_whitening).float()

    def run(change):
        changed, writes, sums, outputs = copy.deepcopy(block), [], [], []
        change(changed)
        changed.attn.register_forward_hook(lambda *seen: writes.append(seen[2][0]))
        with fast_kernels(changed):
            for x in inputs:
                x, after, u = (values[:, 1:].flatten(0, 1) for values in (x, changed(x), writes.pop()))
                u = (u - torch.tensor(own.write_mean).float()) @ whitening
                z = torch.cat([torch.ones(len(x), 1), u, lift(x), lift(after)], 1)
                sums.append((z.T @ z).double())
                outputs.append(after)
        return Halves.of(BlockMoments(torch.stack(sums).numpy(), 128), CONTROLS), torch.stack(outputs)

    intact, before = run(lambda _: None)
    # The plain rival with a floor of its own: the distance between mean outputs, judged by the same rule.
    chance = np.log(np.linalg.norm(hadamard(BLOCKS)[1:] @ before.mean(1).numpy(), axis=1) * 2**0.5 / BLOCKS)
    floor = np.exp(chance.mean() - stdtrit(14, 0.05 / 12) * (16 / 15) ** 0.5 * chance.std(ddof=1))
    print("| Change | Raw over floor | Residual over floor | Activation distance | Mean output over floor |")
    for name, change in variants():
        halves, after = run(change)
        ratios = " | ".join(f"{apart / own:.2f}" for apart, own in judge(intact, halves, 12).values())
        plain = (after - before).norm() / (before - before.mean((0, 1))).norm()
        print(
            f"| {name} | {ratios} | {plain:.3f} | {(after - before).mean((0, 1)).norm() / floor:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    for part in sys.argv[2:] or ("null", "changes"):
        with few_threads(768):
            {"null": null, "changes": changes}[part](
                lesion.load("openai-community/gpt2"), read_text(sys.argv[1])
            )

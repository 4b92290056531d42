"""Time head sweeps on a GPU beside two hook loops, with random weights. Only a tokenizer is downloaded.

.venv/bin/python benchmarks/gpu.py [NAME ...]

lesion runs whole, set-up included. The loops are timed on two heads of every layer and scaled to all heads.
Each side is warmed up first. In float32 all must give the same energies.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
import peers
import torch
from speed import NAME, exact_sweep
from timing import timed
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, LlamaConfig

import lesion
from lesion.data.prompts.sources import task_prompts
from lesion.data.tokens.examples import Example
from lesion.engine.forward import stacking
from lesion.units import Target

_llama = partial(LlamaConfig, vocab_size=128_256, num_attention_heads=32, num_key_value_heads=8)
GPT2 = GPT2Config(activation_function="gelu_pytorch_tanh")
LLAMA_1B = _llama(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True)
LLAMA_8B = _llama(hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32)
MODELS = {
    "gpt2-float32": (GPT2, torch.float32),
    "1b-float32": (LLAMA_1B, torch.float32),
    "1b-bfloat16": (LLAMA_1B, torch.bfloat16),
    "8b-bfloat16": (LLAMA_8B, torch.bfloat16),
}
COLUMNS = (
    *("Model", "Prompts", "Exact head sweep", "Without stacks", "A careful hook loop", "Plain hooks"),
    *("Backup search", "Energies differ by"),
)


def random_model(name: str, device: str) -> lesion.Model:
    config, dtype = MODELS[name]
    torch.manual_seed(0)
    with torch.device(device):
        network = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return lesion.wrap(network, AutoTokenizer.from_pretrained(NAME))


def row(model: lesion.Model, texts: list[str]) -> Iterator[str]:
    tokens = torch.tensor([model.tokenizer.encode(text) for text in texts], device=model.device)
    examples = [Example(number, tuple(ids)) for number, ids in enumerate(tokens.tolist())]
    heads, half = model.heads, model.n_heads // 2
    sample: list[Target] = heads[::half]
    exact_sweep(model, examples, sample)
    ours, expected = timed(lambda: exact_sweep(model, examples, heads))
    yield f"{ours:.2f} s"

    def beside(seconds: float) -> str:
        return f"{seconds:.2f} s ({seconds / ours:.1f}×)"

    with mock.patch.object(stacking, "stack_size", return_value=1):
        exact_sweep(model, examples, sample[:2])
        yield beside(timed(lambda: exact_sweep(model, examples, sample))[0] * half)
    for make in (peers.resuming_hooks, peers.plain_hooks):
        each, found = peers.time_heads(partial(make, model, tokens), sample)
        if model.dtype == torch.float32:
            np.testing.assert_allclose(found, expected[::half], rtol=1e-2, atol=1e-7)
        yield beside(each * len(heads))

    primary = [str(head) for head in heads[len(heads) * 3 // 4 :][:3]]
    search = partial(lesion.find_backups, model, texts, primary=primary, holdout=0, progress=False)
    yield f"{timed(search)[0]:.1f} s"
    yield f"{np.median(np.abs(expected[::half].mean(1) / found.mean(1) - 1)):.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--prompts", nargs="+", type=int, default=[96, 8])
    given = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for name in given.names:
        model = random_model(name, "cuda")
        texts = [prompt.text for prompt in task_prompts("ioi-coax", 15, model.tokenizer.encode).prompts]
        for count in given.prompts:
            print("|", " | ".join([name, str(count), *row(model, texts[:count])]), "|", flush=True)
        del model


if __name__ == "__main__":
    main()

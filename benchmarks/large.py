"""Every command's time and peak memory on a random-weight Llama of 1.08B parameters.

.venv/bin/python benchmarks/large.py FOLDER [NAME ...] [--flags "--dtype bfloat16"]

FOLDER gets a checkpoint of 2.2 GB, which later calls use again. Delete it afterwards. Inputs are small, so
that the table takes minutes on two cores. `adapt` needs the result of `train-dictionary`.
"""

import argparse
import csv
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PARAMETERS = 1_076_072_448
TEXT = "--text text.txt --length 64"
COMMANDS = {
    "inspect": "inspect model",
    "sweep": "sweep model --prompts 64.csv --layers 15",
    "neurons": "sweep model --prompts 8.csv --units neurons --layers 8-15",
    "circuit": "circuit model --prompts pairs.csv --method eap-ig --edges 500 --no-backups",
    "backups": "backups model --prompts 4.csv --primary L14H0 --holdout 0",
    "audit": "audit model --prompts 8.csv --circuit L14H0,L15H1 --text text.txt",
    "retrieval": "retrieval model --trials 8 --length 96 --max-new-tokens 2",
    "probe": "probe model --prompts 64.csv --target label --at -1",
    "prune": f"prune model {TEXT} --sparsity 0.004 --no-baselines --windows 6 --eval-windows 4",
    "spectrum": f"spectrum model {TEXT} --windows 144 --layers 2,4",
    "train-dictionary": f"train-dictionary model {TEXT} --site 8.resid_pre --tokens 2000 --eval-windows 4",
    "adapt": f"adapt model {TEXT} --dictionary train-dictionary --reference text.txt --tokens 512 "
    "--eval-windows 2 --rank 64 --penalty 1",
}


def prepare(folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    from lesion.data.prompts.tasks import ioi

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.save_pretrained(folder / "model")
    prompts = ioi(0, tokenizer.encode, size=64)
    for size in (4, 8, 64):
        with (folder / f"{size}.csv").open("w", newline="") as file:
            rows = [(p.text, p.answers[0], p.wrong_answers[0], n % 2) for n, p in enumerate(prompts[:size])]
            csv.writer(file).writerows([("prompt", "answer", "wrong_answer", "label"), *rows])
    # A random model knows no answers, so the behaviour here is its own prediction.
    with (folder / "pairs.csv").open("w", newline="") as file:
        rows = [(prompt.text, prompt.counterfactual) for prompt in prompts[:24]]
        csv.writer(file).writerows([("prompt", "counterfactual"), *rows])
    pages = (path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/**/*.md")))
    (folder / "text.txt").write_text("\n".join(pages), encoding="utf-8")
    shape = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_key_value_heads": 8,
    }
    config = LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=32, tie_word_embeddings=True, **shape)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    assert model.num_parameters() == PARAMETERS, model.num_parameters()
    model.save_pretrained(folder / "model")


def measure(folder: Path, arguments: list[str]) -> tuple[float, float]:
    """Seconds with start-up, and the peak resident bytes. Those count the pages of mapped files too."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "lesion", *arguments], cwd=folder, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: lesion {shlex.join(arguments)}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(COMMANDS), help=", ".join(COMMANDS))
    parser.add_argument("--flags", default="", help="Added to each command.")
    given = parser.parse_args()
    if not (given.folder / "model" / "model.safetensors").exists():
        # A child's peak starts from its parent's, so this process must stay small.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(prepare, given.folder).result()
    weights = PARAMETERS * (2 if "float16" in given.flags else 4)
    for name in given.names:
        out = [] if name == "inspect" else ["--out", name, "--overwrite"]
        seconds, peak = measure(given.folder, [*shlex.split(f"{COMMANDS[name]} {given.flags}"), *out])
        print(f"| `{name}` | {seconds:.0f} s | {peak / 1e9:.2f} GB | {peak / weights:.2f} |", flush=True)


if __name__ == "__main__":
    main()

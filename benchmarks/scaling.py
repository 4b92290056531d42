"""How time and peak memory grow with the number of prompts. Each run has a process of its own.

.venv/bin/python benchmarks/scaling.py
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import lesion
from lesion.data.prompts.sources import PromptSet
from lesion.data.prompts.tasks import ioi

SWEEPS = {"MLPs, exact": {"units": "mlps"}, "Neurons, screened": {"units": "neurons", "at": -1}}


def measure(size: int, options: dict[str, object]) -> tuple[float, float]:
    """Seconds, and the process's peak in GB."""
    model = lesion.load("openai-community/gpt2")
    prompts, start = PromptSet(ioi(0, model.tokenizer.encode, size=size)), time.perf_counter()
    lesion.sweep(model, prompts, ablation="resample", progress=False, **options)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main() -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, options in SWEEPS.items():
            for size in (128, 1280):
                seconds, peak = pool.submit(measure, size, options).result()
                print(f"{name}, {size} prompts: {seconds:.1f} s, {peak:.2f} GB", flush=True)


if __name__ == "__main__":
    main()

"""Edge scores and circuits on GPT-2, beside auto-circuit's. See `make bench-edges`.

.venv/bin/python benchmarks/edges_speed.py PEER_PYTHON [BATCH_SIZE ...]

Each side has a process of its own, scores 96 prompts in five steps, and runs ten circuits on 32 more.
Loading is not timed.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from edges_quality import GPT2, swapped

import lesion
from lesion.data.prompts.tasks import ioi_coax
from lesion.engine.edges import measure
from lesion.engine.edges.selfcheck import wired
from lesion.methods.circuits.curve import standard_sizes
from lesion.methods.common.dataset import read_dataset
from lesion.methods.common.options import PromptOptions

SIZES = standard_sizes(32_491)


def write_prompts(path: Path) -> None:
    """One template, since auto-circuit would pad any others."""
    rows = [
        {"clean": p.text, "corrupt": p.counterfactual, "answers": p.answers, "wrong_answers": p.wrong_answers}
        for seed in (0, 1)
        for p in swapped(ioi_coax(seed, lambda _: (0,)))
    ]
    path.write_text(json.dumps({"prompts": list({row["clean"]: row for row in rows}.values())[:128]}))


def ours(prompts: Path, split: tuple[int, int], steps: int, given: dict[str, float] | None = None) -> dict:
    """With scores `given`, the curve is that of their ranking."""
    model = lesion.load(GPT2)
    examples = read_dataset(model, PromptOptions(prompts, bos=True)).split("resample").search
    start = time.perf_counter()
    with wired(model) as wiring:
        graph = wiring.graph
        scores = measure.scores(wiring, examples[: split[0]], [0] * split[0], steps)[0].mean
        scored, theirs = time.perf_counter() - start, np.zeros_like(scores)
        if given:
            theirs[graph.real] = [given[graph.name(*edge)] for edge in np.argwhere(graph.real)]
        ranking = graph.ranked(np.abs(theirs if given else scores))
        circuits = [graph.circuit(ranking[:size]) for size in SIZES]
        curve = measure.behaviour(wiring, examples[split[0] :][: split[1]], circuits).metric.mean(1)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    pair = scores[graph.real], theirs[graph.real]
    return {"seconds": seconds, "scored": scored, "bytes": peak, "pair": pair, "curve": curve}


def apart(*arguments: object) -> dict:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(ours, *arguments).result()


def peer(python: str, prompts: Path, **job: object) -> dict:
    command = [
        python,
        Path(__file__).with_name("auto_circuit_side.py"),
        prompts,
        json.dumps(job | {"sizes": SIZES}),
    ]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])


def main(python: str, *batches: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_prompts(prompts := Path(folder) / "prompts.json")
        theirs = peer(python, prompts, split=(16, 8), batch=8, exact=True)
        found = apart(prompts, (16, 8), 0, theirs["scores"])
        gap = np.abs(np.subtract(*found["pair"])).max()
        print(f"EAP: correlation {np.corrcoef(*found['pair'])[0, 1]:.7f}, largest gap {gap:.1e}")
        gap = np.abs(found["curve"] - theirs["curve"]).max()
        print(f"The same ten circuits: largest gap in logit difference {gap:.1e}")
        for batch in (None, *map(int, batches or (4, 8, 16)), None):
            timed = (
                peer(python, prompts, split=(96, 32), batch=batch, exact=False)
                if batch
                else apart(prompts, (96, 32), 5)
            )
            name = (
                f"auto-circuit, in batches of {batch}"
                if batch
                else f"lesion ({timed['scored']:.1f} s to score)"
            )
            print(f"{name}: {timed['seconds']:.1f} s, {timed['bytes'] / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

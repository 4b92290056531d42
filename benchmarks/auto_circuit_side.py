"""auto-circuit's side of `edges_speed.py`. It runs in an environment of its own, without lesion."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from auto_circuit.data import load_datasets_from_json
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.prune import run_circuits
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.types import PatchType
from auto_circuit.utils.graph_utils import patchable_model
from auto_circuit.utils.tensor_ops import batch_avg_answer_diff

CPU = torch.device("cpu")


def in_our_words(name: str) -> str:
    """`A9.9->A10.7.Q` → `a9.h9->a10.h7<q>`."""

    def node(text: str) -> str:
        if text.startswith("A"):
            layer, head, *part = text[1:].split(".")
            return f"a{layer}.h{head}" + "".join(f"<{letter.lower()}>" for letter in part)
        return {"Resid Start": "input", "Resid End": "logits"}.get(text) or text.replace("MLP ", "m")

    return "->".join(map(node, name.split("->")))


def main(prompts: Path, job: dict) -> dict[str, object]:
    """With `exact`, it runs every token. Otherwise all batches borrow the first one's early tokens."""
    network, exact = load_tl_model("gpt2", CPU), job["exact"]
    options = {"batch_size": job["batch"], "tail_divergence": not exact, "shuffle": False}
    searched, tested = load_datasets_from_json(network, prompts, CPU, train_test_size=job["split"], **options)
    caches = (searched.kv_cache, tested.kv_cache)
    model = patchable_model(network, True, "last_seq", separate_qkv=True, kv_caches=caches, device=CPU)
    start, path = time.perf_counter(), {"mask_val": 0.0} if exact else {"integrated_grad_samples": 4}
    scores = mask_gradient_prune_scores(model, searched, None, "logit", "avg_diff", **path)
    outputs = run_circuits(model, tested, job["sizes"], scores, PatchType.TREE_PATCH)
    seconds = time.perf_counter() - start
    curve = [
        float(sum(batch_avg_answer_diff(logits[batch.key], batch) for batch in tested) / len(tested))
        for logits in outputs.values()
    ]
    named = {in_our_words(edge.name): float(edge.prune_score(scores)) / len(searched) for edge in model.edges}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"seconds": seconds, "bytes": peak, "scores": named, "curve": curve}


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]), json.loads(sys.argv[2]))))

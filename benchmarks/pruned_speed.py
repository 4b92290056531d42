"""The speed of a pruned model, beside what its count of operations predicts.

.venv/bin/python benchmarks/pruned_speed.py RESULT_FOLDER

The two folders of a `prune` result take turns, so that a slow spell of the machine meets both.
"""

import statistics
import sys
from pathlib import Path

import torch
from timing import timed
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import lesion

ROUNDS = 15


def operations(network, ids):
    # The counter does not see inside the fused attention kernel.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        network(ids, use_cache=False)
    return counter.get_total_flops()


@torch.no_grad()
def main(folder):
    whole, small = (lesion.load_pruned(Path(folder, name)) for name in ("model", "compact"))
    print(f"Parameters: {whole.num_parameters():,} and {small.num_parameters():,}")
    for shape in ((4, 128), (1, 1024)):
        ids = torch.randint(1000, 20000, shape, generator=torch.Generator().manual_seed(0))
        gap = (whole(ids).logits - small(ids).logits).abs().max()
        predicted = operations(whole, ids) / operations(small, ids)
        seconds = [
            [timed(lambda x=x, ids=ids: x(ids, use_cache=False))[0] for x in (whole, small)]
            for _ in range(ROUNDS)
        ]
        measured = statistics.median(a / b for a, b in seconds)
        print(f"{shape}: {measured:.3f}× as fast, {predicted:.3f}× predicted; logits differ by {gap:.1e}")


if __name__ == "__main__":
    main(sys.argv[1])

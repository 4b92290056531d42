"""How often `lesion direction` is wrong, on networks whose direction is planted.

.venv/bin/python benchmarks/direction_errors.py tuning|held-out
"""

import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import lesion

sys.path.append(str(Path(__file__).parents[1]))
from benchmarks import known_directions as known

HALVES = {"tuning": range(10), "held-out": range(100, 110)}
PROMPTS = 200


def claims(way: dict[str, torch.Tensor]) -> Iterator[tuple[str, bool, dict]]:
    """Each one's name, whether it is true, and its options."""
    last = {"site": "1.resid_post", "at": -1}
    yield "searched, by the means", True, {}
    yield "searched, by DAS", True, {"method": "das"}
    yield "DAS at the last token", True, last | {"method": "das"}
    yield "the planted direction", True, last | {"direction": way["number"]}
    yield "the decoy", False, last | {"direction": way["decoy"]}
    yield "the decoy plus the dormant path", False, last | {"direction": way["decoy"] + way["dormant"]}
    yield "DAS in the idle MLP", False, {"site": "1.neurons", "at": -1, "method": "das"}
    for method in ("mean", "probe", "das"):
        yield f"a correlated label, by {method}", False, {"target": "cue", "method": method}


def on_network(seed: int) -> list[dict[str, object]]:
    """Of every four, two have a gate, so that the answer does not give the number away. One of those has no
    column for the number when the cue is the target."""
    torch.set_num_threads(1)
    planted, agreeing = known.planted(seed), np.random.default_rng(seed).uniform(0.7, 0.9)
    model, found = lesion.wrap(planted.network, known.tokenizer()), []
    for number, (name, true, options) in enumerate(claims(planted.directions)):
        rows = pd.DataFrame(known.prompts(PROMPTS, 100 * seed + number, gated=seed % 2, agreeing=agreeing))
        rows = rows.drop(columns="number") if "target" in options and seed % 4 == 3 else rows
        given = {"target": "number", "text": known.ordinary_text(seed), "seed": number} | options
        summary = lesion.find_direction(model, rows, **given, progress=False).summary
        row = {"network": seed, "claim": name, "true": true, "verdict": summary["verdict"]}
        found.append(row | {"reason": summary["reason"]} | summary["checks"])
    return found


def main(half: str) -> None:
    with ProcessPoolExecutor(2) as pool:
        table = pd.DataFrame([row for rows in pool.map(on_network, HALVES[half]) for row in rows])
    table.to_csv(f"runs/direction-errors-{half}.csv", index=False)
    print(pd.crosstab([table["true"], table["claim"]], [table["verdict"], table["reason"]]).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])

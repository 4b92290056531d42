"""How often the audit is wrong, on trained networks whose circuit is known.

.venv/bin/python benchmarks/audit_errors.py tuning|held-out [heads|edges] [PROMPTS]

Thresholds are set on the tuning half. The networks are trained on the first run, and kept under runs/.
"""

import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file

import lesion

sys.path.append(str(Path(__file__).parents[1]))
from benchmarks import known_circuits as known
from benchmarks import known_edges

HALVES = {"tuning": range(0, 24, 2), "held-out": range(1, 24, 2)}
DESIGNS = {"heads": (known.Design, 600), "edges": (known_edges.Design, 1500)}
"""With their steps of training."""
MOST_MISFIT, ROUNDS = 0.01, 5
# A dropped member must carry this share of the behaviour by design.
MUCH = 0.2


@dataclass(frozen=True)
class Claim:
    kind: str
    members: list
    """Heads by their numbers, or edges by their names."""
    at_fault: tuple = ()
    named_in: str = ""
    """The key of the summary that should name those at fault, and no others."""


def claims(design: known.Design, rng: np.random.Generator) -> Iterator[Claim]:
    """The true circuit twice, and one mutation of each kind."""
    circuit = design.circuit
    yield from [Claim("true", circuit)] * 2
    added = tuple(rng.choice(design.idle, min(rng.integers(1, 4), len(design.idle)), replace=False).tolist())
    yield Claim("idle members added", sorted([*circuit, *added]), added, "idle")
    if len(circuit) > 1:
        dropped = rng.choice([member for member, share in design.shares.items() if share >= MUCH]).item()
        yield Claim("member dropped", [each for each in circuit if each != dropped], (dropped,), "missing")
    yield Claim("other heads", design.elsewhere(rng))
    yield Claim("text member added", sorted([*circuit, design.for_text]), (design.for_text,), "general")


def judge(model: lesion.Model, design: known.Design, claim: Claim, n: int, seed: int) -> dict[str, object]:
    circuit, text = [*map(design.name, claim.members)], known.ordinary_text(seed)
    result = lesion.audit(
        model, design.prompts(n, seed), circuit=circuit, text=text, seed=seed, progress=False
    )
    named, at_fault = set(result.summary.get(claim.named_in, ())), set(map(design.name, claim.at_fault))
    checks = result.tables["checks"].set_index("check")
    row = {"network": design.seed, "seed": seed, "claim": claim.kind, "verdict": result.summary["verdict"]}
    row |= {"named": at_fault <= named, "exactly": at_fault == named} if at_fault else {}
    return row | result.summary["checks"] | checks["effect"].add_suffix("_effect").to_dict()


def network(members: str, design: known.Design) -> torch.nn.Module:
    if not (path := Path(f"runs/known-{members}/{design.seed}.safetensors")).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(known.train(design, DESIGNS[members][1]).state_dict(), path)
    (trained := known.blank(design.seed)).load_state_dict(load_file(path))
    return trained


def on_network(members: str, n: int, rounds: int, seed: int) -> list[dict[str, object]]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    trained = network(members, design := DESIGNS[members][0].drawn(seed))
    misfit = known.misfit(trained, design)
    print(f"{seed}: {', '.join(design.wirings)}; misfit {misfit:.1%}", file=sys.stderr, flush=True)
    if misfit > MOST_MISFIT:  # Its circuit is not known after all.
        return []
    model, rng = lesion.wrap(trained, known.tokenizer()), np.random.default_rng(seed)
    made = [claim for _ in range(rounds) for claim in claims(design, rng)]
    return [judge(model, design, claim, n, 100 * seed + i) for i, claim in enumerate(made)]


def main(half: str, members: str = "heads", n: str = "128", rounds: str = str(ROUNDS)) -> None:
    with ProcessPoolExecutor(2) as pool:
        found = pool.map(partial(on_network, members, int(n), int(rounds)), HALVES[half])
        table = pd.DataFrame([row for rows in found for row in rows])
    table.to_csv(f"runs/audit-errors-{half}-{members}-{n}.csv", index=False)
    mutated = table[table["claim"] != "true"].assign(claim="all mutations")
    both = pd.concat([table, mutated], ignore_index=True)
    named = both.groupby("claim")[["named", "exactly"]].sum()
    print(pd.crosstab(both["claim"], both["verdict"], margins=True).join(named).iloc[:-1].to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])

"""How often `lesion.probe` gives each verdict on planted networks: `python -m benchmarks.verdicts`."""

import sys
from collections import Counter

import lesion
from tests.probes import network, prompts


def main() -> None:
    counts: dict[str, Counter[str]] = {}
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 100):
        model, rows = network(seed), prompts(200, seed)
        # With no answers and no other columns, nothing can be held fixed.
        bare = [{"prompt": row["prompt"], "colour": row["colour"]} for row in rows]
        for case, given, target in (
            ("used", rows, "key"),
            ("unused", rows, "colour"),
            ("unused, with no other column", bare, "colour"),
            ("absent", rows, "coin"),
        ):
            result = lesion.probe(model, given, target=target, untrained=False, seed=seed, progress=False)
            counts.setdefault(case, Counter())[result.summary["verdict"]] += 1
    for case, verdicts in counts.items():
        print(f"{case}: {dict(verdicts)}")


if __name__ == "__main__":
    main()

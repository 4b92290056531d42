"""How often `lesion.probe` gives each verdict on planted networks: `python -m benchmarks.verdicts`."""

import sys
from collections import Counter

import lesion
from tests.probes import cases, network


def main() -> None:
    counts: dict[str, Counter[str]] = {}
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 25):
        model = network(seed)
        for case, given, target in cases(seed):
            result = lesion.probe(model, given, target=target, untrained=False, seed=seed, progress=False)
            counts.setdefault(case, Counter())[result.summary["verdict"]] += 1
    for case, verdicts in counts.items():
        print(f"{case}: {dict(verdicts)}")


if __name__ == "__main__":
    main()

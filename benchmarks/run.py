"""Run the speed benchmarks, each in a new process, and print one table of ratios. See `make bench`.

Each one's rows are kept under build/bench, so they can be run one at a time and still make one table.
"""

import argparse
import json
import platform
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import psutil
from timing import Row

ROOT = Path(__file__).parents[1]
KEPT = ROOT / "build" / "bench"
# By name: the module, its function that gives rows, and the options that the function needs.
BENCHMARKS = {
    "heads": ("speed", "short_prompts", ()),
    "heads-long": ("speed", "long_prompts", ()),
    "patching": ("patching", "rows", ()),
    "retrieval": ("retrieval", "rows", ()),
    "ridge": ("ridge", "rows", ()),
    "spectrum": ("spectrum_speed", "rows", ("text",)),
    "adaptation": ("adaptation", "rows", ("dictionary", "text")),
}
PACKAGES = ("torch", "transformers", "transformer-lens", "nnsight", "scikit-learn")


def measure(name: str, inputs: list[str]) -> dict[str, object]:
    import torch

    module, function, _ = BENCHMARKS[name]
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    setup = f"commit {commit()}, {processor()}, {torch.get_num_threads()} threads, {versions}"
    start, before = time.perf_counter(), others_seconds()
    rows = list(getattr(import_module(module), function)(*inputs))
    if (cores := (others_seconds() - before) / (time.perf_counter() - start)) > 0.15:
        setup += f"; DISTURBED: other processes used {cores:.2f} cores"
    return {"setup": setup, "rows": rows}


def others_seconds() -> float:
    """The processor time that all other processes have used."""
    machine = psutil.cpu_times()
    return machine.user + machine.system + getattr(machine, "nice", 0) - time.process_time()


def commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or "unknown"


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:,.0f} s"


def table(rows: list[Row]) -> str:
    """Markdown. The ratio is the other's time over lesion's, so above 1 lesion is faster."""
    lines, last = ["| Job | lesion | Beside | Its time | Ratio |", "|---|---|---|---|---|"], None
    for row in rows:
        ours = f"{row.job} | {duration(row.ours)}" if (row.job, row.ours) != last else "|"
        ratio, last = row.theirs / row.ours, (row.job, row.ours)
        shown = format(ratio, ".2f" if ratio < 2 else ".1f" if ratio < 10 else ".0f")
        lines.append(f"| {ours} | {row.other} | {duration(row.theirs)} | {shown}× |")
    return "\n".join(lines)


def show() -> None:
    paths = {name: KEPT / f"{name}.json" for name in BENCHMARKS}
    kept = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    print(table([Row(*row) for own in kept.values() for row in own["rows"]]), end="\n\n")
    for setup in dict.fromkeys(own["setup"] for own in kept.values()):
        print(f"{', '.join(name for name in kept if kept[name]['setup'] == setup)}: {setup}")
    for name, (_, _, needs) in BENCHMARKS.items():
        if name not in kept:
            print(f"{name}: not run" + (f" (it needs --{' and --'.join(needs)})" if needs else ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--text", help="a file of ordinary text, with 90,000 tokens or more")
    parser.add_argument("--dictionary", help="a TopK SAE for GPT-2")
    parser.add_argument("--table", action="store_true", help="run nothing, and print what was kept")
    options = parser.parse_args()
    for name in options.names:
        if name not in BENCHMARKS:
            parser.error(f"{name!r} is not one of {', '.join(BENCHMARKS)}")
        if missing := [need for need in BENCHMARKS[name][2] if not getattr(options, need)]:
            parser.error(f"{name} needs --{missing[0]}")

    KEPT.mkdir(parents=True, exist_ok=True)
    for name in [] if options.table else options.names or BENCHMARKS:
        inputs = [getattr(options, need) for need in BENCHMARKS[name][2]]
        if all(inputs):
            print(f"Running {name}...", file=sys.stderr, flush=True)
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                (KEPT / f"{name}.json").write_text(json.dumps(pool.submit(measure, name, inputs).result()))
    show()


if __name__ == "__main__":
    main()

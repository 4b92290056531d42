"""What three layers of GPT-2's spectrum cost beside their forward passes, and the process's peak memory.

Usage: spectrum_speed.py TEXT [WINDOWS]. The text needs 210,000 tokens.
"""

import resource
import subprocess
import sys
import time

import lesion
from lesion.engine.runner import Runner


def one(text: str, windows: int) -> None:
    model, fit, watch, passes = lesion.load("openai-community/gpt2"), lesion.fit_spectrum, Runner.watch, []

    def timed(*arguments, **options):
        """A pass ends after the last layer that is fitted, and its watchers only keep a reference."""
        start = time.perf_counter()
        watch(*arguments, **options)
        passes.append(time.perf_counter() - start)

    Runner.watch = timed
    start = time.perf_counter()
    result = fit(model, text, windows=windows, progress=False)
    total, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{result.summary['n_tokens']:,} tokens: {total:.1f} s, {sum(passes):.1f} s in forward passes, "
        f"{total / sum(passes):.2f}×; {peak:.2f} GB. {result.summary['finding']}",
        flush=True,
    )


if __name__ == "__main__":
    if len(sys.argv) > 2:
        one(sys.argv[1], int(sys.argv[2]))
    else:
        for count in ("160", "512", "1600"):
            subprocess.run([sys.executable, __file__, sys.argv[1], count], check=True)

"""What three layers of GPT-2's spectrum cost beside their forward passes, and the process's peak memory.

`make bench` runs the default size. For three sizes: spectrum_speed.py TEXT, which needs 210,000 tokens.
"""

import resource
import subprocess
import sys
import time

from timing import Row

import lesion
from lesion.engine.forward.runner import Runner


def rows(text: str, windows: int = 512) -> list[Row]:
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
        file=sys.stderr,
    )
    job = f"Spectrum of three layers, {result.summary['n_tokens']:,} tokens"
    return [Row(job, total, "Its forward passes alone", sum(passes))]


if __name__ == "__main__":
    if len(sys.argv) > 2:
        rows(sys.argv[1], int(sys.argv[2]))
    else:
        for count in ("160", "512", "1600"):
            subprocess.run([sys.executable, __file__, sys.argv[1], count], check=True)

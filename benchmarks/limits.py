"""What it costs to refuse a file of prompts that is past a limit. Each run is a whole command.

.venv/bin/python benchmarks/limits.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, repeat
from pathlib import Path

SIZE = 253 * 10**6
SHORT, LONG = "The capital of France 🇫🇷 is", "word " * 480 + "🙂"


def filled(line: str, before: str = "", after: str = "", size: int = SIZE) -> Iterable[str]:
    return chain([before], repeat(line, size // len(line.encode())), [after])


def record(text: str) -> str:
    return json.dumps({"prompt": text, "answer": "Paris"}, ensure_ascii=False)


FILES: dict[str, Callable[[], Iterable[str]]] = {
    "short.csv": lambda: filled(f"{SHORT},Paris\n", "prompt,answer\n"),
    "long.csv": lambda: filled(f'"{LONG}",Paris\n', "prompt,answer\n"),
    "long.tsv": lambda: filled(f'"{LONG}"\tParis\n', "prompt\tanswer\n"),
    "short.txt": lambda: filled(f"{SHORT}\n"),
    "long.jsonl": lambda: filled(f"{record(LONG)}\n"),
    "short.json": lambda: filled(f"{record(SHORT)},", "[", "{}]"),
    "wrapped.json": lambda: filled(f"{record(LONG)},", '{"prompts": [', "{}]}"),
    "one cell.csv": lambda: filled("word ", "prompt\n🙂"),
    "600 MB.csv": lambda: filled(f"{LONG}\n", "prompt\n", size=6 * 10**8),
}


def write(path: Path) -> None:
    if path.suffix == ".parquet":
        import pandas as pd

        rows, text = (5 * 10**6, SHORT) if "rows" in path.name else (10**5, LONG * 2)
        pd.DataFrame({"prompt": [text] * rows}).to_parquet(path)
        return
    with path.open("w", encoding="utf-8") as file:
        file.writelines(FILES[path.name]())


def main() -> None:
    for name in (*FILES, "many rows.parquet", "480 MB unpacked.parquet"):
        with tempfile.TemporaryDirectory() as folder:
            with ProcessPoolExecutor(1) as pool:  # A child's peak memory starts at its parent's.
                pool.submit(write, Path(folder, name)).result()
            command = [sys.executable, "-m", "lesion", "sweep", "openai-community/gpt2", "--prompts", name]
            start = time.perf_counter()
            with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as child:
                message, usage = child.stderr.read(), os.wait4(child.pid, 0)[2]
            seconds, peak = time.perf_counter() - start, usage.ru_maxrss / 1e6
            print(f"{name}: {seconds:.1f} s, {peak:.2f} GB. {message.strip()}")


if __name__ == "__main__":
    main()

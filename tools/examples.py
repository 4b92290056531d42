"""Run the docs' code blocks, and compare what they print with the `text` block under each.

python tools/examples.py [--update] [--folder DIR] PAGE ...

A page's `python` blocks share their names. They and its `sh` blocks run in order, in a new folder that has a
copy of `examples/`. A block under a comment `<!-- not run: WHY -->` is skipped. Only the standard library is
imported here, so that any environment with lesion in it can run this.
"""

import argparse
import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build" / "examples"
BLOCK = re.compile(
    r"(?P<skip><!-- not run: [^\n]+ -->\n)?^```(?P<language>python|sh)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
NUMBER = re.compile(r"(?<![\w.@])[-+−]?(\d+\.\d+|\d+(?=%))")


@dataclass(frozen=True)
class Ran:
    block: re.Match[str]
    output: str
    seconds: float

    @property
    def agrees(self) -> bool:
        """A block with no output under it only has to run."""
        return self.block["output"] is None or alike(self.block["output"], self.output)


def alike(shown: str, printed: str) -> bool:
    """The same words. A measured number may be one off in its last or third decimal, as on another CPU."""
    if NUMBER.sub("#", shown).split() != NUMBER.sub("#", printed).split():
        return False
    for pair in zip(NUMBER.finditer(shown), NUMBER.finditer(printed), strict=True):
        first, second = (float(number[0].replace("−", "-")) for number in pair)
        if abs(first - second) > 1.01 * 10 ** -min(len(pair[0][1].partition(".")[2]), 3):
            return False
    return True


def _python(code: str, names: dict[str, object]) -> str:
    # From a file, since nnsight reads the source of a `with` block.
    file = Path(f"block-{len(list(Path().glob('block-*')))}.py").resolve()
    file.write_text(code, encoding="utf-8")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(code, file, "exec"), names)
    return printed.getvalue()


def _shell(code: str) -> str:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-e", "-c", code]
    done = subprocess.run(command, env=os.environ | {"PATH": path}, stdout=subprocess.PIPE, check=True)
    return done.stdout.decode()


def run(page: Path, folder: Path) -> list[Ran]:
    text, names, done = page.read_text(encoding="utf-8"), {"__name__": "__main__"}, []
    shutil.copytree(ROOT / "examples", folder / "examples")
    with contextlib.chdir(folder):
        for block in BLOCK.finditer(text):
            if not block["skip"]:
                start, code = time.perf_counter(), block["code"]
                printed = _python(code, names) if block["language"] == "python" else _shell(code)
                done.append(Ran(block, _wrapped(printed), time.perf_counter() - start))
    return done


def _wrapped(printed: str) -> str:
    """As a terminal shows a finding. A table's row goes on under its last column."""
    lines = []
    for line in printed.splitlines():
        indent = " " * len(re.match(r"(.*  )?", line.rstrip())[0])
        lines.append(textwrap.fill(line, 84, subsequent_indent=indent, break_on_hyphens=False) + "\n")
    return "".join(lines)


def updated(text: str, done: list[Ran]) -> str:
    for ran in reversed(done):
        if ran.block["output"] is not None:
            text = text[: ran.block.start("output")] + ran.output + text[ran.block.end("output") :]
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pages", nargs="+", type=Path)
    parser.add_argument("--update", action="store_true", help="write the outputs into the pages")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="each page replaces a subfolder of this")
    options, stale = parser.parse_args(), 0
    for page in options.pages:
        shutil.rmtree(folder := options.folder / page.parent.name / page.stem, ignore_errors=True)
        done = run(page, folder)
        for ran in done:
            print(f"{page.name}: {ran.seconds:.0f} s: {ran.block['code'].splitlines()[0]}", flush=True)
            if not (ran.agrees or options.update):
                print(f"The page shows:\n{ran.block['output']}But this prints:\n{ran.output}")
                stale += 1
        if options.update and done:
            page.write_text(updated(done[0].block.string, done), encoding="utf-8")
    sys.exit(f"{stale} blocks print something else. If that is right, pass --update." if stale else 0)


if __name__ == "__main__":
    main()

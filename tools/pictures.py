"""Draw the docs' pictures from the results that `tools/examples.py` left.

`pictures/NAME.FIGURE.png` is that figure of the page's result `runs/NAME`. The figure `report` is the top of
its report, and `pictures/NAME.circuit.svg` is its diagram.
"""

import base64
import re
import shutil
import tempfile
from pathlib import Path

import lesion
from lesion.report.style import styled
from tests.report import chromium
from tools.examples import FOLDER, ROOT


def screenshot(report: Path) -> bytes:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        with chromium.opened(chromium.find(), profile) as tab:
            tab.load(report, width=980)
            bottom = tab.evaluate("document.querySelectorAll('section')[1].offsetTop")
            clip = {"x": 0, "y": 20, "width": 965, "height": bottom - 40, "scale": 1}
            shot = tab.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(shot["data"])


def main() -> None:
    for page in sorted(ROOT.glob("docs/*.md")):
        for link in re.finditer(r"pictures/([\w-]+)\.(\w+)\.(png|svg)", page.read_text(encoding="utf-8")):
            result, figure, target = (
                FOLDER / "docs" / page.stem / "runs" / link[1],
                link[2],
                page.parent / link[0],
            )
            if not result.exists():
                print(f"Not drawn, since {page.name} has not been run: {link[0]}")
            elif link[3] == "svg":
                shutil.copyfile(result / f"{figure}.svg", target)
            elif figure == "report":
                target.write_bytes(screenshot(result / "report.html"))
            else:
                with styled():
                    lesion.load_result(result).figures()[figure].savefig(target, dpi=110)


if __name__ == "__main__":
    main()

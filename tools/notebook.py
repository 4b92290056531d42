"""Write the tutorial as a notebook, with the outputs that its page shows."""

import nbformat
from nbformat import v4

from tools.examples import BLOCK, ROOT

PAGE = ROOT / "docs" / "tutorial.md"


def notebook() -> str:
    text, cells, start = PAGE.read_text(encoding="utf-8"), [], 0
    for block in BLOCK.finditer(text):
        outputs = [v4.new_output("stream", text=block["output"])] if block["output"] else []
        cells.append(v4.new_markdown_cell(text[start : block.start()].strip()))
        cells.append(v4.new_code_cell(block["code"].strip(), outputs=outputs))
        start = block.end()
    cells.append(v4.new_markdown_cell(text[start:].strip()))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"  # Random by default.
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = [cell for cell in cells if cell.source]
    return nbformat.writes(v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})) + "\n"


if __name__ == "__main__":
    PAGE.with_suffix(".ipynb").write_text(notebook(), encoding="utf-8")

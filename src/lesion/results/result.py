"""What every method returns."""

import html
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from lesion.report.record import Record
from lesion.results import folder, storage

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(eq=False, repr=False, kw_only=True)
class Result(Record):
    """The outcome of one analysis. It needs no model to be read, drawn or saved.

    In a notebook, it shows its report.

    Attributes:
        kind: The command's name.
        summary: The headline values. `finding` gives them in words.
        tables: pandas DataFrames, by name.
        arrays: NumPy arrays, by name. Most have a value for each prompt.
        settings: The options.
        provenance: The model's revision, hashes of the weights and the inputs, versions and the seed.
        warnings: Cautions in plain words.
    """

    _attachments: dict[str, Callable[[Path], None]] = field(default_factory=dict)
    """By its name, what writes each of the result's subfolders."""

    def __post_init__(self) -> None:
        # Now, since the working folder may have changed by the time that the result is saved.
        given = folder.named_inputs(self.settings)
        self._inputs = [os.path.abspath(os.path.expanduser(name)) for name in given]  # noqa: PTH100, PTH111

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the result and its `report.html` as a folder, whole or not at all. Returns the folder.

        A folder that is not empty needs `overwrite`. Even then only files that a result wrote are replaced,
        and never this one's input. Any that may have been edited are moved to the subfolder `kept`.
        """
        from lesion.report import page

        target, files = Path(path).expanduser(), page.files(self)
        models = self.provenance.get("models") or [self.provenance["model"]]
        folder.check_apart(
            target,
            [*storage.file_names(self.tables), *self._attachments, *files],
            inputs=self._inputs,
            weights=[model["name"] for model in models] + self.provenance.get("folders", []),
        )
        with folder.staged(target, overwrite=overwrite) as staging:
            storage.write(staging, vars(self), files)
            (staging / storage.REPORT).write_text(self.to_html(), encoding="utf-8")
        return target

    def to_html(self) -> str:
        """The report, as one page that needs no network."""
        from lesion.report import page  # matplotlib takes a while to import.

        return page.render(self)

    def figures(self) -> "dict[str, Figure]":
        """The report's figures, by name."""
        from lesion.report import page

        return page.figures(self)

    def _repr_html_(self) -> str:
        # A frame keeps the report's styles out of the notebook's.
        page = html.escape(self.to_html())
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:720px;border:0"></iframe>'

    def __repr__(self) -> str:
        return f"<lesion.Result {self.kind}: {self.summary.get('finding', '')}>"


def load_result(path: str | os.PathLike[str]) -> Result:
    """Open a folder that `Result.save` or a command wrote, in this or any earlier release."""
    return Result(**storage.read(Path(path).expanduser()))

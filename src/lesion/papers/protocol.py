"""What a paper's protocol is given."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lesion.data.corpus.corpus import Corpus
from lesion.engine.model.model import Model
from lesion.errors import LesionError
from lesion.papers.claims import Log
from lesion.progress import Progress

GPT2 = "openai-community/gpt2"


@dataclass(frozen=True)
class Run:
    loader: Callable[[str], Model]
    model: str | None = None
    """Run on this model alone, in place of the paper's."""
    full: bool = False
    seed: int = 0
    texts: Mapping[str, Corpus] = field(default_factory=dict)
    text_column: str | None = None
    data: str | None = None
    """A folder of benchmark files that cannot be shipped."""
    train: bool = False
    device: str = "cpu"
    """Where to train."""
    progress: Progress = field(default_factory=lambda: Progress(shown=True))
    log: Log = field(default_factory=Log)
    loaded: list[dict[str, Any]] = field(default_factory=list)
    """What the result records about each model."""

    @property
    def own_text(self) -> str:
        """The stand-in for real text, if the run has none."""
        return "" if "text" in self.texts else "the model's own text, for want of --text"

    def load(self, name: str) -> Model:
        model = self.loader(name)
        self.loaded.append(model.describe())
        return model

    def available(self, names: Iterable[str]) -> Iterator[tuple[str, Model]]:
        """One at a time. A gated or missing model must not cost the hours already spent on the others."""
        for name in names:
            try:
                model = self.load(name)
            except LesionError as error:
                self.log.warnings.append(f"{name} was skipped. {error}")
                continue
            yield name, model
            del model

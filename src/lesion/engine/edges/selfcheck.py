"""Wire a model for edge patching, and hold that against its own forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

from lesion.data.tokens.examples import Example
from lesion.engine.edges.pairs import Pairs
from lesion.engine.edges.patching import PatchedRun
from lesion.engine.edges.wiring import Wiring
from lesion.engine.forward.runner import running
from lesion.engine.model.anatomy import UnknownAnatomyError
from lesion.engine.model.model import Model
from lesion.engine.reference.selfcheck import check_logits, users_hooks
from lesion.errors import LesionError, quote


@contextmanager
def wired(model: Model, remedy: str = "") -> Iterator[Wiring]:
    """As `running`. It refuses a model in which all edges together do not give the ordinary logits."""
    size = model.hf_model.get_input_embeddings().weight.shape[0]
    a, b, c, d, e = ((size // 97 * step + step) % size for step in range(1, 6))
    examples = [Example(0, (a, b, c, d), donor=(a, e, d, b)), Example(1, (e, c), donor=(b, a))]
    hooked = users_hooks(model.hf_model)
    with running(model) as runner:
        try:
            if hooked:
                raise UnknownAnatomyError(f"a hook on {hooked[0]} would be bypassed. Remove it")
            pairs = Pairs(wiring := Wiring(runner), examples)
            found = PatchedRun(pairs, wiring.graph.real).logits
            check_logits(model, found, runner.forward(pairs.batch).cpu().double())
        except UnknownAnatomyError as error:
            raise LesionError(
                f"The edges of {quote(model.name, 200)} (architecture {model.hf_model.config.model_type}) "
                f"cannot be patched exactly, because {error}. {remedy}".strip()
            ) from None
        yield wiring

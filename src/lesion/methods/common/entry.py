"""From a function of a model and its options to the public function that takes keywords."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from lesion.engine.loading.loading import refreshed
from lesion.engine.model.model import Model
from lesion.methods.common.declaring import Option
from lesion.methods.common.options import Options
from lesion.results.result import Result

P = ParamSpec("P")
T = TypeVar("T", bound=Options)


class EntryPoint(Protocol[P, T]):
    run: Callable[[Model, T], Result]
    """The method itself, for a caller that has made its options already."""

    def __call__(self, model: Model, *args: P.args, **kwargs: P.kwargs) -> Result: ...


def entry_point(make: Callable[P, T]) -> Callable[[Callable[[Model, T], Result]], EntryPoint[P, T]]:
    """`make` is the method's class of options. It gives the signature, and the docstring's arguments."""
    declared = cast(type[Options], make).declared()

    def decorate(run: Callable[[Model, T], Result]) -> EntryPoint[P, T]:
        @functools.wraps(run, assigned=("__module__", "__name__", "__qualname__"))
        def public(model: Model, *args: P.args, **kwargs: P.kwargs) -> Result:
            return run(refreshed(model), make(*args, **kwargs))

        taken, first = inspect.signature(make).parameters, inspect.signature(run).parameters["model"]
        others = (taken[option.name].replace(annotation=first.empty) for option in declared)
        lines = ["model: From `lesion.load` or `lesion.wrap`.", *map(_described, declared)]
        wrapped = (textwrap.fill(x, 100, initial_indent=" " * 4, subsequent_indent=" " * 8) for x in lines)
        raises = "Raises:\n    LesionError: For bad input, with its cause."
        public.__doc__ = "\n".join([inspect.getdoc(run) or "", "", "Args:", *wrapped, "", raises])
        vars(public).update(
            run=run, __signature__=inspect.Signature([first, *others], return_annotation=Result)
        )
        return cast(EntryPoint[P, T], public)

    return decorate


def _described(option: Option[Any]) -> str:
    text = re.sub(r"--([a-z-]+)", lambda flag: f"`{flag[1].replace('-', '_')}`", option.help)
    names = (option.metavar or "").split("|")
    choices = f"One of {', '.join(names)}." * (len(names) > 1)
    return " ".join(filter(None, [f"{option.name}:", text, choices, option.python]))

"""From a function of a model and its options to the public function that takes keywords."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from lesion.data.tokens.examples import Example
from lesion.engine.jobs import job
from lesion.engine.jobs.calls import resumable
from lesion.engine.jobs.digests import digest
from lesion.engine.loading.loading import refreshed
from lesion.engine.model.model import Model
from lesion.engine.reference import plain
from lesion.engine.reference.selfcheck import users_hooks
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
            model, options = refreshed(model), make(*args, **kwargs)
            with _keeping_work(model, options):
                return run(model, options)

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


def _keeping_work(model: Model, options: Options) -> AbstractContextManager[None]:
    """A command keeps its own. A user's hook may hold any state, so no work under one is trusted again."""
    if job.is_running() or users_hooks(model.hf_model):
        return nullcontext()
    # These show a change that no weight does, such as an adapter that was switched off.
    logits = plain.logits(model, Example(0, (1, 2, 3)))
    plain_settings = {name: own for name, own in vars(options).items() if isinstance(own, str | int | float)}
    return resumable(digest([options.command, plain_settings, logits]), keep_text=options.keep_text)


def _described(option: Option[Any]) -> str:
    text = re.sub(r"--([a-z-]+)", lambda flag: f"`{flag[1].replace('-', '_')}`", option.help)
    names = (option.metavar or "").split("|")
    choices = f"One of {', '.join(names)}." * (len(names) > 1)
    return " ".join(filter(None, [f"{option.name}:", text, choices, option.python]))

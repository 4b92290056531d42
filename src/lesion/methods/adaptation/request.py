"""The options of an adaptation, checked before any model is needed."""

from dataclasses import dataclass

from lesion.errors import LesionError
from lesion.methods.common import old as options

METHODS = ("auto", "gae", "ridge", "bias")
TABLES = ("diagnosis", "features", "worst_tokens", "comparison", "candidates", "moved", "text")


@dataclass(frozen=True)
class Request:
    method: str
    rank: int | None
    penalty: float | None
    geometry_penalty: float | None
    tokens: int
    diagnose_only: bool
    length: int
    eval_windows: int
    seed: int


def read_request(
    *,
    method: str,
    rank: int | None,
    penalty: float | None,
    geometry_penalty: float | None,
    tokens: int,
    diagnose_only: bool,
    length: int,
    eval_windows: int,
    seed: int,
) -> Request:
    options.check_shared(seed=seed)
    options.check_choice("method", method, METHODS)
    options.check_count("number of tokens", tokens, 16)
    options.check_count("window length", length, 4)
    options.check_count("number of evaluation windows", eval_windows, 2)
    if rank is not None:
        options.check_count("rank", rank)
    if penalty is not None:
        options.check_number("penalty", penalty)
    if geometry_penalty is not None:
        options.check_number("geometry penalty", geometry_penalty, zero=True)
    if diagnose_only and (method, penalty, geometry_penalty) != ("auto", None, None):
        raise LesionError(
            "--diagnose-only fits nothing, so leave out --method, --penalty and --geometry-penalty."
        )
    return Request(
        method,
        None if rank is None else int(rank),
        None if penalty is None else float(penalty),
        None if geometry_penalty is None else float(geometry_penalty),
        int(tokens),
        bool(diagnose_only),
        int(length),
        int(eval_windows),
        int(seed),
    )

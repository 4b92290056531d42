"""The options of a training run, checked before any model is needed."""

from lesion.errors import LesionError
from lesion.methods.common import old as options
from lesion.sites import parse_site

TABLES = ("history", "features", "text")


def check_request(
    *,
    site: str | None,
    activation: str | None,
    features: int | None,
    k: int | None,
    tokens: int,
    epochs: int,
    learning_rate: float,
    tilt: float,
    invariance: float,
    init: object,
    boost: object,
    length: int,
    eval_windows: int,
    seed: int,
) -> None:
    options.check_shared(seed=seed)
    if site is not None:
        parse_site(site)
    if activation is not None:
        options.check_choice("activation", activation, ("topk", "relu"))
    for what, value in (("number of features", features), ("number of active features, k,", k)):
        if value is not None:
            options.check_count(what, value)
    options.check_count("number of tokens", tokens, 16)
    options.check_count("number of epochs", epochs)
    options.check_count("window length", length, 4)
    options.check_count("number of evaluation windows", eval_windows, 2)
    options.check_number("learning rate", learning_rate)
    options.check_number("tilt", tilt, zero=True)
    options.check_number("weight of the invariance penalty", invariance, zero=True)
    for wrong, message in (
        (
            site is None and init is None and boost is None,
            "Name the activation to learn, as in --site 6.resid_pre",
        ),
        (init is not None and boost is not None, "Give either --init or --boost"),
        (invariance and boost is not None, "Give either --invariance or --boost"),
        (
            init is not None and (activation, features, k) != (None, None, None),
            "--init keeps the dictionary's shape, so leave out --activation, --features and --k",
        ),
    ):
        if wrong:
            raise LesionError(f"{message}.")

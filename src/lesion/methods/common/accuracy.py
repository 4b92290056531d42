"""The shares of prompts that a model gets right, each under its own name."""

import numpy as np

from lesion.data.tokens.examples import Metric
from lesion.stats.bootstrap import Floats


def top_share(answer_metric: Metric, top_choice: Floats) -> float | None:
    """For a summary."""
    return None if answer_metric is Metric.KL else float(np.mean(top_choice))


def in_words(answer_metric: str, accuracy: float, top_choice: float | None) -> str:
    """A clause."""
    text = f"the {Metric(answer_metric).accuracy_label} on {accuracy:.0%} of the prompts"
    both = answer_metric == Metric.LOGIT_DIFFERENCE
    return f"{text} and is the top choice on {top_choice:.0%}" if both else text


def in_figures(answer_metric: str, accuracy: float, top_choice: float | None) -> str:
    """The same shares without their names, to follow `in_words`."""
    both = answer_metric == Metric.LOGIT_DIFFERENCE
    return f"{accuracy:.0%} and {top_choice:.0%}" if both else f"{accuracy:.0%}"

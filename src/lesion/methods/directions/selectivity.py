"""Did the search invent the direction? It is repeated where there is nothing to find (Arora et al., 2024)."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lesion.engine.forward.runner import running
from lesion.engine.model.model import Model
from lesion.methods.audit.verdicts import PASS, Check, judged, skipped
from lesion.methods.directions import fitting, steering
from lesion.methods.directions.classes import CONTRAST
from lesion.methods.directions.fitting import SiteValues
from lesion.methods.directions.options import DAS, MEAN, DirectionOptions
from lesion.methods.directions.swaps import Swaps
from lesion.stats.bootstrap import Floats
from lesion.stats.estimate import Estimate, ratios
from lesion.stats.seeds import stream


@dataclass(frozen=True)
class Repeats:
    """The search that was made, to be made again with something changed."""

    site: SiteValues
    rank: int
    training: Swaps
    testing: Swaps
    strength: float
    options: DirectionOptions

    def gains(self, label: str, method: str | None = None) -> Floats:
        """[P] of the held-out swaps, or in a contrast of steering, with what the search finds."""
        site, testing, progress = self.site, self.testing, self.options.progress.at(label)
        method, steps = method or self.options.method, self.options.steps or 0
        basis = site.fit(method, self.rank, self.training, steps, progress)
        if site.classes.mode == CONTRAST:
            gains: Floats = steering.responses(site, testing, [self.strength * site.vectors(basis)])[0]
            return gains
        arms = [(differences := site.differences(testing)) @ basis @ basis.T, 0 * differences]
        after, before = site.moved(testing, arms).metric
        return np.asarray(after - before)

    def relabelled(self) -> Floats:
        """With arbitrary tokens for answers. In a contrast, with the two answers changed round at random."""
        classes, site = self.site.classes, self.site
        if classes.mode != CONTRAST:
            vocabulary = min(site.runner.model.anatomy.vocabulary, len(site.runner.model.tokenizer))
            training, testing = (
                own.relabelled(classes.levels, vocabulary) for own in (self.training, self.testing)
            )
            return replace(self, training=training, testing=testing).gains("Training on arbitrary answers")
        found = []
        for draw in range(steering.CONTROLS):
            turned = stream(classes.dataset.seed, "turned pairs", draw).integers(
                2, size=len(classes.texts) // 2
            )
            places = np.arange(len(classes.texts)) ^ np.repeat(turned, 2)
            found.append(replace(self, site=replace(site, values=site.values[places])).gains(""))
        return max([*found, *(-own for own in found)], key=np.mean)

    def on(self, blank: Model) -> Floats:
        site, texts = self.site, np.arange(len(self.site.classes.texts))
        with running(blank) as runner:
            (values,) = fitting.read_values(runner, site.classes, [site.site], texts)
            return replace(self, site=values).gains("Training on an untrained model")


def selective(repeats: Repeats, gains: Floats, blank: Model | None) -> Check:
    """The effect is the share of the direction's [P] gains that the better of the controls does not get."""
    bootstrap, contrast = repeats.testing.bootstrap, repeats.site.classes.mode == CONTRAST
    if repeats.options.method is None:
        return skipped("The direction was given, so there is no search to repeat.")
    if not bootstrap.summarise(gains)[1] > 0:
        return skipped("It has no clear effect that the search could have invented.")
    controls = {"shuffled pairs" if contrast else "arbitrary answers": repeats.relabelled()}
    controls |= {"an untrained model": repeats.on(blank)} if blank else {}
    best = max(controls.values(), key=np.mean)
    effect, control = ratios(np.stack([gains - best, best]), gains, bootstrap)
    found = ", and ".join(
        f"{own.mean():z.2f} with {name}".replace("-", "−") for name, own in controls.items()
    )
    reading = f"It shifts the log-odds by {gains.mean():.2f} nats. The same search gives {found}."
    check = judged(reading, effect, control, (0, math.inf))
    if (
        check.verdict != PASS
        and repeats.options.method == DAS
        and (plain := repeats.gains("", MEAN).mean()) > gains.mean() / 2
    ):
        return skipped(f"{reading} But the difference of the means gives {plain:.2f}, and it is not trained.")
    return replace(check, control=Estimate(control.value)).advised(
        "The search can make up an effect of this size. Give more prompts, or use --method mean."
    )

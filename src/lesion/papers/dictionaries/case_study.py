"""Do the features that fire before a nationality or a first name write towards that class?"""

from collections.abc import Mapping

import numpy as np

from lesion.data.tokens.encoder import Encoder
from lesion.dictionaries.codes import Decoder, encode
from lesion.dictionaries.placing import Placed
from lesion.dictionaries.site_values import direct_logits, read_site
from lesion.engine.forward.runner import Runner
from lesion.papers.claims import Log
from lesion.papers.dictionaries.texts import CLASSES, class_prompts
from lesion.stats.bootstrap import Bootstrap


def measure_classes(
    log: Log, runner: Runner, encoder: Encoder, placed: Placed, decoders: Mapping[str, Decoder]
) -> None:
    """The attribution is the class's mean logit, less all tokens', for the features' summed direction."""
    for name, words in CLASSES.items():
        members = [encoder.raw(f" {word}")[0] for word in words.split()]
        prompts = [encoder.prefix + tuple(encoder.raw(text)) for text in class_prompts(name, log.seed)]
        lasts = np.cumsum([len(prompt) - 1 for prompt in prompts]) - 1
        codes = encode(placed.dictionary, *read_site(runner, placed.site, prompts)).codes[lasts]
        bootstrap, scores = Bootstrap(range(len(prompts)), log.seed), {}
        for method, decoder in decoders.items():
            logits = direct_logits(runner.model, placed.site.point, codes @ decoder.directions)
            scores[method] = (logits[:, members].mean(1) - logits.mean(1)).astype(np.float64)
            log.add(f"{name} {method}", *bootstrap.summarise(scores[method]))
        log.add(f"{name} GAE over fixed", *bootstrap.summarise(scores["GAE"] - scores["fixed"]))

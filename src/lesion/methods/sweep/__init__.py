"""What each part of a model does to a metric.

## Positions

`--at` and `--keys` take a list of [positions or spans](../inputs.md#names-of-units), and each is tried by
itself: `-1,subject` is two edits, and `-1+subject` is one. Two words are special.

- `all` edits every token at once. It is the default for heads, MLPs, neurons, experts and features.
- `each` tries every position in turn. It is the default for the residual and for routes. If the prompts
  differ in length it means their spans and the last token, or without spans the positions from the end that
  all of them have.

An answer of several tokens is run after the prompt. Only `all` and `continuation` reach those tokens, so a
patch at `-1` need not restore such an answer in full.

## Replacements

`--ablation` says what a unit's values become:

- `zero`: Zeros.
- `mean`: Their mean over the counterfactuals, or else the prompts, at
  [the tokens that play the same part](prompts.md#the-mean).
- `resample`: Those on the row's counterfactual, or else on another of the prompts.
- `restore`: The intact model's. It is for a run that `--noise` or other edits have disturbed.

By default, prompts with counterfactuals are patched from them, and all the built-in tasks but `ioi-coax` have
some. If a pair cannot be [lined up](prompts.md#pairs-of-unequal-length), the sweep names its row and stops.
Add spans, or pass `--ablation mean` or `--ablation zero`.

A route is what some queries read from some keys, in all heads of one layer. `zero` cuts it before the
softmax, so the other routes take up its weight, and a query with none left gives zeros. `mean` and `resample`
change the keys and values that those queries see there, and no other query's. For an attention knock-out on
prompts with counterfactuals, pass `--ablation zero`.

Queries and keys are edited after any norm and rotation. One from another position brings that position along.

With `--denoise` and the KL metric, the KL is measured from the prompt's distribution, so restoring lowers it.
Numbered positions then count the counterfactual's tokens.

Where the two texts differ, patching the residual stream in the first layers only swaps the text. The finding
says how deep that effect lasts, and names the largest cells elsewhere.

## On top of other edits

From Python, `edits` takes [edits](edits.md) that stay on throughout, and effects are measured from the metric
under them. A unit's own edit comes last. A `--window` is centred on the unit's layer, and an even one reaches
one further down.

`--noise subject` is causal tracing (Meng et al., 2022). It adds [`Edit.noise("embed@subject")`](edits.md),
and restores each unit from the intact run. Each prompt gets one draw of noise, so give many prompts. `share`
is then the part of the damage that is undone.

With edits, noise or a window, every unit is measured exactly, so narrow a sweep of neurons with `--layers`.
They do not go with `--to` or `--attribution`.

## Paths

With `--to`, a head's or MLP's edit reaches only the receivers (Wang et al. 2022). All later heads keep their
intact values, and the MLPs are recomputed unless you pass `--freeze-mlps`. The receivers then take the values
that they got in that run, and the rest of the model runs freely. Limiting a receiver to a position, as in
`L9H9.q@-1`, makes the sweep much faster.

## Attribution

`--attribution` splits the metric among the heads, the MLPs, the `embedding` and the `biases`. A part's
`contribution` is the first-order loss of the metric if its write to the logits alone were taken away, with
every norm held at the scale that it had. It counts every token of every answer. `effect` is its negative.
With no answers, the top token's log-probability stands in for the metric.

Each logit is weighted by the metric's slope in the intact model, and is taken before any cap or scale. The
contributions sum to `summary["logit"]`, the weighted logits. For one token against another, that is the logit
difference. Other metrics are curved, so their parts need not add up to them. A model with a hook that writes
to the residual stream is refused.

## The screen

Over 256 neurons, experts, features or routes, gradients estimate them all. The top 24, any that reach the top
20, and 8 random others are then measured exactly. If a random one is a leader, or the estimates are off by
over half, twice as many of both are measured, and so on until a round finds no leader.

For a route, the softmax is redone exactly and only what follows is linearised. That fails at the first token,
which holds most of the attention. So routes to it are always measured exactly, and so are cuts from the
second token, which leave only that route.

A sweep may have 1,000,000 units.

## The result

The table `scores` has a row for each unit:

- `unit`: Its [name](../inputs.md#names-of-units), which `lesion.Edit` accepts.
- `label`: The same, with a span's name for a position that is the whole span in every prompt. The finding and
  the report use it.
- `effect`, `low`, `high`: The mean and its 95% interval over prompts: by bootstrap, or by Student's t for an
  estimate.
- `rank`: By the size of the effect. Rows are in this order.
- `exact`: False where the row is a gradient estimate.
- `clear`: Whether an exact effect is significant: beyond the noise floor with 95% confidence, allowing for
  all units (Bonferroni).
- `layer`, `kind`, `number`, `position`, `key_position`: For pivoting. `number` is the head, neuron or
  feature, and −1 means none. Positions are text, and `summary["axes"]` has their order.
- `share`: The effect over the gap between prompts and counterfactuals, where that gap is clear.

In `summary`:

- `finding`, `top`: The outcome, and the ten largest units. The finding names the three largest of each sign,
  and says which are not `clear`.
- `metric`, `metric_before`: The metric's name, and the value that effects are measured from.
- `metric_clean`, `metric_counterfactual`: The intact model on the prompts and, when resampling, on their
  counterfactuals.
- `answer_metric`, `accuracy_clean`, `top_choice_clean`:
  [How often the intact model is right](#right-answers).
- `noise_floor`: How far the metric moves when the embeddings change in their last bit.
- `n_prompts`, `n_distinct_prompts`, `n_units`, `n_exact`, `n_clear`: Counts.
- `axes`, `screen`, `logit`: The positions tried; the screen's error; the sum of the contributions.
- `spans`, `swapped`: The span that holds each numbered position; the positions where a patch of the stream
  swaps the text in a tenth of the pairs or more.

The other tables are `prompts` and, after a screen, `screen`. The array `effects` is [exact units, prompts],
in the order of `scores.csv`.

### Right answers

In sweeps, backups and audits, `top_choice` is the share of prompts on which greedy decoding gives an answer,
with all its tokens. `accuracy` is the share on which the model is right. What that means depends on the
answers that are scored, which `answer_metric` names.

- `logit_difference`: The answer is likelier than the wrong answer. `top_choice` can be far lower.
- `log_probability`: The answer is the top choice, so the two are the same.
- `kl`: The top token is the intact model's, so it is 1 for that model. There is no `top_choice`.
"""

"""Test a dictionary on new text, and refit its decoder.

## The diagnosis

Each window's first token is left out of every figure, and is never replaced. Intervals are 95%, over
[documents or windows](text.md#windows).

- `fvu`: The share of the activations' variance that is left unexplained.
- `delta_ce`, `kl`: The rise in the model's loss, and its KL from the intact model, with the reconstruction
  spliced in. In nats a token.
- `gap`: The Frobenius distance between the projectors on the decoder's leading singular vectors and on the
  activations' principal components. `gap_chance` is that to a random subspace.
- `shift`: The distance between the two texts' second moments, over the reference's norm. `shift_floor` is
  what sampling alone gives.

The `verdict` is `degraded` if the error or the KL is over 1.25 times the reference's and clearly over it,
`holds` if both are clearly under 1.25 times, and else `inconclusive`. A dictionary that leaves 80% of the
reference unexplained never holds. Nor does one with a KL over 0.25 nats on the proxy, which may then be as
foreign to it as the new text. Against the proxy, `holds` says only that the new text does as well as the
model's own. The gap plays no part in it, since it is large on a dictionary's own text too.

## The methods

Each `method` gives another decoder:

- `fixed`: The input's.
- `bias`: A new output bias.
- `ridge`: Least squares on the frozen codes, pulled towards the old directions.
- `rotation`: GAE's first step: the decoder's leading subspace, turned onto the activations'. As in the
  authors' code, each direction then gets its length back, and 5% of the original is mixed in.
- `gae`: That, then least squares pulled towards the rotated decoder and towards the subspace.
- `chosen`: What is saved.

The paper's own setting is `--method gae --rank 64 --penalty 0.2 --geometry-penalty 0.1 --tokens 2048`. The
two penalties are its λ_pres and λ_geom. A narrow site gets a quarter of its width as the rank.

The text is split in three, [by group, document or passage](text.md#windows): to fit, to choose and to
measure. Each penalty is doubled or halved until the error on the second part stops falling. GAE is tried at a
twelfth, a third and two thirds of the width. The leaders are then spliced in. Of those that clearly lower the
KL without raising the error, and are within one standard error (or 1% of the input's KL) of the best, the one
that moves features least is chosen. If there is none, the dictionary stays as it is. The rows `ridge` and
`gae` keep the penalty with the lowest error, so that they compare fairly. With over 2,048 tokens, the search
uses that many, and its picks are fitted on all.

`cosine` is each direction's to its original, weighted by activation. For the causal metrics, the score is the
centred logit of the model's own choice after a window's first 32 tokens, and features are ranked by their
single effects. `ncomp` is the score lost without the top 1, 2, 4 … 128 features, as a share of what the whole
reconstruction adds to a zero vector. It is averaged over those counts, and the bias goes with the last
feature. `naopc` clips that mean to ±1, and `nsuff` keeps only those features. Prompts where that divisor is
under 0.1 are dropped. A damaged decoder can shrink it, so the `_common` columns divide by what the true
activation adds. Even those [can favour a poor reconstruction](../reproductions.md#dictionaries), so they play
no part in the choice.

## The result

In `summary`:

- `verdict`, `diagnosis`: As above. `NAME_reference` is the reference's value, and `fvu_ratio` and `kl_ratio`
  have intervals.
- `chosen`: The saved `method`, `rank` and penalties, its figures, the `reduction` of ΔCE as a share, and its
  `kl_change`.
- `rotation`: GAE's KL less the ridge refit's, with an interval. Below zero, the rotation helped.
- `dictionary`: Its `site`, `kind`, `activation` and size, whether it is `centred`, both errors under
  `centring`, and any estimated `scale`.
- `n_tokens`, `silent_in_fit`: Tokens fitted on, and the share of features that fired on none.
- `reference`: `given` or `proxy`.

The tables are:

- `diagnosis`: The text and the reference.
- `features`: Each feature's firing rate in both, and after a fit its `cosine` and `fired_in_fit`.
- `worst_tokens`: The tokens that add most error, each with its worst context.
- `comparison`: The six methods, on the third part, with `NAME_low` and `NAME_high`.
- `candidates`: Every fit that was tried, on the second part.
- `moved`: The 20 firing features that moved most, and the tokens that they promote before and after.

[`--no-text`](text.md#keeping-text-out-of-a-result) leaves out `features`, `moved`, `worst_tokens` and `text`.
"""

"""The Koopman spectrum of a layer, with error bars (Dhor and Chen, arXiv 2608.10172).

## The fit

The authors' code is not public, so each choice that is marked *ours* is lesion's own. A window's first token
is not fitted. `--control residual` first takes from u what Ψ(x) predicts of it, which gives `A + BK`, the fit
with no control. `--estimator median-of-means` solves once on the geometric median of 16 blocks' moments
(*ours*).

`--dictionary` chooses the observables:

- `spectral`: Half principal components, half random Fourier features at the median pairwise distance (the
  split and bandwidth are *ours*).
- `random`: Orthonormal directions, at most the model's width.
- An SAE: Its codes. It must be for `resid_pre` or `resid_post`, and is fitted at the layer that reads that
  site, or if you ask, the one that writes it.

Ψ is built and whitened on about 4,000 tokens of its own. One pass over the rest then sums every layer's
second moments in 16 blocks of windows, and no activation is kept. [Copies](text.md#copies) are left out, and
with 16 documents or more, each one's windows lie together. Layers whose moments would pass 4 GiB together
take further passes.

## Error bars

These are *ours*. The blocks are halved in 15 balanced ways, and each half is fitted. A disc's radius is
Student's 95% radius of an eigenvalue's moves between the whole and the halves, or the largest move if that is
more, plus the mean move as a bias. An eigenvalue is `resolved` if its disc touches no other. The discs cover
the sampling of the text, and not another draw of the observables.

The convergence curve fits disjoint parts of 1, 2, 4 and 8 blocks, leaving out sizes with under four tokens
for each regressor. The exponent is the slope of log distance in log tokens, and its interval comes from the
spread between pairs of parts. With only one size there is no exponent, and the result says that there is too
little text.

## Comparing two models

The distance is the mean gap between eigenvalues under Hungarian matching. Both conventions for the control
are tested, since the raw one absorbs much of a change in attention.

**A copy** has the same depth, width and tokens, and embeddings that correlate above 0.5: a fine-tuned, pruned
or rounded model. Both read the same text through the same observables. A layer `differs` if its distance
passes the `floor`, which a fresh sample of the text would pass one time in 20, anywhere among the layers and
conventions (*ours*). Each model runs on its own activations, so a layer may differ only because its input
does. `inheriting_layers` lists those where that is possible.

**An unrelated model** gets observables of its own, and layers are paired by relative depth. The floor is then
at least the distance between two draws of the observables. The two must have equally many independent
observables. There is no verdict, and `differs` is empty. Layers are ranked by `ratio`, and the summary's
`distance` ranks several models against one.

## The result

In `summary`:

- `layers`, `n_eigenvalues`, `n_resolved`, `median_error`: Over all layers.
- `exponent`, `exponent_low`, `exponent_high`: Of the largest matched distance, pooled over layers.
- `residual`, `residual_identity`: Means over layers.
- `text`, `n_tokens`, `n_windows`, `length`: Whether the text was `given` or `sampled`, and how much was
  fitted.
- `dictionary`: About the SAE, if there is one.
- `comparison`: The other `model`, whether it is `related` or `why_unrelated`, `differing_layers`,
  `inheriting_layers`, `ranking`, the mean `distance` and `ratio`, and `largest_ratio`.

The tables, and their columns:

- `eigenvalues`: `layer`, `real`, `imag`, `error` (the disc's radius), `mode`, `modulus`, `resolved`, and the
  nearest principal `component` with its `angle` in degrees.
- `convergence`: `layer`, `tokens` in each part, the `largest` and `mean` matched distance, the `bottleneck`
  distance, and the `matrix` distance `‖A₁ − A₂‖ / √size`.
- `comparison`: `layer`, `distance`, `floor`, `differs` and `ratio` for the `control` that is further over its
  floor; `other_layer`; `activation_distance`, which is how far x' moved over its spread, and `input_distance`
  for x; and `distance_`, `floor_` and `redrawn_` for `raw` and `residual`.
- `other_eigenvalues`: The other model's `layer`, `real`, `imag` and `error`.
- `text`: Some windows as tokens.

The table `layers` has these columns:

- `size`, `n_resolved`, `n_unstable`, `median_error`: `size` is lower than asked if some observables are not
  independent.
- `exponent`, with `_low` and `_high`; `exponent_mean`, `_bottleneck`, `_matrix`: For each distance.
- `residual`, with `_low` and `_high`: Invariance (*ours*): `‖Ψ' − AΨ − Bu‖ / ‖Ψ' − its mean‖`, whitened, with
  each half predicted from the other.
- `residual_identity`: The same for the guess Ψ' = Ψ.
- `condition`, `departure`, `median_angle`: Non-normality: the unit eigenvectors' condition number, Henrici's
  departure over ‖A‖, and the angle from modes to components.
- `bound`: The form of the paper's Theorem 6.1, with a constant that is *ours*: how far any eigenvalue could
  be off, 19 times in 20, if tokens were independent and the noise Gaussian. It is `condition` times a bound
  on the matrix's error, and [far wider](../reproductions.md#spectrum) than `error`.
- `gap`, `excitation`: The least distance between eigenvalues, and the least eigenvalue of the covariance of Ψ
  and u, each whitened.
- `kurtosis`, `kurtosis_lifted`: The largest excess kurtosis of any coordinate of x and of Ψ, on the tokens
  that Ψ was built on.

## Modes

[`lesion.Koopman`](python.md#koopman) has a layer's matrices. Its projectors come from the Schur form, so they
stay accurate where eigenvalues collide. A set of modes takes in any whose eigenvalues lie within 1e-4 of
theirs. A mode that is not `resolved` would be another direction on other text, so change a whole cluster at
once.

An intervention changes the layer's input by `C δΨ`, where `δΨ = (factor − 1) P (Ψ(x) − Ψ₀)`. P is the
projector. Ψ₀ is the mean, or with `patch=True` the lift on the counterfactual. The prediction is that the
layer's output moves by `C A δΨ`. That A is the raw control's under frozen attention, and the residual
control's under live attention. The fit leaves out each window's first token, so keep position 0 out of an
`edit`.

## Reduction

`Koopman.reduce(order)` is balanced truncation, weighted by the covariance of the writes. Modes that do not
decay are kept exactly, so `order` is at least their number. The weighting and the treatment of those modes
are ours.

What it returns has:

- `A`, `B`, `C`: The reduced system, for departures from the means. It has fewer than `order` coordinates if
  the writes reach no more.
- `n_unstable`, `hankel_values`: The modes kept exactly, and the Hankel singular values of the rest.
- `bound`: Twice the sum of the dropped values. For any sequence of writes, the output's root-mean-square
  error is at most this times that of the whitened writes.
- `unweighted_bound`: The classical bound at that order, times the writes' largest standard deviation.

The certificate is about the linear model applied again and again, and says nothing of the transformer.

## Limits

- With under 16 documents, the discs cover only other parts of those documents.
- A copy with whole layers removed counts as unrelated, and its layers are paired by relative depth.
- With [`--no-text`](text.md#keeping-text-out-of-a-result) and text of yours, the result has no matrices.
- Memory grows with the square of the model's width: 130 MB a layer for GPT-2, and 2.4 GB at a width of 4,096.
"""

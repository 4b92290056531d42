"""`lesion prune`: remove the heads that matter least, given those already gone.

## Compensation

`--compensation` says what a removed head becomes:

- `refit`: Its least-squares prediction from the layer's surviving heads and the bias, if there is one. The
  ridge penalty is 1% of each coordinate's variance.
- `mean`: Its mean output. This needs a bias in the projection, which GPT-2 and Pythia have and Llama has not.
- `none`: Zeros, as in the paper.

Both fits come from one pass of the dense model over the calibration text, without each window's first token.

## Methods

`sequential` is from Gong et al. (arXiv 2607.01940). Each step estimates every head's conditional
[energy](backups.md#scores) over all positions of about 1,536 calibration tokens, with the
[gradient screen](../architecture.md#the-differentiable-mask). It shortlists three times the heads that it
needs (one and a half times with the refit), measures those exactly on a quarter of the tokens, and removes
the lowest: about an eighteenth of all heads. Steps take turns with the windows. The ablation that is scored
is the compensated one, so a head that its neighbours predict well goes early.

The baselines score the dense model once and get the same compensation. Every method ranks heads across all
layers.

- `one-shot`: The first step's screened energies.
- `taylor`: The first-order change in a window's loss, as a mean absolute value over the first step's windows.
- `wanda`: The head's absolute projection weights, times the root mean square of what each input coordinate
  would lose.
- `magnitude`: The norm of the head's projection weights.
- `random`: The control, which always runs. Its loss is the mean of three draws, and its interval covers the
  text alone.

## The result

In `summary`:

- `removed`, `n_heads`, `sparsity`: The heads in order of removal, and their share.
- `perplexity_dense`, `perplexity_pruned`: On the held-out windows.
- `ratio`, `ratio_low`, `ratio_high`: Pruned over dense, with a 95% interval over
  [documents or windows](text.md#windows).
- `control`, `random_draws`: The `ratio` with random heads and the same compensation. Its `gain` is that over
  ours, with an interval and a `verdict`. `random_draws` has each draw's ratio.
- `ratio_uncompensated`: The ratio if the chosen heads are simply zeroed. Heads chosen with
  `--compensation none` do far better at that.
- `parameters_dense`, `parameters_pruned`: The original's count, and that of `compact/`.
- `best_baseline`: Its `method`, its `ratio`, and whether it is `worse`, `tied` or `better` by a paired
  interval.
- `text`, `n_windows`, `n_eval_windows`, `length`: Whether the calibration text was `given` or `sampled`, and
  how much was used.

The table `curve` has our choice at a third, two thirds and all of the sparsity, and the others at all of it.
`removed` has each head's step and exact energy, and `text` the first held-out windows. The array `losses` is
[rows of `curve`, windows] in nats a token, and `dense` is the dense model's.

## Limits

- `Result.save` refuses if the model's weights have changed since the run.
- A transformers config has one head count for all layers, which is why `compact/` needs `load_pruned`. With
  `--even`, plain `from_pretrained` loads it if the config has a `head_dim` of its own. Those of GPT-2 and
  Pythia have not.
- A KV group's keys and values go only with its last head. Where the groups of a layer keep unequal numbers of
  heads, the smaller are filled up with heads that have no weights.
- Some attentions cannot work on fewer heads: Phi-3 reads the count from its config, and OLMo 2 norms all
  heads together. Their projections shrink as far as is exact, but their KV cache does not.
- A model whose code is not part of transformers gets no `compact/`.
- Adapters must be merged first. Quantised projections are refused, and so are weights that were offloaded
  without a device map.
- Memory grows with the square of a layer's width, for every layer at once.
"""

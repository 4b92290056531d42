"""SAEs and transcoders: the type, its file formats, its place in a model, and a trainer.

## Files

`--dictionary` takes a folder, a file in it, a saved result, or `OWNER/REPOSITORY/SUBFOLDER` on the hub. For
Qwen Scope, name the layer's file in place of a subfolder. From Python it may also be a `Result` that holds a
dictionary.

- SAELens, old and new (`cfg.json`, `sae_weights.safetensors`): ReLU, TopK, AbsTopK, BatchTopK, JumpReLU and
  gated SAEs; ReLU, TopK and JumpReLU transcoders, with or without a skip term. The site comes from
  `hook_name`.
- sparsify (`cfg.json`, `sae.safetensors`): TopK, signed and groupmax SAEs and transcoders, with or without a
  skip term. The site comes from the folder's name.
- Gemma Scope (`params.npz`): JumpReLU SAEs and transcoders. The site comes from the names of its repository
  and folders, else `--site`.
- Gemma Scope 2 (`config.json`, `params.safetensors`): The same as Gemma Scope, with or without a skip term.
  The site comes from `hf_hook_point_in`, else the names of its folders.
- Llama Scope (`hyperparams.json`, `checkpoints/final.safetensors`): JumpReLU SAEs. The site comes from
  `hook_point_in`.
- Qwen Scope (`layerN.sae.pt`): TopK SAEs. k is in the repository's name, so keep that folder. The site comes
  from the file's name.
- dictionary_learning (`config.json`, `ae.pt`): ReLU, TopK, BatchTopK, Matryoshka, JumpReLU and gated SAEs.
  The site comes from a `submodule_name` like `resid_post_layer_12`, else `--site`.

Tiny files written by sae-lens 6.60.9, eai-sparsify 1.3.3 and dictionary-learning 0.1.0 give those libraries'
codes and outputs to 1e-5, and so do lesion's files when the first two load them. Tiny files in the four Scope
layouts give what SAELens's loaders for those suites give. `tests/fixtures/dictionaries/make.py` makes the
comparison. No published dictionary has been run.

An unknown activation or tensor is refused, and so is an unknown switched-on field in a SAELens 6 or sparsify
config. Also refused: covariance whitening, single-head SAEs, SAEs on an MLP's input, crosscoders, cross-layer
transcoders, and Llama Scope's transcoders and R1 series. BatchTopK runs on its learned threshold. No file is
unpickled beyond plain tensors.

lesion writes float32, in SAELens's format. It uses sparsify's if the input had it and its codes are not
signed, and for TopK transcoders that it trains. The config gains a field `lesion`, with `site`, `centred` and
`boosts`, which sparsify drops with a note. Where a format subtracts the decoder's bias from the input, a
change of that bias is folded into the encoder's, so the codes stay the same.

## Sites

- `6.resid_pre`, `6.resid_mid`, `6.resid_post`, `6.attn_out`, `6.mlp_out`: An SAE on the stream or on a write
  to it.
- `6.heads`, `6.neurons`: An SAE on all heads' outputs side by side, or on the MLP's neurons.
- `6.mlp_in`: A transcoder from the MLP's own input to `6.mlp_out`, as in sparsify.
- `6.mlp_normalized`: The same from the norm's output before its gain and bias: `ln2.hook_normalized`, as in
  Gemma Scope.
- `6.mlp_resid`: The same from the stream before that norm.

TransformerLens's hook names and module names such as `layers.6.mlp` are accepted too. A `--site` that
contradicts the file is an error. A Gemma Scope file that has lost its folders is a transcoder only if
`--site` names a transcoder's input. If you name the site, or the dictionary leaves over half of the variance
unexplained, lesion tries the other layers and sites and names one that fits much better.

## What a file leaves out

Some published files lack a setting that changes their codes. lesion finds it from the activations on the
reference text or the prompts, and records it in what it writes.

**Scale.** SAELens can train on activations that are scaled to a mean norm of √width, which it calls
`expected_average_only_in`. For some SAEs it keeps the factor in its own registry. lesion estimates it from
the mean norm, folds it into the weights, and reports it as `scale` with a warning. If the SAE fits much
better unscaled, the factor was folded in already. The estimate
[can be well off](../accuracy.md#dictionaries). For the exact codes, load the SAE in SAELens and save it
again. A SAELens file that mentions no scaling, and leaves over half of the variance unexplained, is also
tried with that factor and with each token scaled to one norm.

**Input.** `ln2.hook_normalized` comes before the norm's gain and bias in some versions and settings of
TransformerLens, and after them in others. Early sparsify files do not say whether they are transcoders. In
both cases lesion tries both readings and takes the better, unless `--site` names one.

**Centring.** In a LayerNorm model, TransformerLens by default takes each token's own mean out of the stream,
and files often do not say whether they were trained so. Unless the file rules it out, lesion tries both. It
centres if that is clearly better, and reports both errors. It does not undo TransformerLens's folding of
value biases, which shifts `heads`.

## Features as units

Editing a feature adds its change times its direction to the site. The reconstruction error stays in the
model, so with no edit the model is exact. `summary["dictionary"]["fvu"]` says how much of the variance on the
prompts is in that error, which belongs to no feature.

- A prompt's first token has no features.
- Features that never fire on the prompts or their counterfactuals are left out, also from the controls. Those
  are not matched by firing rate, which makes them easier to beat.
- Otherwise features are treated as neurons are: screened with gradients, with the leaders measured exactly.
- Removing a feature does not change the others of its dictionary, and a dictionary before the primaries
  cannot react to their loss.
- A backup must gain on the typical prompt, so a feature that fires on few of them is missed.
"""

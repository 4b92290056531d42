"""Train an SAE or a transcoder.

## Training

Each feature starts near one token's activation, and its direction keeps its length. Batches have 512 tokens.
The step rises over the first twentieth of the run and falls to zero over the second half.

- Without `--text`, the model writes its own, as in FaithfulSAE.
- With `--init`, thresholds, gates and skip terms stay fixed.
- The output of a `--boost` dictionary is to be added to that of the first, and lesion's other commands refuse
  it.
- `--tilt T` minimises `log mean exp(T · error) / T`, with errors as shares of the variance.

Activations go to disk, under `$HF_HOME/assets/lesion/training`: 4 bytes × width × tokens, and twice that with
a transcoder, `--init` or `--boost`. Progress is saved there every ten seconds. After an interruption the same
command goes on to the same weights, and the folder is removed when it ends.

## The result

The dictionary is in the subfolder `dictionary/`. The summary has the held-out
[`fvu`, `delta_ce` and `kl`](adapt.md#the-diagnosis) with intervals, the same under `before` for a dictionary
that was given, `fvu_training`, `active` features a token, and the share that are `silent` on the held-out
text. The tables are `history` and `features`. [`--no-text`](text.md#keeping-text-out-of-a-result) does not
make the dictionary private.

## The invariance penalty

At a site of the residual stream, `--invariance WEIGHT` adds that weight times `‖z' − Az − Bu − c‖²` to an
SAE's loss, where z and z' are the codes of the next layer's input and output. The rest is lesion's own: the
term is divided by the variance of z', which like A, B and c gets no gradient. Those three are refitted by
ridge regression every 50 steps, and the penalty starts after a fifth of the steps. It takes at most 16,384
features, and three times the disk space. It costs reconstruction, and
[does not help every feature](../reproductions.md#spectrum).
"""

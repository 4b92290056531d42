"""`lesion backups`: what takes over when the primaries are removed.

## Primaries

Without `--primary`, lesion proposes up to three candidates by their first-order direct effect on the answer,
each with at least a tenth of the first one's. The total effect would not do, since backups mask it. Units are
ablated at every position.

## Scores

The *energy* of an ablation is the variance of the change in the next-token logits, under the intact model's
distribution. It is about twice the KL, and has no sign. The first version of the paper reads it with
`--positions earlier --top-logits 192`.

The table `scores` has these columns:

- `single`: The energy of ablating the head in the intact model.
- `conditional`: The same, with the primaries already gone.
- `growth`, `ratio`: `conditional − single`, and `conditional / single`.
- `gain`: The geometric mean over prompts of `(conditional + floor) / (single + floor)`.
- `rank`: By `gain`. It does not use the head's layer.
- `NAME_low`, `NAME_high`: 95% intervals over prompts, from 2,000 draws of the Bayesian bootstrap.
- `gain_bound`: A 95% lower bound that holds for all candidates at once (Bonferroni).
- `exact`: False where the row is a gradient estimate.
- `backup`: Whether the head was named.
- `effect_single`, `effect_conditional`: The metric after ablating the head minus before, for exact rows.

A difference favours heads that were large anyway, and a plain ratio those that go from nothing to almost
nothing. The floor avoids both. It is 0.5% of the primaries' own energy, or of the largest
`conditional − 2 · single` if that is larger, because a perfect backup hides the primaries' energy.

A head is named a backup when it was measured exactly and:

1. its mean energy grew;
2. `gain_bound` is above `--min-gain` times the median head's ratio, or times 1 if that is larger;
3. its gain is above what the scatter among ordinary heads would reach, judged from their median deviation.

With fewer than 8 candidates, the comparisons with other heads are left out. The list may be empty.

The finding calls a measured head *uncertain* if it fails the test although its gain is above both levels, or
its mean energy more than tripled. That happens with few prompts, or when it takes over on only some. Try
those by themselves.

By default, gradients estimate every head. The top 16 by gain, the top 4 by growth, 4 random others and any
head that passes the test are then measured exactly. If a random one passes, or the median estimate of the
ratio is off by over 1.5 times, every head is measured. The report shows how well the two agreed.

## MLPs and neurons

All that is said of heads holds for them, with these differences.

- MLPs are always measured exactly. Their random controls come from the nearest layers.
- A neuron writes one direction where a head writes many, so its floor is divided by the head width.
- Where the screen is in doubt, twice as many neurons are measured each round, until a round names none.
- At most 32 neurons are named, and `n_passing` counts all that pass, by estimate or exactly. Only the first
  2,048 get intervals and a place in the arrays.
- The neurons of a primary MLP, and the MLP of a primary neuron, are not candidates.
- Experts are treated as neurons are.

## The knock-out

The causal checks run whenever there are backups and at least two held-out prompts. They share 40 random sets,
matched to the backups by size and layer. Intervals are 95%, and resample the sets along with the prompts.

On the held-out prompts, the primaries are removed together with the backups, and together with each random
set. For comparison they are also removed with as many leaders by `single`, which `knockout.first_order`
lists.

The verdict is:

- `confirmed`: With 95% confidence, the backups do more damage than random sets, and over a tenth of that
  damage depends on the primaries being gone. At most one random set does as much.
- `contradicted`: Either difference is clearly negative.
- `inconclusive`: Otherwise.
- `skipped`: No backups, fewer than two held-out prompts, or too few other candidates.

The damage that depends on the primaries, the `interaction`, is measured against the metric that the two
removals would give if their changes to the logits only added up. So a curved metric, such as the KL, does not
make a helper look like a backup.

The table `knockout` has each condition's `metric`, [`accuracy`, `top_choice`](sweep.md#right-answers) and
`drop` from the intact model, and `controls` has each random set's. `summary["recovered"]` repeats three
drops: that of the `primary` units alone, which backups mask, and those `with_backups` and `with_random`.

`collateral`, a table and a summary, has the rise in loss on [ordinary text](text.md), in nats a token, for
the same knock-outs and six of the random sets. It uses up to 16 windows of 64 tokens from `--text`, or 8 that
the model writes. Under `mean` and `resample`, units are replaced there by their mean over that text.

## Wake-up, hand-off and freezing

- `wake_up`: The set's output norm at the last token over its intact value, as the primaries are removed in
  the order given.
- `hand_off`: A unit's mean [direct attribution](sweep.md#attribution) to the answers' score, with and without
  the primaries. Both weigh the logits as the intact model does.
- `freezing`: With the primaries gone, the further loss of metric from pinning the set to its intact outputs.

In each summary, `backups` and `random` are the two effects, and `excess_low` and `excess_high` bound their
difference. None of them changes the knock-out's verdict.

A backup that comes before the primaries cannot change its output, so it passes none of the three. A unit that
stops opposing the answer repairs it too. On GPT-2's IOI, random sets often hold the negative name movers, and
freezing them costs almost as much as freezing the backups.

## Backups of backups

`--until-gone` adds the backups that help the answer to the primaries, and searches again. Once nothing grows,
each round adds up to three units that still write the answer directly. These are either independent of the
primaries or cover for each other completely, and `by_direct_effect` lists them.

It stops when the behaviour is gone, when those units do no harm, or after 12 rounds. The behaviour is gone
when a tenth of the intact logit difference is left on the searched prompts, or with any other metric a tenth
of the `accuracy` (above 50%, if there are wrong answers). A task with few possible answers may never get
there without wrong ones. If over a fifth is left on the held-out prompts, it does not count as gone. Added
units that are then not needed are dropped, last first. The set is small, but need not be the smallest.

`summary["removal"]` has the final `units`, `gone`, the reason that it `stopped` otherwise, and the held-out
`metric`, `accuracy`, `top_choice` and `rise` in loss. The table `rounds` has each round, and `removal` sets
the final set beside 20 random ones.

## Baselines

`--compare` ranks the candidates by each of these too. It takes about 60 forward and backward passes over the
prompts for 12 layers, and that grows with depth. The gradients are those of the metric, or with no answers of
the top token's log-probability.

- `gain`, `growth`, `ratio`, `single`: [The search's own](backups.md#scores), estimated outside the verified
  units unless `--exact`.
- `atp`: Attribution patching: the first-order effect of the ablation, as a mean absolute value over prompts.
- `eap_ig`: The mean slope as a layer's units are ablated by 0, 1/5, … 4/5 together, as the absolute value of
  its mean over prompts.
- `grad_drop`: AtP* GradDrop: the absolute estimate with each block's gradient cut in turn and the skip path
  kept, summed and divided by the layers less one.
- `atp_growth`, `eap_ig_growth`, `grad_drop_growth`: That score without the primaries, minus with them.
- `co_activation`: The mean absolute correlation of output norms with the primaries', over all tokens but the
  first.
- `depth`: The layer.

The table `baselines` has every score. `comparison` has each method's `top` set, its `overlap` with the
backups, its held-out `damage` without the primaries, and the `interaction`: how much of that damage
[depends on their being gone](#the-knock-out).

With `--known`, `comparison` also has `auc`, `average_precision` and `hits_at_20`. `paired_tests` has a
two-sided `p` for each pair of methods, from flipping the signs of the known units' differences in rank. It is
exact for up to 13 units, and makes no allowance for the number of pairs. With fewer than six known units it
cannot go below 0.05.

## Synergy

With δ the change in the logits and E its energy, a pair's synergy is
`E(δ_uv − δ_u − δ_v) / √(E(δ_u) · E(δ_v))`. `--synergy` measures every pair of up to 24 units into the table
`synergy`, on the held-out prompts if there are any.

For a silent unit, `growth` equals that numerator with the primaries as the other party. The table `dormancy`
has both, as `growth` and `interaction`, for each unit that is no primary. A unit is `dormant` if `single` is
at most a quarter of `conditional`.

## The result

In `summary`:

- `finding`, `backups`, `primary`, `primary_proposed`: The outcome.
- `opposing`: Named heads whose removal helps the answer.
- `uncertain`, `n_passing`: Heads that grew much but did not pass the test, largest growth first; how many
  passed.
- `metric`, `metric_clean`, `metric_without_primary`: Over all prompts.
- `answer_metric`, `accuracy_clean`, `accuracy_without_primary`, `top_choice_clean`,
  `top_choice_without_primary`: [How often the model is right](sweep.md#right-answers), over all prompts.
- `n_prompts`, `n_held_out`: Counts.
- `primary_energy`, `energy_floor`, `typical_ratio`, `gain_threshold`, `outlier_gain`: The terms of the naming
  rule.
- `screen`: How many heads were verified, and by what factor the median estimate was off.
- `knockout`, `recovered`, `collateral`, `wake_up`, `hand_off`, `freezing`, `comparison`, `synergy`,
  `removal`: See [checks and comparisons](backups.md#the-knock-out). All but `knockout` are null where they
  were not run.

The tables are `scores` and `prompts`, and where they apply `proposal`, `screen` and those of the checks. The
arrays `single` and `conditional` are [candidates, searched prompts] energies in rank order. `rows` labels the
second axis. An array named as `--units` labels the first, by layer and index.
"""

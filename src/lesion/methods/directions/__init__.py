"""Directions and subspaces: find one, test whether the model uses it, and steer with it.

## What to give it

What you give decides the classes, and the question:

- `--target COLUMN`: The classes are that column's values. The verdict is on whether the model uses the
  direction.
- No target, and counterfactuals or two lists of prompts: The classes are the prompts and their
  counterfactuals. The verdict is on whether the model uses the direction.
- No target, and only answers and wrong answers (*contrast pairs*): The classes are the prompt followed by its
  answer, and by its wrong answer. The verdict is on whether the vector steers.

Without a target, all pairs must differ the same way round, or their differences cancel. Contrast pairs are
read at their answers, from the first token that differs, and steered from the prompt's last token on
(Panickssery et al., 2024).

The other tests *swap* the direction. A *base* prompt takes, along the direction only, the activation of a
*donor* of another class. With two classes, the answer should become the base's wrong answer. With more
classes or no wrong answers, it should become the donor's. Pairs in which the model gets either prompt wrong
are left out. If there are no answers, each class's is the ten or fewer next tokens that most set it apart.

Half of the prompts are held out: whole templates if there are four or more. Near-copies stay on one side, and
so do contrast pairs with the same answers, unless all share a few such as (A) and (B). To hold out words too,
name their column with `--group-by`.

## Finding it

`--method` says what the direction is:

- `mean`, the default: The difference of the classes' mean activations.
- `probe`: The weights of a ridge classifier.
- `das`: Trained so that swaps give the donor's answer (distributed alignment search, Geiger et al., 2023). It
  starts from the means, and gains nothing by making the base surer than the donor.

By default lesion tries the residual stream after every layer, at the last token and at the last token of each
span. It takes the earliest site whose swap does within 5% of the best. If none goes a tenth of the way, it
goes by how well the classes separate. For DAS, the means choose the site. For contrast pairs it takes the
layer that steers most for its cost, and leaves out the last fifth. Only DAS finds a `--rank` above what the
classes span. Each of its steps has 16 swaps. At a position of several tokens, the activation is their mean.

### Your own direction

`--direction` takes a `.safetensors`, `.npy` or `.pt` file with a vector, or with a matrix whose rows or
columns span a subspace. `--site` says where it lies. If the file has a tensor for each layer, the one with
the site's number is used. No code in a file is run. It also takes an earlier result's folder, or a feature's
decoder row, as in `--direction F123 --dictionary PATH`.

## The checks

A swap's effect is its gain in log-odds, as a share *of the way*: 100% makes the base as sure of the new
answer as the donor is of its own. As in [an audit](audit.md#the-checks), a check passes or fails only if its
whole 95% interval does.

- `represented`: How often a prompt lies nearest to its own class's mean, along the direction. Control: random
  directions. It passes at half way or more from chance to 100%.
- `sufficient`: The swap's effect. The reading also gives the interchange accuracy, and the effect of swapping
  the whole site. Control: random directions, moved as far. It passes at 50% or more, and twice the control.
- `necessary`: The share of the right answer's log-odds that is lost when the direction is set to the classes'
  mean. Control: as for `sufficient`. It passes at 25% or more, and twice the control.
- `consistent`: The share of prompts that the swap moves by a tenth of the way or more. Control: as for
  `sufficient`. It passes at 80% or more.
- [`native`](#illusions): The share of the swap's effect that is left on the model's own path. It passes at
  50% or more.
- [`distinct`](#labels-that-only-go-along): The swap's effect where the class and what goes along with it part
  ways. It passes at 25% or more.
- `selective`: The share of the gain that the same search does not get with nothing to find (Arora et al.,
  2024). Control: arbitrary answers, or shuffled contrast pairs; an untrained model. It passes at anything
  above 0.
- `steers`: The gain in log-odds from adding the vector, averaged with the loss from subtracting it, in nats.
  Control: random directions of that norm. It passes at twice the control, and 0.05.
- `reliable`: The share of prompts that this moves the wrong way (Tan et al., 2024). Control: a random
  direction. It passes at 25% or less.
- `harmless`: The KL from the intact model on [ordinary text](text.md), with the vector added at every token
  but the first. It passes at 0.1 nats or less (Arditi et al., 2024).

The verdict on use comes from the first seven. That on contrast pairs comes from `represented`, `selective`
and the last three. If DAS does not pass `selective`, but the means alone give half of its gain, the check is
skipped: the effect needed no training.

Strength 1 is the difference of the classes' means, within the subspace. Steering is tested at the largest of
0.25, 0.5, 1, 2 and 4 that passes `harmless`, or else at down to 1/32.

### Illusions

A swap can work through a path that the model never takes (Makelov et al., 2023). One part of the direction
reads the class, and another writes to something that is idle in ordinary runs. So `native` swaps again in
three ways, and takes the weakest.

1. Among an MLP's neurons: with only the part that the output weights read.
2. With only the part along which the prompts vary at all.
3. With the whole activation moved as it moves between real prompts when its value along the direction
   changes. That is the regression of the activation on this value.

### Labels that only go along

A label that agrees with the real cause on most prompts gives a direction that works on most. So `distinct`
takes the held-out prompts whose class is unusual for their answer, and donors of another class with that same
answer. It does the same for each other column that predicts the class, and takes the worst. With under 8 such
prompts it is inconclusive.

## The result

- `summary["verdict"]`, `summary["reason"]`: `pass`, with `used` or `steers`; `inconclusive`, with `unclear`;
  or `fail`, with `illusion`, `not_represented`, `correlated`, `invented`, `not_used`, `not_needed`,
  `inconsistent`, `not_steering`, `unreliable` or `harmful`.
- The rest of `summary`: `checks`, `advice`, `steering_verdict`; `site`, `at`, `rank`, `classes`;
  `interchange_accuracy`, `strength`, `wins`, `wins_intact`, `wrong_way`, `kl`.
- `checks`: As in an audit.
- `sites`: The `effect` and the `separation` (for contrast pairs, the `kl`) at each `layer` and `position`, on
  prompts that were not held out.
- `patches`: For the direction, its parts and the controls: the `share` of the way, the `gain` in nats, and
  the interchange `accuracy`.
- `dose`, `responses`: At each `strength`, the `gain`, how often the steered answer `wins`, and the `kl`; each
  prompt's `response` at the tested strength.
- `samples`: Greedy text for four held-out prompts: intact, and at ±1 and ±4 times the tested strength.
- The arrays `basis`, `vectors`, `centre`: [rank, width]; [classes, width] what steers toward each class; the
  mean of the classes.
- The arrays `projections`, `levels`: The held-out prompts' values in the subspace, and their classes.

## Limits

- A hidden cause that has no column, and that the answers do not give away, is noticed only by `consistent`.
  That misses a label which agrees with it on about 95% of the prompts or more.
- An illusion is missed if its decoy and the real direction lie at one site and never vary apart.
- If the class always goes with the answer, `distinct` is skipped.
- At most 2,048 prompts are used on each side of the split.
"""

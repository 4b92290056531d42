"""Probes with causal tests: is a quantity decodable, does the answer depend on it, and by which route?

## How the target is read

The target is a column of your prompts, or `answer`. `--kind auto` reads words, two numbers, or up to ten
whole numbers as classes, and other numbers as a quantity. It refuses a column that has two readings:

- Every whole number from 0 or 1 up, 11 to 100 of them: Pass `--kind numeric` or `--kind categorical`.
- A few extreme values that hold most of the variance: Pass `--kind log` or `--kind numeric`.
- `Red` beside `red`, a mark such as `NA` or `?`, or many values such as `$12`: Correct the values, or pass
  `--kind categorical`.
- `1.500` beside `250`: Write `1.5` or `1500`.

## Repeated rows

Rows with the same prompt, spans, answers and target count once, whatever their outer spaces. The rows' order
changes no result. `summary["n_repeats"]` counts those left out, and `counted_as` in the table `prompts` gives
the row that stands for each.

Other rows with the same prompt stay together, in one fold or held out. Without `--group-by` so do prompts
with the same words, and a prompt and its counterfactual, unless that would put over a tenth of the rows in
one group. Intervals count a group once.

## Is it represented?

A site is the residual stream after one block, at one position. A span is read at its last token. Each site
gets a ridge probe on standardised activations, scored by R² over five folds. Classes are one-hot. The penalty
is the best of eight, from 1e-4 to 1e3 times the number of rows.

The table `sites` has these columns:

- `site`, `layer`, `position`: As in `7.resid_post@subject`.
- `score`, `low`, `high`, `accuracy`: Cross-validated R² with a 95% interval, and for classes the accuracy.
- `held_out_score`: R² on the held-out prompts, which chose neither the penalty nor the site.
- `represented`, `p`: Whether it beats the best site of each of 99 shuffles of the labels, which allows for
  trying many sites.
- `shuffled`, `untrained`, `tokens`: R² with shuffled labels (their mean), in an untrained copy of the model,
  and from the tokens so far: which occur, and which stand in the last 16 places.
- `learned`: Whether it is represented, and clearly ahead of `tokens` and, if that was run, `untrained`.
- `share`, `share_low`, `share_high`, `verdict`, `reason`: From the stronger causal test, if any was run.

## Is it used?

The tests run at the represented sites of the last token, and at each other position's most decodable one (the
earliest within 0.01 of the best). `--all-sites` tests all.

On held-out prompts the target is **erased** by LEACE (Belrose et al. 2023), with the probe in place of its
whitening, or **swapped** with that of a donor that differs in it. The effect is the mean size of the metric's
change, or for KL its square root, with classes counted equally. Its `share` is that over the effect of
swapping the `whole` site with the same donors. The site `all layers` erases it at every represented site in
one run, each eraser fitted under those before it.

The target's direction is fitted with the answers and the other columns held fixed, where only chance links
them to it. They are listed in `summary["held_fixed"]`. The others are
[tied](#a-label-that-follows-the-answer) to it.

The table `effects` has these columns:

- `site`, `test`, `effect`, `effect_high`, `whole`, `share`: With 95% bounds.
- `random`: The share for a change of the same size, in a random direction for each prompt.
- `chance`: The share for the sampling error of the target's direction, which holds a little of whatever else
  varies.
- `exceeds`: Whether the share is above the margin, `random` and 2.46 × `chance`, by bounds that hold for all
  tests at once.
- `apart`, `apart_chance`: `share` and `chance` for the direction that is fitted with the tied columns held
  fixed too.
- `separate`: Whether nothing is tied, or `apart` exceeds the margin and its own two controls. Its chance gets
  a 99% bound from Student's t.
- `matters`: Whether `whole` is at least the margin's share of `summary["reference"]`: the effect of swapping
  the model's output, or the largest `whole`.
- `score_before`, `score_after`: R² of a new probe on the held-out prompts alone. The erasure worked if under
  a fifth is left.
- `metric`, `accuracy`: Under the change.

Each site gets a verdict, and so does the model, in `summary["verdict"]`:

- `not_represented`. For a site: it does not beat the shuffles, and neither they nor its held-out R² pass
  0.25. For the model: that holds for every site.
- `used`. For a site: it matters, and a test exceeds and is separate. For the model: some site is used, with
  an effect of at least the margin's share of the reference.
- `represented_not_used`. For a site: it matters, the erasure worked, and each interval is inside the margin.
  For the model: that holds for `all layers`, no site is used, and no unclear site's effect may reach that
  share.
- `inconclusive`: Anything else. `reason` says what.

`summary` also has the `best` probe, the test that decided (`evidence`), `margin`, `shuffled_best` and
`used_at`. The array `effects` is [tests, held-out prompts], `rows` and `donors` label its columns, and
`shuffled` has each shuffle's best score.

### A label that follows the answer

If a label goes along with the answer, its direction holds the answer's. Swapping it then moves the answer,
even if the model never reads the label. So `used` also needs an effect of the direction that is fitted among
prompts with the same answer. The same goes for any other column that is linked to the target (p < 0.001).
`summary["tied"]` lists them all. Without an `answer` column, the model's likeliest next token stands in.
Answers that seldom repeat always count as tied. Columns that name single rows never do, and nor does that of
`--group-by`.

That fit rests on the prompts in which the target and those columns disagree. `summary["n_apart"]` is their
effective number, and must be 8 or more.

What the verdict can be depends on the label:

- It is one of several causes, so that the same answer comes with different labels. The verdict can be `used`,
  if the answer depends on the label's own trace.
- It follows the answer in most rows, and does nothing with that held fixed. The verdict is `inconclusive`.
  There is no evidence of use. To show that there is no use, balance the prompts.
- It decides the answer alone, or follows it in nearly every row. The verdict is `inconclusive`. Something
  that varies with both moves the answer, and `effects` shows where. It need not be the label.

The last case includes real intermediate variables, such as the subject's number when the answer is always its
verb. A cause and a bystander then have the same value in every row, so no test on those rows can tell them
apart. There are three ways on:

- Add prompts in which the label is the same and the answer differs because of something else, and the
  reverse.
- Pass `--target answer`, for the smaller claim: where a direction that predicts the answer also moves it.
  Nothing counts as tied to that target.
- If a tied column is only another name for the target, remove it. If it names items that each have one label,
  such as subjects, pass it to `--group-by`.

## By which route?

`--routes` adds three analyses on the held-out prompts. Their sources are the positions before the last token,
each with all of its tokens. In the search, a token in two spans belongs to the smaller.

The tables are:

- `cuts`: Accuracy and metric when the queries that predict the answer cannot see a `source`, in the `first`
  or `last` `n_layers`.
- `patches`: Those queries see a donor's keys and values at the source, in every layer. `kept` and `donor` are
  the shares of pairs in which each one's answer wins.
- `routes`: The sparse set that the search keeps: `source`, `destination`, `first_layer`, `last_layer`, and
  the `drop` in accuracy when cut.
- `sensitivity`: Accuracy with only those routes, at 0.5, 1 and 2.5 times the threshold, beside as many random
  edges in each layer.
- `route_circuit`: The edges of a second search, if the first keeps under nine tenths of the accuracy:
  `layer`, `source` and `destination`.

A patch's donor differs in one of the `--factors`, agrees in the others, and has its sources at the same
positions. Among those it is the prompt with the fewest tokens changed, and with another answer if the factor
accounts for that: the factors and the answer settle each other, or only one source has changed. Only pairs
that the model gets right are used. A factor with no such pair is not patched, and a warning says so.

The search runs on up to 512 of the fitting prompts, from the answer leftwards. It cuts each route in layers 0
to k, and finds the first k that costs the threshold. k then grows while a layer costs a fifth as much again,
until two in a row do not. The route is kept in all of layers 0 to k, since such a cut cannot show that an
early layer is idle. The source is then searched in turn, in the layers below k. An edge is one route in one
layer.

That search misses routes that cover for each other, since each costs nothing when it is cut alone. The second
search is lesion's own. It measures each edge given those already cut, and cuts the cheapest third, for as
long as 97% of the accuracy is left on the same prompts. `summary["routes"]["circuit"]` has its held-out
accuracy, beside that of random edges.

## Limits

- Showing that an erasure worked takes about a hundred held-out prompts. With fewer, expect `inconclusive`
  rather than `represented_not_used`. The same goes for half precision, where rounding leaves a trace of the
  target.
- Activations are kept in memory: 4 bytes × prompts × sites × width, twice with the untrained control. Erasing
  across layers also holds one layer's for every token.
- A target has at most 100 classes. `--no-text` leaves out labels, but not the names of columns and spans.
"""

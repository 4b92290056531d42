"""`lesion audit`: every check of a claimed circuit, as one verdict.

## The checks

Under resampling, the 0% level is the metric on the counterfactual. A share can lie outside 0 to 100%. These
are the checks, with their default thresholds:

- `competent`: How often the answer beats the wrong one, or with none how often it is the top choice. The
  reading gives both. It passes at 65% or more against a wrong answer, else 25% or more.
- `necessary`: The share lost when the circuit is ablated. It passes at 50% or more.
- `sufficient`: The share left when every other unit of its kinds is ablated, so that the circuit runs
  *alone*. It passes at 70 to 130%.
- [`faithful`](#faithful): The same, with errors counted prompt by prompt. It passes at 50% or more.
- [`complete`](#complete): The share that an outside unit carries, or that outside units take over when
  members are ablated. It passes at 10% or less.
- [`minimal`](#minimal): The largest effect of the weakest member. It passes at a quarter of an equal share,
  kept within 1 to 5%. With over 50 members, half of an equal share.
- [`specific`](#specific): The rise in loss on ordinary text without the circuit, in nats a token. It passes
  at no more than the control's rise, plus a fifth of the rise with everything ablated.
- [`robust`](#robust): How far the worst variant lands on the other side of a threshold, or 0. It passes at 5%
  or less.

A check passes or fails only if its whole 95% interval does, and is otherwise `inconclusive`. It is `skipped`
on request or where it has no meaning: `competent` without answers, and most checks if the intact model does
not clearly beat the 0% level.

### Controls

The control is random units from outside the circuit, matched by number, kind, layer and span. They run on the
first 12 prompts. For `competent` the control is the same share at the 0% level, and `specific` runs on text.
`robust` and the completeness gap have none.

`necessary`, `sufficient`, `faithful` and `minimal` pass only if the circuit also beats most random sets, and
their mean. Sets are drawn one by one, until Wald's sequential test settles that at the 5% level. That takes 6
sets if the circuit beats them all, 9 with one loss, and at most 24. If it does not win, or no units are left
to draw, the verdict is `inconclusive`. A failure of `complete` must beat them likewise. Where the control
decides nothing, 3 sets are shown. Shi et al. (2024) ask a circuit to beat 90% of random sets, which takes at
least 29 draws.

### How many prompts

Fewer than 8 distinct prompts get no interval, and so no verdict. Half of the prompts are held out, so give at
least 16, and about 128 to settle most checks. An inconclusive check says about how many would settle it.

The circuit's own effects use every prompt. Members and variants start on 12, and get about twice as many at
each look while in doubt. To stop early they need a 99.8% interval, which leaves the error rate near 5% (the
rule of Haybittle and Peto). Searches use at most about 48 prompts. A pair and its reverse stay on one side of
the split, unless whole groups are held out.

One odd prompt can outweigh the rest, such as one whose wrong answer has many tokens. A prompt is left out,
with a warning, if its behaviour or its 0% level lies over six robust deviations from the median. That does
not depend on the circuit. If more than two do so, and over 5% of the prompts, they are a group, and all stay.

### Faithful

A mean can be right while most prompts are wrong (Miller et al., 2024). So `faithful` is 1 − mean |alone −
intact| / mean |0% level − intact|. Its reading also gives the KL from the intact model and how often the top
token agrees, on the first 24 prompts. The report lists the five prompts with the largest errors.

### Complete

A unit's *takeover* is the harm of ablating it once a part is gone, less the harm in the intact model. So a
head that stops opposing the answer counts, as GPT-2's negative name movers do. If losing the part raises the
metric, the intact harm is first scaled up to match.

The parts are the whole circuit, each role, and each role with all later ones. With no roles, or over 8, up to
five bands of layers stand in for them. For a member at a span, its other positions count as an outside unit.

1. On the searched prompts, gradients screen every outside unit under every part, and the top 20 are measured
   exactly. Those that clearly take over a tenth of the threshold are picked.
2. Backups mask each other, so the search is repeated once without the picked units, up to 16 in all. Direct
   effects may then add backups that others cover completely.
3. The six outside units that seem to matter most in the intact model are measured too. One that *carries*
   more than the threshold, for or against the answer, is picked.
4. Takeovers can cancel, so each part's picks are tried together, and so are its first 1, 2, 4 and 8. The
   largest of these and the carriers is measured again on the held-out prompts, and decides. A takeover that
   random units match is `inconclusive`.
5. Unless it passes, `missing` names the picked units that show on the held-out prompts too, by their takeover
   or by the growth of their direct effect. It adds the rest of a failing set if those explain under half of
   it.

What is missing may be spread over too many units to name. So the check also takes the *completeness gap* of
Wang et al. (2022): what the model keeps without a part, less what the circuit alone keeps without it. The
table `gaps` has each part's on 12 of the searched prompts. The widest, for its limit, is measured again on
the held-out prompts. It may be 30%, as `sufficient` allows, scaled up if losing the part raises the metric.
If the gap decides the verdict, the row shows it. A negative gap, where outside units oppose the answer, is
listed in `gaps` but not judged.

### Minimal

A unit can look useless because others cover for it. So each member is ablated in the intact model, without
the part that the screen suggests, in the circuit alone, and without the rest of up to three parts that hold
it. It is `active` once it clearly moves the behaviour by the threshold, either way. It is `idle` if it
clearly never does, and else `unclear`. The weakest must also beat outside units in its place. Members are
measured 64 at a time, starting with those that seem weakest. Once one is not `active`, the rest stay
`untested`.

### Specific

Removing any 26 heads costs GPT-2 something, so the limit starts from what random sets cost: 3 sets, or up to
12 while in doubt. On top of that the circuit may cost a fifth of what ablating everything does, and at least
0.05 nats. `general` names the members that cost more than this allowance by themselves.
`--thresholds specific=0.1` sets a fixed limit in nats instead. A member at a span is ablated everywhere, and
`resample` becomes the text's mean.

### Robust

Those of `necessary`, `sufficient` and `complete` that passed or failed are measured again in three ways. For
`complete` that is the same set of outside units, with no new search.

- A second ablation: `mean`, or `resample` if the first was `mean`.
- Other counterfactuals: Under resampling, each prompt takes the counterfactual of another with its template
  and length, if most have one.
- Each group of prompts: Groups of under 8 are pooled.

A failure needs a bound that holds for all variants at once. A group's distance from the threshold is weighted
by the size of its behaviour, since a small one makes shares unstable. If it clearly gives the other verdict,
but weighs too little to fail, the verdict is `inconclusive`.

### Further checks

- `probe`, given `--target`: First that of [`lesion probe`](probe.md) on the circuit's layers. If it says
  `used`, the share of a probe's signal at the last token that is lost when the members are replaced by their
  means. Members that only read the target do not pass. It passes at 10% or more, in both.
- `retrieval`, given a column `needle` or `span:needle`, or `--needle COLUMN`: The circuit's share of all
  heads' positive [retrieval scores](retrieval.md). The needle is part of the prompt. It passes at 50% or
  more.
- `dictionary`, given `--dictionary PATH`: The share left with the reconstruction in the site's place. The
  control has the same errors on other tokens. It passes at 70 to 130%.

## Circuits of edges

A circuit may be [a list or a graph of edges](circuit-files.md#edges), each at all tokens or at a span. Every
check then reads "edge" for "unit". To ablate an edge is to give its reader the replacement for its writer's
output. So the circuit alone has every other edge ablated, also those from the input and between MLPs. These
things differ:

- The default ablation: `resample`, from another prompt if there are no counterfactuals, as in
  `lesion circuit`.
- A random set: The same wiring through other heads of the same layers, so that it has paths too. Where that
  gives an edge of the circuit, as between two MLPs, an outside edge of the same kind from the nearest layers
  stands in.
- Parts for `complete`: An edge belongs to its reader's layer, or to its writer's if it goes to the logits.
- The screen: Edge attribution. Edges that carry much are also sought by integrated gradients, since saturated
  attention hides them. `--exact` is refused.
- `specific`: Edges from the input stay, as the embeddings do for a circuit of units.
- `probe`, `retrieval`: They test the heads and MLPs that the edges touch.

`--nodes` audits the heads and MLPs that the edges touch, with all of their inputs and outputs. That also
works on [models that have no exact edges](../edges.md#limits).

## A proposed circuit

On 24 of the searched prompts, the units that matter least are ablated in rounds: by gradients down to
`--max-units`, then exactly. That goes on to three quarters of `--max-units`, and further while 90 to 110% of
the behaviour is left, and two thirds prompt by prompt. Up to three rounds of the search for `complete` then
add backups, and members under twice the threshold of `minimal` are dropped. If the result keeps less than 85%
or more than 115%, or fails `faithful`, the best point on the size curve is taken instead. The report draws
that curve.

`members` says in `found_as` which are backups. Every check but `probe` then uses only the held-out prompts,
which are whole groups where there are any. A circuit from an earlier result on the same prompts can fail, but
its overall verdict is never `pass`.

## A repaired circuit

If a given circuit fails `necessary`, `sufficient`, `faithful`, `complete` or `minimal`, lesion mends it on
the searched prompts. It drops the members that do nothing there, adds the units that take over, and then adds
up to 32 that matter most, until the behaviour is back. `necessary`, `sufficient` and `faithful` are made
again on the held-out prompts. For the other checks, audit `summary["repair"]["circuit"]` anew, on other
prompts.

## The result

In `summary`:

- `checks`, `verdict`, `finding`: Each check's verdict; `fail` if any fails, and `pass` if none is left open;
  what holds, in words.
- `advice`: For each check that failed or is inconclusive, what to try next.
- `circuit`, `proposed`, `of_edges`: The members, whether lesion chose them, and whether they are edges.
- `missing`, `idle`, `general`: The units to add, those to drop, and those that all text needs.
- `repair`: `None`, or the repaired `circuit`, the units `added` and `dropped`, and its `checks`.
- `gap`: The widest completeness `gap`, with its interval, its `part` and its limit `at_most`, if `complete`
  ran.
- `agreement`, `kl`, `kl_floor`: If `faithful` ran: the circuit alone against the intact model, and the KL
  with everything ablated.
- `left_intact`: What running the circuit alone ablates, and what it leaves.
- `metric`, `metric_clean`, `metric_floor`: The metric's name, and its 100% and 0% levels.
- `answer_metric`, `accuracy`, `top_choice`: [How often the intact model is right](sweep.md#right-answers).
- `n_prompts`, `n_held_out`, `n_tested`, `odd_rows`, `held_out_groups`, `second_ablation`, `text_source`: What
  it ran on.
- `probe`, `retrieval`, `dictionary`: Details of those checks, where they ran.

The tables are:

- `checks`, `repair_checks`: Each `effect` and `control` with their intervals, the thresholds `at_least` and
  `at_most`, `n_controls` and `prompts_needed`.
- `levels`: The raw metric and the accuracy: intact, at the 0% level, without the circuit, and with it alone.
- `members`: Each one's `status` and effects. For edges, also the screen's `estimate`.
- `takeover`, `gaps`, `variants`, `controls`, `worst`: The evidence.
- `proposal`, `repair`: The size curve.

The arrays `intact`, `floor`, `removed` and `alone` are the metric on each tested prompt, and `rows` labels
them.
"""

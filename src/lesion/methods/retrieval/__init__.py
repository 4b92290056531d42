"""`lesion retrieval`: the heads that write an answer from the context.

## Needles and haystacks

The built-in needles are 50 model-written facts over five relations: city to country, city to language,
profession to subject, league to sport, and holiday to month. They were chosen so that SmolLM2-135M can answer
them. Each has a literal twin. The filler is 800 model-written sentences, shuffled for each trial.

Your own file is a [table](prompts.md#files) of up to 100,000 rows. A NoLiMa needle set is read as it is, with
its own template; lesion ships none of its data.

- `needle`: The fact.
- `question` (also `retrieval_question`, `query`).
- `answer` (also `answers`, `gold_answers`, `answer_aliases`, `real_needle`): One or a list. Any of them is
  right, and none may stand in the question or the prefix.
- `prefix` (optional; also `answer_prefix`, `prefill`): The start of the reply. Small models need one.
- `system`, `template` (optional; also `system_prompt`, `task_template`): A system message, and the prompt's
  wording around `{haystack}` and `{question}`.
- `relation` (optional): A kind of needle. Kinds take turns.

A column that would change the prompt in another way, such as `haystack`, `depth`, `choices` or `distractors`,
is refused. Others play no part, and a warning names them. A repeated row counts once. Held-out needles share
no text with the others, and no answer except a NoLiMa character's name.

Trials reuse needles, so every interval counts needles and not trials. One needle gives no interval for a
score, and the ablations are inconclusive on fewer than four held-out needles. In `trials`, `needle_number`
says which share one.

The needle goes at the sentence end nearest its depth, and the table `trials` has the depth that it got. A
trial takes your haystack from a random sentence on. If it meets enough of the trial's answer there to count
as right, that is an error for your own needles. For the built-in ones the sentence is skipped, with a
warning.

Replies are greedy, with no penalty on repeats, and end at the model's stop tokens and strings. A chat
template that has a switch for reasoning gets it turned off. A reply is right if its first line holds over
half of an answer's words (ROUGE-1 recall) and all of its numbers. Scripts without spaces count by character.
`rouge_l` is that line's F-measure.

## Scores

At each step where a right reply says a token of the answer, a head gets from each position its attention
weight, times that value's direct effect on the token's logit. The score is the sum over the needle, less the
sum over the rest scaled to the needle's length. It is averaged over steps, then over trials.

`direct` folds in every norm at that run's scale, so a head's positions sum to its
[attribution](sweep.md#attribution), in logits. `bare` uses the unembedding's row alone, and is not comparable
between layers.

The table `scores` has these columns:

- `unit`, `rank`, `score`, `low`, `high`: With a 95% interval over needles.
- `attention`: The same contrast of the attention weights alone.
- `token_matching`: Wu et al.: for each step whose most attended token is in the needle and is the one said, 1
  over the needle's length. It is zero on non-literal needles.
- `token_matching_literal`: The same on the built-in literal needles, in your haystack. As in the paper, this
  sets that baseline's ranking.

`groups` sums scores by KV group, and `layers` by layer. `layers` also has `patching`, the effect along every
path: the answer's loss of log-probability when the layer's heads, at the answer, take their values from the
trial without its needle.

## Validation

On the held-out trials, the top k heads of each ranking are ablated while the model answers. So are the
`bottom` k, and three `random` sets matched by layer. The table `ablation` has `ranking`, `k`, `accuracy` and
`rouge_l`, with Wilson and bootstrap intervals. lesion's score is named `locos` there, and the intact model
`none`. At most half of all heads are ablated, each by its mean at every position. The summary is for the
smallest `k` that leaves under a fifth of the accuracy, or else the largest.

The `verdict` is:

- `confirmed`: The top k's interval lies below the random heads'. They leave under a fifth of the accuracy,
  and random heads over four fifths.
- `partial`: Only the first of those holds.
- `inconclusive`: The intervals overlap, or fewer than 5 held-out trials were right.
- `not_validated`: Nothing was held out.
- `too_few_passed`: Fewer than 5 detection trials were right. No head is ranked.
- `needle_unused`: The model keeps three quarters of its accuracy without the needle. No head is ranked.

The table `specificity` has the same ablations on factual recall, one-digit sums and the literal twins. `kept`
is the share of the intact accuracy that is left, and `dissociation` is that less the needles' share.
`summary["specific"]` is `yes` if recall and sums keep four fifths, `recalibrated` if they do so only with the
mean taken on their own prompts (as in the paper), and otherwise `no`. A control that the intact model gets
under a quarter of is not counted.

`summary` also has `heads`, `n_needles` and `n_needles_held_out`, `accuracy` and `accuracy_no_needle` on the
detection trials, `accuracy_held_out`, `accuracy_ablated` by ranking, and `kept` by control. The table
`trials` has every prompt and reply, and `tokens` one trial's reads and writes. The arrays `score` and
`attention` are [heads by layer, passed trials], and `rows` labels the trials.

## Your own questions

`--questions` takes the same columns as `--needles`, with `context` for `needle`. Intervals count contexts.
The table `questions` is laid out as `ablation`.

For MuSiQue, join each row's `paragraph_text`s into `context`, and put `answer` and `answer_aliases` in one
list. For BABILong, rename `input` to `context` and `target` to `answer`. That follows their published fields,
and has not been run on the data.

## A smaller cache for generate

`lesion.retrieval_cache` gives the cache. Pass it to `generate` as `cache`, which older releases of
transformers call `past_key_values`. Tokens are evicted after each call of the model, layer by layer, so the
prompt is read in full and the saving is in what stays. Inside the `with` block the model has an attention of
lesion's, and every call must be given the cache or a `copy.deepcopy` of it. Batches with left padding,
sampling and beam search work. Assisted generation does not, nor do models that cache one latent for all
heads, as DeepSeek's do.

## KV-cache compression

With `--cache`, the top 0, 5, 10, 25 and 50% of KV groups keep the whole haystack. Once it is read, the others
keep its first 4 and last 8 tokens. The table `cache` has accuracy against the share `kept`, for groups
chosen by `locos`, by `attention`, at `random`, or by `both` attention and copying as in `retrieval_cache`. A
`uniform` recent window of the same size stands beside them.

`summary["cache"]` is the least share tried that keeps nine tenths of the accuracy, as all larger ones do. A
layer with a sliding window counts only the tokens that it stores. Eviction is simulated by masking, so the
run saves no memory. The real cache gives the same logits if it has the same groups, reads the haystack with
`window=8`, and `cache.window` is then raised so that nothing more goes.

The files in `export/` rank by `both`. The paper ranks by LOCOS, but a cache that is cut by that
[loses answers of several tokens](../accuracy.md#retrieval).

- `head_scores.json`: Always written. `"layer-head"` → `[score]` for every head in order, as HeadKV expects.
  A score is the head's share of the attention score plus its share of the token-matching score.
- `kv_mask.json`: `first_tokens`, `recent_tokens`, and under `keep_whole` a [layers with attention, KV heads]
  mask for each number of groups.

## Failed retrieval

`--rescue` scores the right answer on failed and passed held-out trials, into `summary["rescue"]`. It then
multiplies the top heads' outputs by 2 and by 4 from the question on. The table `rescue` has the share of
failures `rescued` and of passes `kept`, beside random heads.
"""

"""`lesion reproduce`. Each paper is a module with `PAPER`, `measure`, `claims` and `checks`.

## Inputs

[Reproductions](../reproductions.md) has the rule and the outcomes. `--full` has been run only on small
stand-ins.

- For `pruning`, `--text` is the text to calibrate on, and `--eval-text` the text to measure on.
- For `dictionaries`, they are the text to train on and the new domain. `--shift` may be text from after the
  model's cut-off.
- For `spectrum`, `--text` is the text to fit and train on.
- For `retrieval --full`, `--data` is a folder with `nolima.json`, `haystack.txt`, and
  [`musique.jsonl` and `babilong.jsonl`](retrieval.md#your-own-questions).

## The result

The table `claims` has these columns:

- `claim`, `reported`, `reported_to`, `baseline`: `reported` is empty for a claim in words, and `reported_to`
  ends a reported range.
- `accept_low`, `accept_high`: The margin, or for a claim in words, its side of the baseline.
- `quantity`, `measured`, `low`, `high`, `exact`: The name in the table `measurements`, which has every value
  of every seed, and the estimate.
- `status`, `reason`: The outcome, and what the interval shows.
- `stand_in`, `stand_in_status`: What stood in, and the outcome on it.
- `command`: What would measure a claim that was not run.

The table `checks` is alike, with `check` and `expected`. In `summary`, `claims`, `stand_ins` and `checks`
count each outcome. `n_reproduced` is the number of claims whose figure matches, `n_not_run` of those not run,
and `n_not_reproduced` of all the rest. A result without these three sets of counts was judged by a tolerance
for each claim, and its report says so.
"""

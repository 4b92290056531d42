"""From records to prompts: which column plays which role.

## Columns

`--prompts` takes CSV, TSV, JSON, JSON Lines, Parquet, a Hugging Face dataset's folder, or a text file with
one prompt a line. From Python it may also be a DataFrame, a dict of columns, an iterable of strings or
records, or one prompt as a string. A string that names a file, or looks like a file's name (`data/ioi`,
`my_prompts`, `ioi.csv`), is a path: put such a prompt in a list.

The columns, with some of their other names:

- `prompt` (also `messages`, `clean`, `clean_prompt`, `text`, `question`): Required.
- `answer` (also `correct`, `clean_answer`, `target_true`): The right continuation. It may be a list, whose
  probabilities add. In a table's cell, write `["a", "b"]`.
- `wrong_answer` (also `incorrect`, `corrupted_answer`, `target_false`): The continuation to compare with,
  likewise.
- `answer_id`, `wrong_answer_id` (also `correct_idx`, `incorrect_idx`): The same as token ids, one for each
  answer. Ids that the model almost never predicts are refused as another tokenizer's, but that cannot catch
  all: check the tokens in the report.
- `counterfactual` (also `corrupted`, `corrupt`, `corrupt_prompt`): The prompt that `mean` and `resample` take
  their values from.
- `span:NAME`: A named part of the prompt.
- `template`: A name for the sentence frame. [Means](#the-mean) are taken within one.

Other columns are kept as labels. A column that one row fills, every row must fill.

A result warns if the answer beats the wrong one on under 65% of the prompts or, with no wrong answers, is the
top choice on under 25%.

## Other names

`--columns` says which column plays which role. An empty name says that none does. In Python, pass `columns`
to a method or to `lesion.read_prompts`.

If a run would use a role that no column fills, and a label may have been meant for it, lesion stops and asks.
A label is suspected by its name (`target`, `label`, `foil`, a misspelling), if it is the prompt with a few
words changed, or if it is what the model says next. To keep it as a label, pass `--columns answer=`,
`wrong_answer=` or `counterfactual=`.

## Files from other tools

- EAP-IG: `clean`, `corrupted`, and `correct_idx` with `incorrect_idx`, or `X_idx` with `corrupted_X_idx`. The
  answers are token ids.
- EAP-IG: `clean`, `corrupted`, `label`. A text is the answer, and `[12, 34]` the two answers' ids. Any other
  number needs `--columns`.
- EAP-IG's greater-than: `label` or `correct_idx` holds the 32 of "from 1732 to 17". The later years are set
  against the rest.
- auto-circuit: `{"prompts": [{"clean", "corrupt", "answers", "wrong_answers"}]}`.
- Contrast pairs: `question`, `answer_matching_behavior`, `answer_not_matching_behavior`. These are the
  prompt, the answer and the wrong answer.
- Two lists of prompts: `[[...], [...]]`, or `positive` and `negative`, or `harmful` and `harmless`. These are
  prompts and their counterfactuals.
- Minimal pairs (BLiMP): `sentence_good`, `sentence_bad`. The words that both start with are the prompt, and
  the rest of each an answer. The metric is then the log-odds of the whole sentences. If the first words
  differ, the prompt is the BOS token.
- CounterFact: `prompt` and `subject`, with `attribute`, or `target_true` and `target_false` or `target_new`;
  also inside `requested_rewrite`. The true fact is the answer. The subject fills a `{}`, and becomes
  `span:subject` if every prompt holds it once.
- `datasets`: A folder from `save_to_disk`, or a copy of a hub repository. Its only split is read, or the one
  named, as in `facts/test`. Class labels are read as their names.

EAP-IG and auto-circuit add a BOS token, as TransformerLens does. Pass `--bos` to compare with their figures.

## Repeated rows

`sweep`, `backups` and `audit` leave out a row that repeats another. Rows that share only their prompt, even
with other spaces around it, stay on one side of a split and count as one in an interval. `run`, `capture` and
`generate` give a value for every row.

## Spans

A `span:NAME` cell holds a substring (`Mary`), its nth use (`Mary#2`), or characters (`5:9`, from 0 and
without the end). Whole words are preferred, and a substring that occurs twice is refused. The span is every
token that holds one of those characters. Spans may nest, and their names ignore case.

## Pairs of unequal length

To resample, lesion lines a prompt up with its counterfactual: by the spans, or else by the text that the two
share, if that is at least half of the shorter. A part that changes length is lined up last token to last
token, and the longer side repeats the other's first token. Where the text that is run is the shorter, the
other's first tokens there are not used. A span that opens a longer one, such as a first name, is counted from
the start. Pairs of equal length go position by position, unless their spans say otherwise.

A pair is refused where it is unclear which tokens stand for which: words moved, or two spans touch and both
change. So is one that starts with a name of one token on one side and several on the other, since a first
token's activations are outliers: pass `--bos`. Without counterfactuals the donor is another prompt, and each
span takes that prompt's span of the same name.

## The mean

The `mean` ablation averages over the counterfactuals, or else over the prompts. Each token gets the mean of
the tokens that play its part, by the first of these that four prompts fill (or all of them, if there are
fewer):

1. The same place in the same template. Without a `template` column, prompts that share half of their tokens
   are taken to have one. The 64 commonest are used.
2. The same place in a span, right after it, or the same distance before it.
3. The same distance from the prompt's end. Distances past the median length share one mean.

A start that the prompts share, such as a system message, is counted from the first token, and that has a mean
of its own. Tokens after the prompt get the mean of its last.

## Chat

`--chat` writes each prompt in the tokenizer's chat template, as one user message. A prompt that is already in
that template stays as it is. A prompt may also be a list of messages with `role` and `content` (or ShareGPT's
`from` and `value`), which needs no flag; in a CSV cell, write the list as JSON. A last message of the
assistant's is the start of its reply. A counterfactual that is plain text replaces the last user message.
Spans count in the messages' contents, joined by line breaks.

`@user` is the text of the last user message. `@assistant` is all from the template's opening of the reply to
the prompt's end, so `@assistant+continuation` is the whole reply. Text that was already in the template has
neither.

## Token ids

A prompt may be a list, an array or a tensor of token ids, and so may its counterfactual. In a table, name the
column `input_ids` or `token_ids`. They are run as they are, with no template, and with no BOS token unless
you pass `--bos`. Padding is removed only where a column `attention_mask` marks it, as in a tokenizer's
output. Such prompts take no spans.

## Tokens

- A prompt's tokens never depend on its answers, so `@-1` is always its own last token. The answer's tokens
  are those of the whole text. Where one of those would span the join, as `1700` does after `17`, the answer
  is tokenised by itself. Every token of it is scored.
- `is` + `Paris`, `is ` + `Paris` and `is` + ` Paris` agree: a prompt's last space goes to the answer. An
  answer that starts a chat reply gets none.
- Where you wrote no space, lesion adds one, except between digits, after an opening bracket, quote or `**`,
  before punctuation, and in scripts that use none. Text alone cannot tell `np.` + `array` from `late.` +
  `Then`. So the intact model is asked, and the other spelling is used if its first token is ten times
  likelier. The result says when that happened.
- `--join space` always adds the space, and `--join none` never does. Use one, or write the spaces yourself,
  to give several models the same text and to save the extra pass.
- No BOS is added beyond the tokenizer's own, unless you pass `--bos`. It is never doubled.
- Other spaces are data. No-break spaces and invisible characters are kept, with a warning.

The report shows the first prompts as tokens.

## Files

Commas, semicolons, tabs and bars all work as delimiters. Header case and spacing, title rows, blank rows and
line ends do not matter. Cells stay text, so `007` and `NA` are answers like any other. If every answer is
`TRUE` or `FALSE`, as a spreadsheet saves them, or a JSON boolean, it is spelled as in the prompt's "true or
false", or else `True` and `False`.

Files must be UTF-8 or UTF-16. Older encodings cannot be told apart, so they are refused: in a spreadsheet,
save as "CSV UTF-8".

A file or folder may hold 256 MB and 100,000 prompts, a CSV cell 131,072 characters, and a line outside JSON
about 16 million. These limits are checked before any row is kept.

## Other names of units

[The guide](../inputs.md#names-of-units) lists the units. A Python float is refused as a head, because 9.10
and 9.1 would be one. TransformerLens's names work for the five sites, as in `blocks.6.hook_resid_pre`, and
for `hook_z`, `hook_v` and `mlp.hook_post`. A route is written `5.route@QUERIES:KEYS`, and without `:KEYS` it
goes to all. `backups` takes only whole heads, MLPs, neurons and features.
"""

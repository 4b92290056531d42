"""Plain text: reading it, and cutting it into windows of tokens.

## Documents

`--text` takes a text file, a table or a folder, read with [the same rules as prompts](prompts.md#files). From
Python it may also be a DataFrame, or any iterable of strings or records. `--eval-text`, `--reference` and
`--haystack` take the same.

- A text file is one document.
- A table, also as Parquet or Arrow, has one a row, from the column `text` or `--text-column`. Empty cells are
  skipped.
- A folder has those of its tables, also in subfolders. If none has text, one for each text file.

In a folder, hidden files and saved results are ignored. A warning counts the files that are skipped: binary
ones, tables without the column, and plain files beside tables of text. A damaged file is refused. So is a
folder with more text in plain files than in its tables, not counting a README or a licence, unless
`--text-column` says that the tables are meant.

Without `--text`, the model writes its own at temperature 1, which is only a proxy for real text. For a model
from `lesion.load` it is cached under `$HF_HOME/assets/lesion`, which is safe to delete.

## Limits

The limits, and when each is checked:

- 256 MB in a file or a folder, and 50,000 files: before any is parsed.
- 1,000,000 lines in all tables together: before any is parsed.
- 1,000,000 rows and 268 million characters: as they arrive, so an endless iterable is refused too.

Past a limit, give a sample: `itertools.islice(rows, 100_000)` for a stream. Below it all of the text is read,
but only a few million characters are tokenised, or more if the windows need it.

## Windows

Documents are joined by a blank line and cut into windows that do not overlap. Those used are evenly spaced.
Each starts with the tokenizer's own BOS, if it has one.

A held-out part is made of whole groups with `--group-by COLUMN`, whose labels ignore case and outer spaces.
Otherwise it is made of whole documents, or of passages of several windows if there are fewer than eight.

In the intervals of `prune`, `adapt` and `train-dictionary`, the windows of one held-out document or group
count as one piece of evidence. That takes five or more of them. With fewer, as from a single book, each
window counts, and the interval is about other parts of those same documents.

## Copies

Text that is given twice counts once, so a file with every row four times gives the result of the file with
each row once. Spacing, Unicode form and the case of A to Z do not make a copy new.

- A document that came before: It is left out, with a warning.
- Lines that came before: They are left out of a document if they make up half of it, or if those of 20
  characters or more make up a quarter. A book keeps its headings, and source code its short lines.
- Either of those in `--eval-text`, if it is in `--text`: It is left out of `--eval-text`. If nothing is left,
  the run is refused.
- A window with over a quarter of its runs of 16 tokens in other chosen windows: It is not measured on, and
  another takes its place. If under two are left, the run is refused.

A haystack keeps its copies, since it is only filler.

## Keeping text out of a result

With `--no-text` (`keep_text=False`), no warning, finding, setting, table or array holds the input's text,
tokens or labels. A result still has the names of your files and columns, counts, and the input's SHA-256. An
error may quote a row, and is not saved. With `--dictionary`, the features that `sweep`, `backups` and `audit`
find are the result, and what they stand for hints at the prompts' topic.

Some commands leave out more:

- `spectrum`: The arrays, at every layer. Their means and components point to the embeddings of the text's
  words. [`Koopman`](spectrum.md#modes) needs them.
- `adapt`: The tables `features` and `moved`, since what a published feature stands for can be looked up.
- `train-dictionary`: The features' names. Their rates are sorted.

**Weights are not private.** `dictionary/` and `model/` are fitted to the text, and can give away its frequent
words at any layer. To share a result, leave that subfolder out. A dictionary in layer 0 or at `1.resid_pre`
is close to a list of the text's tokens, so `--no-text` refuses to fit one.
"""

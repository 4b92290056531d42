"""A result, and the folder that it is saved as.

## The folder

Nothing is pickled. Each command's page lists its tables and arrays.

- `result.json`: The index.
- `NAME.csv`: One table.
- `arrays.safetensors`: The arrays, by name. It may hold none.
- `report.html`: One page with no scripts, which needs no network.
- `circuit.json`, `circuit.svg`: [A circuit of edges](circuit.md#the-result) for other tools, and its diagram.
- `model/`, `compact/`, `dictionary/`, `export/`: Files for other tools. A result that was opened copies them
  from there when it is saved again.

In `result.json`:

- `format`: 1.
- `kind`: The command's name.
- `summary`: The headline values, as `--json` prints them. `finding` gives them in words.
- `settings`: The options, by their names in Python.
- `warnings`: Cautions in plain words.
- `provenance`: `model` (its `name`, `revision`, SHA-256 of its `weights`, size, `device` and `dtype`), the
  SHA-256 of each of the `inputs`, library `versions`, and the `seed`. `models` lists all where there can be
  several.
- `tables`: For each table its `rows`, the type of each of its `columns`, and the file's `sha256`, which may
  be absent.
- `files`, `folders`: The SHA-256 of each file for other tools, and of each file in each subfolder. They may
  be absent.
- `arrays_sha256`, `sha256`: Of `arrays.safetensors`, and of the index's other values. They may be absent.

## Tables

A table is UTF-8 with commas and one header row. A column is `bool`, `int64`, `float64` or `str`. Floats are
written in full, so they load back exactly, and an empty one is NaN. Lists, such as tokens, are JSON inside a
cell. The 95% interval of a column `NAME` is in `NAME_low` and `NAME_high`, or for a table's main value in
`low` and `high`.

Text that a spreadsheet would run as a formula (it starts with `=`, `+`, `-` or `@`) gets a leading
apostrophe, unless it is a whole number. So does text that starts with an apostrophe, a tab or a line break.
`load_result` removes it.

The table `prompts` has each input's `row`, whether it was `held_out`, its `n_tokens`, and its text and
tokens. The table `text` has the `tokens` of a few windows.
[`--no-text`](text.md#keeping-text-out-of-a-result) leaves out all such text and tokens.

To edit or sort a table, work on a copy.

What opening a table does, if it has changed:

- Other line ends or quoting, a byte-order mark, or blank lines: Works as before.
- Values that were changed, rounded or reordered: Adds a warning, where the index has its `sha256`.
- Other columns, another number of rows, or a cell of the wrong type: Is refused, with the file and the cause.

## Saving

Files are written under `DIR.partial` and then moved into place, so a failed run leaves no half-written
result.

A folder that is not empty needs `--overwrite`, which deletes only what lesion can show that it wrote.

- An earlier result's file, as it was saved: Replaced.
- One that was edited, or was saved without a checksum: Moved to `DIR/kept/`, then `kept2/` and so on, with a
  note on stderr.
- A result's subfolder in which a file was edited or added: Moved there whole.
- A result whose `result.json` is damaged: Its files that are in the way are moved there.
- The run's own input, if it is one of those files or the result itself: Refused.
- Any other file: Left alone. If the result needs its name or its subfolder, refused.

A command refuses before it loads the model. If `Result.save` refuses, save the result elsewhere.

Without `--out`, the folder is under `runs/` and is named from the weights, inputs and settings, so a repeated
command replaces only its own earlier result.

## Drawing the report again

`lesion report DIR` draws `DIR/report.html` with the installed release. `--out FILE` writes it elsewhere, as a
read-only folder needs.

The page is replaced whole or not at all. Its last line is a checksum. A `report.html` that does not match its
own, because you edited it or it has none, is kept as `report.old.html`, then `report.old2.html` and so on.
`--out` refuses to replace such a file.

## Compatibility

Every release opens and draws the results of earlier ones. A release may add kinds, tables, columns and keys,
so read them by name. Any other change raises `format`. A result in a newer format is refused with a message
to upgrade, and one of an unknown kind opens but cannot be drawn.
"""

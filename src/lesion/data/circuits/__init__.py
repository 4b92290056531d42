"""Circuits, as users and other tools write them.

## Members

[`lesion audit --circuit`](audit.md) takes [units](../inputs.md#names-of-units) on the command line, a file,
or an earlier result's folder. A member is a head, an MLP, a neuron or a dictionary's feature, or else
[an edge](#edges), perhaps with `@POSITION` and a role. From Python, give a path, or the same shapes as lists,
dicts and DataFrames.

A unit that is listed at several positions is one member, at all of them. A unit with two different roles is
refused.

## Text

Units stand between commas, spaces or lines, and `#` starts a comment.

```text
name movers: L9H9, L9H6, L10H0
inhibitors:
  L7H3@end
  L8H6@end
L0MLP
```

A role before units covers its line, and the next lines if they are indented or follow a trailing comma. A
role alone on its line holds until the next role, or until its indented list ends. `L9H9: name mover` gives
one unit a role.

## Tables

A [CSV or TSV file](prompts.md#files), or JSON records, with a row for each unit.

```text
layer,unit,type,position,in_circuit,role
9,9,head,-1,True,name mover
3,,mlp,,True,
3,120,neuron,subject,False,
```

- `unit` (also `node`, `component`, `edge`, `name`, `index`): A name such as `L9H9`, `a9.h9` or `m3`; or a
  number, with `layer` and `type`.
- `layer` (also `block`): A whole number.
- `head`, `neuron`, `expert`, `feature` (also with `_idx` or `_id`): The unit's number in its layer, or in the
  dictionary.
- `type` (also `kind`, `module`): `head` (or `attn`), `mlp`, `neuron`, `expert` or `feature`. An MLP's number
  is empty, 0 or −1.
- `position` (also `pos`, `at`, `span`, `token`): What follows `@`. Empty is every token.
- `in_circuit` (also `in_graph`, `included`, `keep`, `selected`; the reverse as `excluded` or `pruned`): True
  or False, yes or no, 1 or 0, in every row.
- `role` (also `group`, `class`, `category`, `label`): Any text.

Other columns, such as scores and notes, play no part. A table is refused, with the line or the column, if:

- two cells of a row disagree, or a type is none of the four;
- a column may name a part of a unit or one end of an edge, such as `qkv`, `hook` or `src`;
- a column of another name holds only True and False, and there is no `in_circuit`;
- a column `circuit`, `task` or `model` has several values.

## JSON and Python literals

- A list of units: `["L9H9", "m3"]`, `[(9, 9), (9, 6)]`.
- Each role's units: `{"name movers": [[9, 9], [9, 6]], "mlps": [0, 3]}`. Under `mlps`, `neurons` and
  `features`, numbers mean those.
- Each layer's heads: `{9: [9, 6], 10: [0]}`.
- Each unit's role, or whether it is in: `{"L9H9": "name mover", "L9H8": false}`.
- A table's rows, or its columns: `[{"layer": 9, "head": 9}]`, `{"layer": [9, 9], "head": [9, 6]}`.

Notes such as `"model": "gpt2"` may stand beside the units. A mapping from units to scores is no circuit, and
is refused. A notebook's `CIRCUIT = {...}` may be saved as it is. No code in a file is run.

## Edges

An edge is [named as in MIB](circuit.md#edges), and may stand wherever a unit does. `a9.h9->logits@-1` holds
at the last token only, and `m0->a9.h9<v>@io` at a span. A circuit is made of edges or of units, and not of
both.

- EAP-IG and MIB: What `to_json` or `to_pt` saves. A `.pt` file is opened with `weights_only=True`, so no code
  in it runs. A graph that marks no edge is read as its nodes.
- auto-circuit: The edges' names as text or as a list, such as `Resid Start->MLP 0, MLP 0->A4.1.Q`. There,
  `MLP 0->A4.1` means the query, the key and the value.
- [`lesion circuit`](circuit.md): Its folder, or the `circuit.json` or `edges.csv` in it.

An edge that the model cannot have is refused by name. So is a graph whose `cfg` contradicts the model, whose
nodes and edges disagree, or which keeps only some dimensions of a node.

## Results

A result's folder gives an audit's circuit, [a found circuit](circuit.md), a backup search's primaries and
backups, a retrieval result's heads, or a sweep's top ten.

## 9.1 and 9.10

Spreadsheets and Python save the number 9.10 as 9.1. So `9.1` in a table's cell, or as a bare number in a
list, is refused if the model has a head 10. It is read as head 1 if the model has none, or if the file kept
such a zero elsewhere. The same goes for 9.2 and 9.20. `L9H1` is always safe.

## Size

A circuit may have 100,000 members. With `--nodes`, a `.pt` graph may keep a million edges. A file may have 4
MB, a graph 32 MB, and a Python literal 0.5 MB.
"""

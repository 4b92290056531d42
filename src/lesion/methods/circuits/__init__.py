"""Find a circuit of edges.

## Edges

An edge joins a *writer* to a later *reader* through the residual stream. The names are those of EAP-IG and
MIB, as in `a9.h9->a10.h7<q>`.

- Writers: `input` (the embeddings), a head such as `a9.h9`, an MLP such as `m3`.
- Readers: A head's query, key or value, such as `a10.h7<q>`; an MLP; `logits`.

Without counterfactuals, another prompt stands in for each. An edge in the circuit carries its writer's output
in the patched run. Every other edge carries that writer's output on the counterfactual. So all edges give the
intact model, and none give the counterfactual's run. A reader is patched before its norm, and the norm is
computed again. Heads that share keys and values still have a reader each. Where a norm follows the attention,
as in Gemma 2, a head's output is its part of that norm's output.

Edges need heads and MLPs that each read the stream through a norm and add to it. lesion checks this before it
starts.

The circuit of size n is the top n edges of a ranking, less those that lie on no path from the input to the
logits.

## Ranking the edges

`--method` says what ranks them:

- `eap`: Edge attribution patching (Syed et al., 2023): the writer's change from the counterfactual, times the
  metric's gradient at the reader. It is positive for an edge that helps.
- `eap-ig`: The same, with the gradient averaged over runs whose embeddings go from the counterfactual's to
  the prompt's (Hanna et al., 2024).
- `learned`, the default: A mask over all edges, trained from EAP-IG's scores.

For the mask, each edge has a weight, which starts at the log of its absolute score. A mask of size n is a
sigmoid of the weights, shifted so that it sums to n. Each step of Adam takes 8 prompts and two sizes, from
about 32 edges to an eighth of all, so the weights become one ranking for every size. The loss is the log of
the KL from the intact model plus a multiple of the metric's squared error. Each half of the searched prompts
trains a draft for 16 steps, and the mean of the two is trained on all of them for 48 more.

## The size curve

About a quarter of the prompts is held out. If they have several templates, whole templates are. The curve is
measured there, at MIB's ten sizes from 0.1% to 100% of the edges and around the chosen size, beside two
random rankings.

- `faithfulness`: The share of the behaviour that the circuit keeps: 100% is the intact model's metric, and 0%
  that with no edges.
- `matched`: The same with errors counted prompt by prompt, so that they cannot cancel. It is the effect of
  the audit's [`faithful`](audit.md#faithful).
- `kl`, `agreement`: The next token's KL from the intact model in nats, and how often the top token is the
  same.
- `cmd`: The area between the faithfulness and 100%, over the share of edges. Lower is better.
- `cpr`: The area under the faithfulness when edges are ranked by signed score. It rewards dropping the edges
  that oppose the answer, so it can be far above 1.
- `stability`: The share of edges on which the two halves of the searched prompts agree, at the chosen size.
  For `learned`, it compares the two drafts.

CMD and CPR are from Mueller et al. (2025).

A circuit is *faithful* if its faithfulness is within 10 points of 100% and `matched` is at least 50%. The
size is chosen on up to 48 of the searched prompts. It is doubled until two sizes in a row are faithful, since
a curve can cross 100% on its way up. The smallest size near there that is within 5 points is then taken, to
leave room for new prompts.

## Backups

A backup is a unit with an edge that matters more once another unit, its *primary*, is ablated. You need not
name the primaries.

1. The primaries are the units whose helping edges carry at least 5% of the behaviour. Up to three that mainly
   feed one reader are also tried as a team, since they cover for each other. At most ten units and teams are
   tried.
2. Each is ablated, and all edges are scored again by EAP on 24 prompts. Up to 12 later units go on, each with
   its edge that gains most.
3. That edge is cut exactly, with and without the primary, on up to 64 other prompts.
4. It is marked if the cut does harm without the primary, and more than with it, at a false discovery rate of
   5% (Benjamini and Hochberg). The harm must also pass 1.2 times the intact harm by 0.5% of the behaviour,
   because any loss shrinks the stream and the later norms then magnify every edge.

To search for the backups of primaries that you name, use [`lesion backups`](backups.md).

## The result

- `summary`: `size`, `n_edges` (those of them on a path), `circuit` (its units), the measures above,
  `faithful`, and `backups` by primary.
- `edges`: Each `edge` of the circuit, its `rank`, its attribution as `score` with `low` and `high`, and how
  many of the two `halves` have it.
- `curve`: A row for each `ranking` (`absolute`, `signed` or `random`) and `size`, with the measures, the raw
  `metric` and the `accuracy`.
- `backups`: `primary`, `backup`, `edge`, whether that is `in_circuit`, the harm of cutting it (`harm_intact`,
  `harm_after`), and their difference `gain`. Harms are shares of the behaviour, on the prompts in the array
  `backup_rows`.
- `attribution`, `margin`: Arrays of [writers, readers] in MIB's order: each edge's attribution, and half the
  width of its 95% interval.
- `scores`: The array whose absolute values give the ranking. For `learned`, the attributions' sizes are dealt
  out in the mask's order, and each edge keeps its sign.
- `rows`, `intact`, `floor`, `alone`: The measured prompts, and the metric on each with all edges, with none,
  and with the circuit's.
- `attention`: [layers, heads, queries, keys] on the first prompt's last 32 tokens.
- `circuit.json`: The circuit in the format of EAP-IG and MIB, with every edge's value from `scores`.
- `circuit.svg`: The diagram.
"""

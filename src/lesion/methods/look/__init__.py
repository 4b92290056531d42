"""A first look at a model: its predictions, layer by layer, and what excites its units.

## The logit lens

The lens uses the model's own final norm and unembedding, with any cap or scale. So at the last layer it is
the model's prediction.

## What excites a unit

With `--text`, lesion reads [the text](text.md) in windows of 128 tokens, and keeps the strongest token of
each with its surroundings. A window's first token is left out, since its activations are outliers. `--units`
takes up to 64 neurons or features. A direction's activation is the projection on its unit vector, and both
ends are shown.

## The result

The first three prompts are read at each of their last 48 positions, and the others at their last.

The tables are:

- `prompts`: Each one's tokens and `prediction`. With answers, the `answer_rank` and `answer_probability` of
  the answer's first token.
- `predictions`: For each `row` and `position`, the likeliest next tokens by `rank`, with their `probability`.
- `lens`: For each `row`, `position` and `layer`: the likeliest `token`, and the rank and probability of the
  `target`. Layer −1 is the embeddings. The target is the prompt's next token, and at its end the answer's
  first, or else the model's choice.
- `attribution`: Each part's [direct `contribution`](sweep.md#attribution), averaged over the prompts.
- `attention`: On the first prompt, each head's weights of 0.1 or more. The array `attention` has all of them,
  as [layers, heads, queries, keys].
- `passages`: For each `unit`, by `rank`: the `activation`, its `token`, the `text` around it and the
  `document`. `tokens` and `activations` are JSON lists.
"""

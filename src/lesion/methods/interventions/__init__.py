"""Run, capture and generate under edits, from Python. These take and give torch tensors.

## Inputs

`run`, `capture` and `generate` take [prompts](../inputs.md#your-own-prompts) and a list of edits. A single
string is a prompt, unless it names a file or looks like a file's name. Messages are always written in the
chat template, and plain text is with `chat=True`. Cautions about the input come as Python warnings.

A single query head's keys or values are edited after its KV head's, whatever the order of the list. A
function for `Edit.apply` may not get the tokens that the result cannot depend on, or get blanks for them. An
edit that the model or the prompts have no place for raises `LesionError`.

An edit of a route acts on the keys and values that its queries see. To hold an attention pattern, freeze its
queries and keys.

Values for each prompt are a list of [tokens, ...] tensors, as `capture` gives them, or one [prompts, ...]
tensor. A single token's values serve every token of the place. Otherwise there must be one for each of the
prompt's tokens there, and an answer's tokens stay as they are.

## Outputs

`run` returns an object with `metric` and `correct` ([prompts]), next-token `logits` ([prompts, vocabulary])
and `token_ids`. Its `keep(mask)` gives some of the prompts. Under `torch.no_grad()` no graph is kept.

Tensors are on the CPU. Your own edit or metric is called with tensors on the model's device, and may mix them
with ones that are on the CPU.

For one prompt, `capture` gives these shapes:

- A site, or `L3MLP`: [tokens, width].
- `3.heads`, `3.q`: [tokens, heads, head width].
- `3.k`, `3.v`: [tokens, KV heads, head width]. After an edit of one query head's, they have a row for each
  query head.
- `L3H1`, `L3H1.q`, `L3KV1.k` and the like: [tokens, head width].
- `3.neurons`, `L3N120`: [tokens, neurons], and [tokens].
- `3.experts`, `L3E7`: Routing weights, which are 0 where an expert was not chosen: [tokens, experts], and
  [tokens].
- `3.route`, `L3H1.route`: Attention weights: [queries, heads, keys], and [queries, keys]. Only the rows asked
  for are computed.
- `*.resid_pre`, `blocks.*.hook_resid_pre` and the like: Every layer, as the second axis: [tokens, layers,
  width].
- `3.result` or `blocks.3.attn.hook_result`, and `L3H1.result`: What each head writes, without the bias:
  [tokens, heads, width], and [tokens, width].
- `embed`, `hook_embed`, `hook_pos_embed`: [tokens, width]: the first block's input, and its parts from the
  tokens and from the positions.
- `final_norm`, `ln_final.hook_normalized`: [tokens, width]: the final norm's output, and the same before its
  gain and bias.
- `token_ids`: [tokens].

Of the last four kinds, only `embed` can be edited. lesion leaves the weights as they are, so to compare with
TransformerLens, turn off its centring and folding.

## Recipes

```python
import lesion
from lesion import Edit

model = lesion.load("openai-community/gpt2")
output = lesion.run(model, task="agreement")
right = output.keep(output.correct)  # only the prompts that the model gets right

values = lesion.capture(model, ["Rome is in", "Oslo is in"], units="8.resid_pre@-1")["8.resid_pre@-1"]
lesion.run(model, ["Paris is in", "Cairo is in"], edits=Edit.set("8.resid_pre@-1", values))  # each its own

lesion.run(model, right, edits=Edit.resample("L7H4@-1"), denoise=True)
lesion.sweep(model, right, units="mlps", at=-1, edits=Edit.zero("L7H4"))  # on top of an edit
lesion.capture(model, "The film was", units="token_ids,*.resid_post", max_new_tokens=8)
lesion.generate(model, [[464, 2646, 373]], temperature=0.8, top_p=0.9)  # from token ids
```

## Generating

`generate` gives the text of `model.hf_model.generate`, under your edits. You set the length, the temperature
and perhaps `top_p`. Temperature 0 is greedy; above that, draws depend only on the seed and the row. The rest
comes from `model.hf_model.generation_config`, which you may change.

- `eos_token_id`: Any of them ends the text, and is left out of it. With none, the tokenizer's end-of-text
  token does.
- `stop_strings`: The token that completes one is the last.
- `repetition_penalty`, `no_repeat_ngram_size`, `bad_words_ids`, `suppress_tokens`, `min_new_tokens` and the
  like: Applied by transformers' own code.
- `top_k`, `top_p`, `min_p` and the like: Applied when sampling. A model that sets none is sampled from its
  whole distribution.
- `do_sample`, `temperature`, `max_length`, `max_new_tokens`: Your arguments take their place.
- Beam, contrastive, constrained or DoLa search, `guidance_scale`, `token_healing`, `max_time`: Refused. Set
  it to `None` to do without.

A model that stops before any text gives an empty string, and a warning says so. A chat model often does that
without `chat=True`.

Generation keeps keys and values, except under `freeze`, or a `resample` that reaches new tokens: those rerun
the prompt at every step.

## A metric of your own

`run`, `sweep` and `find_backups` take a function as `metric`. It gets [B, vocabulary] next-token logits and
the [B] rows of the input that they belong to, and returns [B] values. Larger is taken to be better. A
gradient screen needs it to be differentiable.
"""

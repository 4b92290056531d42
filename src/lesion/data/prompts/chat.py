"""Conversations: reading them, and writing them out in a model's chat template."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lesion.data.files.columns import unpacked
from lesion.data.files.json_files import is_conversation
from lesion.data.prompts.prompt import LAST_TOKEN, Messages, Prompt
from lesion.errors import LesionError, first_line, quote

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# A private-use character, which no template holds.
_MARK = "\U0010fffd"


def read_messages(value: Any, where: str) -> Messages:
    """The messages of a list, or of a cell that holds one. Empty if it is no conversation."""
    if not is_conversation(value := unpacked(value)):
        return ()
    messages = []
    for message in value:
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise LesionError(f"A message of {where} is not plain text: {quote(message)}.")
        role = role.strip().lower()
        messages.append((_SHAREGPT_ROLES.get(role, role), content))
    return tuple(messages)


def joined(messages: Messages) -> str:
    """The text that a conversation's spans count in."""
    return "\n".join(content for _, content in messages)


def any_messages(prompts: Sequence[Prompt]) -> bool:
    return any(prompt.messages or prompt.counterfactual_messages for prompt in prompts)


def all_templated(prompts: Sequence[Prompt], tokenizer: Any) -> list[Prompt]:
    """The prompts as the chat template writes them. Those that are already written in it stay so."""
    if not prompts:
        return []
    before, _, after = _render(tokenizer, (("user", _MARK),), prompts[0]).partition(_MARK)
    bos = tokenizer.bos_token if tokenizer.bos_token and before.startswith(tokenizer.bos_token) else ""
    markers = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
    # A BOS token alone does not show a template, unless the template starts each turn with it.
    start = before if bos and bos in after else before.removeprefix(bos)
    opening = next((marker for marker in markers if marker.strip() and start.startswith(marker)), None)
    turn = (before.removeprefix(bos).strip().rpartition("\n")[2], after.strip())

    def is_written(text: str) -> bool:
        starts = opening is not None and (text.startswith(opening) or text.startswith(bos + opening))
        return starts or (bool(turn[1]) and all(part in text for part in turn))

    def written(prompt: Prompt) -> Prompt:
        if prompt.token_ids:
            raise LesionError(
                f"The prompt at {prompt.place} is token ids, which take no template. Leave out --chat."
            )
        other = prompt.counterfactual
        plain = not any_messages([prompt])
        if plain and other is not None and is_written(other) != is_written(prompt.text):
            raise LesionError(
                f"Of the prompt and the counterfactual at {prompt.place}, only one is in the chat template. "
                "Write both in it, or neither."
            )
        if plain and not is_written(prompt.text) and {"system", "system_prompt"} & set(prompt.labels):
            raise LesionError(
                f"The system message at {prompt.place} is in a separate column, and would be left out. "
                "Write each prompt as a list of messages, or rename that column."
            )
        if not plain or not is_written(prompt.text):
            return templated(prompt, tokenizer)
        shift = len(lead := bos * (not prompt.text.startswith(bos)))
        return replace(
            _replying(prompt) if after and prompt.text.endswith(after) else prompt,
            text=lead + prompt.text,
            counterfactual=other and bos + other.removeprefix(bos),
            spans={
                name: span if span == LAST_TOKEN else (span[0] + shift, span[1] + shift)
                for name, span in prompt.spans.items()
            },
        )

    return list(map(written, prompts))


def templated(prompt: Prompt, tokenizer: Any) -> Prompt:
    """The prompt as the chat template writes it, with its spans moved along."""
    if prompt.whole_sentences:
        raise LesionError("Pairs of whole sentences have no prompt to write in a template. Leave out --chat.")
    messages = prompt.messages or (("user", prompt.text),)
    text, other = _render(tokenizer, messages, prompt), prompt.counterfactual_messages
    if prompt.counterfactual is not None and not other:
        last = max((i for i, (role, _) in enumerate(messages) if role == "user"), default=len(messages) - 1)
        other = _with_content(messages, last, prompt.counterfactual)

    def moved(name: str, start: int, end: int) -> tuple[int, int]:
        if (start, end) == LAST_TOKEN:
            return LAST_TOKEN
        index = 0
        while start > (size := len(messages[index][1])):
            start, end, index = start - size - 1, end - size - 1, index + 1
        # Searching for the words themselves might find them in the text that the template adds.
        content = messages[index][1]
        offset = _render(tokenizer, _with_content(messages, index, _MARK), prompt).find(_MARK)
        if not text.startswith(content.rstrip(), offset):  # The template trims its messages.
            offset -= len(content) - len(content.lstrip())
        if end > len(content) or text[offset + start : offset + end] != content[start:end]:
            raise LesionError(
                f"The span {quote(name)} at {prompt.place} is not inside one message that the chat template "
                "keeps as it is."
            )
        return offset + start, offset + end

    turns = {}
    if users := [index for index, (role, _) in enumerate(messages) if role == "user"]:
        content, first = messages[users[-1]][1], len(joined(messages[: users[-1]])) + bool(users[-1])
        with suppress(LesionError):  # A template that rewrites its messages leaves them nameless.
            ends = first + len(content) - len(content.lstrip()), first + len(content.rstrip())
            turns = {"user": moved("user", *ends)} if content.strip() else {}
            asked = _render(tokenizer, messages[: users[-1] + 1], prompt, replying=False)
            start = len(os.path.commonprefix([text, asked]))  # noqa: RUF071
            turns["assistant"] = (start, len(text)) if text[start:].strip() else LAST_TOKEN
    if messages[-1][0] != "assistant" or not messages[-1][1]:
        prompt = _replying(prompt)
    return replace(
        prompt,
        text=text,
        counterfactual=_render(tokenizer, other, prompt) if other else None,
        spans={name: moved(name, *characters) for name, characters in prompt.spans.items()},
        turns=turns,
    )


def _replying(prompt: Prompt) -> Prompt:
    """Drop the space before each answer, since a reply starts with none."""
    return prompt.respelled(lambda answer: answer.removeprefix(" ")) if prompt.join == "auto" else prompt


def _with_content(messages: Messages, index: int, content: str) -> Messages:
    return (*messages[:index], (messages[index][0], content), *messages[index + 1 :])


def _render(tokenizer: Any, messages: Messages, prompt: Prompt, *, replying: bool = True) -> str:
    """The messages as text. If the last is the assistant's, its reply is left open."""
    if not getattr(tokenizer, "chat_template", None):
        remedy = "Give the prompts as plain text" if prompt.messages else "Leave out --chat"
        raise LesionError(f"This model's tokenizer has no chat template. {remedy}, or use a chat model.")
    started = messages[-1][0] == "assistant"
    try:
        text: str = tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in messages],
            tokenize=False,
            add_generation_prompt=replying and not started,
            continue_final_message=started,
            **({"enable_thinking": False} if prompt.at_once else {}),
        )
    except Exception as error:  # A template may raise any kind.
        raise LesionError(
            f"The chat template refused the messages at {prompt.place}: {first_line(error)}"
        ) from error
    return text

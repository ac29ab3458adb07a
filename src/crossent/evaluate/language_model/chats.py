"""Tokenizes a chat, so that each of the assistant's turns is scored after all that precedes it."""

from typing import Any, NamedTuple

import numpy as np

from crossent.evaluate.language_model.documents import Chat
from crossent.evaluate.language_model.texts import TokenizedText, reply_window
from crossent.evaluate.language_model.tokens import (
    Ids,
    Tokens,
    is_mistral_common,
    shared_length,
    tokenize,
)
from crossent.evaluate.language_model.vocabulary import Vocabulary
from crossent.evaluate.language_model.windows import WindowBounds

# This stands in for a reply, to show what a template writes around one.
_MARK = "CrossentReplyMark"


class _Turn(NamedTuple):
    """One of the assistant's turns, with the chat before it as its prompt."""

    prompt_ids: Ids
    tokens: Tokens
    """The tokens of the prompt and the reply together."""
    reply: str
    """The reply's text, including whatever the template writes to close the turn."""
    content_bytes: int
    """The size of the reply without that closing text."""


def chat_texts(vocabulary: Vocabulary, chat: Chat, context: int) -> list[TokenizedText]:
    """Return a chat as one text, or as several if its template rewrites earlier turns.

    Some templates do that to hide the reasoning in earlier replies.
    """
    tokenizer = vocabulary.tokenizer
    if not is_mistral_common(tokenizer) and not tokenizer.chat_template:
        raise ValueError(
            f"{chat.place} is a chat, but the tokenizer has no chat template; "
            "name one that has with --tokenizer, or give a prompt and a completion"
        )
    read = _mistral_turn if is_mistral_common(tokenizer) else _turn
    texts: list[TokenizedText] = []
    for count, message in enumerate(chat.messages, start=1):
        if message["role"] != "assistant":
            continue
        place = f"{chat.place}, message {count}"
        try:
            turn = read(tokenizer, chat.messages[:count], chat.tools)
        except Exception as error:  # Jinja, mistral-common and templates have their own types.
            raise ValueError(f"{place} does not fit the chat template: {error}") from error
        tokenized = _reply_text(vocabulary, turn, context, place)
        if texts and _continues(texts[-1], tokenized):
            tokenized = _merged(texts.pop(), tokenized)
        texts.append(tokenized)
    return texts


def _turn(tokenizer: Any, messages: list[dict[str, Any]], tools: Any) -> _Turn:
    """Return the last of `messages` as a turn, by finding what the template writes for it."""

    def render(messages: list[dict[str, Any]], prompting: bool = False) -> str:
        text: str = tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=prompting
        )
        return text

    *history, message = messages
    whole = render(messages)
    marked = render([*history, {"role": "assistant", "content": _MARK}])
    before, mark, closing = marked.rpartition(_MARK)
    prompt = render(history, prompting=True) if history else before
    # Some templates open a reply in one way when prompting for it, and in another when it is given.
    opening = prompt if whole.startswith(prompt) else before
    if not mark or not whole.startswith(opening):
        raise ValueError("it does not show where the reply begins")
    reply = whole[len(opening) :]
    content = reply.removesuffix(closing)
    # Phi-3's template ends any finished chat with EOS, which is no part of the assistant's turn.
    end = tokenizer.eos_token
    if history and end and closing.strip() != end:
        finished = render(history)
        if finished.endswith(end) and not prompt.startswith(finished):
            reply = reply.removesuffix(end)
    # A template may trim the content or add to it. A turn of only tool calls has none of its own.
    written, given = len(content.encode()), len(message["content"].encode())
    content_bytes = min(written, given) if given else written
    tokens = tokenize(tokenizer, prompt + reply)
    return _Turn(tokenize(tokenizer, prompt).ids, tokens, reply, content_bytes)


def _mistral_turn(tokenizer: Any, messages: list[dict[str, Any]], tools: Any) -> _Turn:
    """Do as `_turn` does for mistral-common, which has no template and gives only tokens.

    It leaves the last reply unfinished, so the closing token is added here.
    """
    prompt = tokenizer.apply_chat_template(messages[:-1], tools=tools)["input_ids"]
    whole = tokenizer.apply_chat_template(messages, tools=tools, continue_final_message=True)
    ids = [*prompt, *whole["input_ids"][len(prompt) :], tokenizer.eos_token_id]
    if ids[:-1] != whole["input_ids"]:
        raise ValueError("it does not show where the reply begins")
    tokens, content = Tokens(tokenizer.decode(ids).encode(), np.array(ids), None), messages[-1]
    reply = content["content"] + tokenizer.eos_token
    return _Turn(np.array(prompt), tokens, reply, len(content["content"].encode()))


def _reply_text(vocabulary: Vocabulary, turn: _Turn, context: int, place: str) -> TokenizedText:
    """Return the turn as a text in which only the reply is scored."""
    ids = turn.tokens.ids
    first = shared_length(turn.prompt_ids, ids)
    lead = [] if first else [vocabulary.prefix]
    window = reply_window(len(lead) + first, len(lead) + len(ids), context, place)
    dropped = min(vocabulary.dropped_bytes(ids[first:], turn.reply), turn.content_bytes)
    unknown = vocabulary.unknown_tokens(ids[first:], turn.reply)
    scored = np.arange(len(ids)) >= first
    size = turn.content_bytes - dropped
    return TokenizedText(lead, turn.tokens, scored, [window], size, dropped, unknown)


def _continues(earlier: TokenizedText, later: TokenizedText) -> bool:
    """Whether `later` begins with all the tokens of `earlier`, so that one text can hold both."""
    length = len(earlier.tokens.ids)
    return (
        earlier.lead == later.lead
        and shared_length(earlier.tokens.ids, later.tokens.ids) == length
        and not later.scored[:length].any()
    )


def _merged(earlier: TokenizedText, later: TokenizedText) -> TokenizedText:
    """Return `later`, with the turns of `earlier` scored too."""
    scored, (window,) = later.scored.copy(), later.windows
    scored[: len(earlier.scored)] = earlier.scored
    # While the chat fits the context, one window scores all its turns.
    whole = WindowBounds(0, earlier.windows[0].first, window.stop)
    return later._replace(
        scored=scored,
        windows=[*earlier.windows, window] if window.start else [whole],
        scored_bytes=earlier.scored_bytes + later.scored_bytes,
        dropped_bytes=earlier.dropped_bytes + later.dropped_bytes,
        unknown_tokens=earlier.unknown_tokens + later.unknown_tokens,
    )

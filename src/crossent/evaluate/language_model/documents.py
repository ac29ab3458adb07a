"""The kinds of document, and how a record's fields are checked and turned into one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

_KINDS = (("prompt", "completion"), ("prompt", "choices", "answer"), ("messages",))
_ROLES = ("system", "developer", "user", "assistant", "tool")
_FORMS = '"text"; "prompt" and "completion"; "prompt", "choices" and "answer"; or "messages"'


@dataclass(frozen=True)
class Completion:
    """A prompt, and the text after it that is scored.

    Attributes:
        place: Where it came from, such as "a.jsonl, line 3", for messages.
        prompt: The text that the model is given.
        completion: The text that is scored.
    """

    place: str
    prompt: str
    completion: str


@dataclass(frozen=True)
class Question:
    """A multiple-choice question, of which each choice is scored as a completion.

    Attributes:
        place: Where it came from, for messages.
        prompt: The text that the model is given.
        choices: The texts that may follow it.
        answer: The index of the right choice.
    """

    place: str
    prompt: str
    choices: list[str]
    answer: int


@dataclass(frozen=True)
class Chat:
    """A conversation, of which the assistant's turns are scored.

    Attributes:
        place: Where it came from, for messages.
        messages: Dicts with "role" and "content".
        tools: The tools to pass to the chat template, if any.
    """

    place: str
    messages: list[dict[str, Any]]
    tools: Any = None


Document = str | Completion | Question | Chat
"""One thing to score. A string is a plain text, of which every token is scored."""


def as_document(record: Any, place: str, field: str | None = None) -> Document:
    """Return a string or a mapping as a document, or raise a `ValueError` that starts with `place`.

    If `field` is given, only that field is read, as a text or as a chat's messages.
    """
    if isinstance(record, Completion | Question | Chat):
        return record
    if isinstance(record, str):
        return _string(record, place)
    if not isinstance(record, Mapping):
        raise ValueError(f"{place} is neither a JSON object nor a string")
    fields = RecordFields(record, place)
    if field is not None and isinstance(fields.get(field), list):
        return _chat(fields, field)
    if field is not None:
        return _text(fields, field)
    kind = _kind(fields)
    if "completion" in kind:
        completion = _nonempty_string(fields.get("completion"), f"{place}: 'completion'")
        return Completion(place, fields.string("prompt"), completion)
    if "choices" in kind:
        return _question(fields)
    return _chat(fields, "messages") if "messages" in kind else _text(fields, "text")


@dataclass(frozen=True)
class RecordFields:
    """Looks up a record's fields in any letter case. A null is absent, like an empty cell."""

    record: Mapping[str, Any]
    place: str

    def key(self, name: str) -> str | None:
        if name in self.record:
            return name
        alike = [key for key in self.record if str(key).lower() == name.lower()]
        if len(alike) > 1:
            raise ValueError(f"{self.place} has both {alike[0]!r} and {alike[1]!r}")
        return alike[0] if alike else None

    def get(self, name: str) -> Any:
        key = self.key(name)
        return None if key is None else self.record[key]

    def has(self, name: str) -> bool:
        return self.get(name) is not None

    def string(self, name: str) -> str:
        if self.key(name) is None:
            raise ValueError(f"{self.place} has no field {name!r} ({self.listed()})")
        return _string(self.get(name), f"{self.place}: {name!r}")

    def listed(self) -> str:
        names = [
            f"{key!r} as null" if self.record[key] is None else repr(key) for key in self.record
        ]
        return "it has " + (", ".join(names[:20]) or "none")


def _kind(fields: RecordFields) -> tuple[str, ...]:
    """Return the names of the fields that make the record's document."""
    present = [n for n in ("text", "prompt", "completion", "choices", "messages") if fields.has(n)]
    complete = [kind for kind in _KINDS if all(map(fields.has, kind))]
    if not complete and ("text" in present or not present):
        return ("text",)  # Any other field beside a text only describes it.
    if complete and set(present) <= set(complete[0]):
        return complete[0]
    if complete or {"completion", "choices"} <= set(present):
        raise ValueError(
            f"{fields.place} mixes the fields {', '.join(map(repr, present))}. A record has "
            f"{_FORMS}; --field reads one text or chat and ignores the rest"
        )
    meant = _KINDS[1] if "choices" in present or fields.has("answer") else _KINDS[0]
    missing = " or ".join(repr(name) for name in meant if not fields.has(name))
    raise ValueError(f"{fields.place} has no {missing} ({fields.listed()}). A record has {_FORMS}")


def _text(fields: RecordFields, name: str) -> str:
    if fields.key(name) is None:
        raise ValueError(
            f"{fields.place} has no field {name!r}; choose with --field ({fields.listed()})"
        )
    return fields.string(name)


def _question(fields: RecordFields) -> Question:
    place, answer = fields.place, fields.get("answer")
    choices = [
        _nonempty_string(choice, f"{place}: choice {index}")
        for index, choice in enumerate(_list(fields, "choices"))
    ]
    # A table with empty cells writes its whole numbers as 1.0.
    is_number = isinstance(answer, Real) and not isinstance(answer, bool)
    if not is_number or answer not in range(len(choices)):
        raise ValueError(
            f"{place}: 'answer' is {_shown(answer)}, "
            f"not the index of a choice: a number from 0 to {len(choices) - 1}"
        )
    return Question(place, fields.string("prompt"), choices, int(answer))


def _chat(fields: RecordFields, name: str) -> Chat:
    messages = [
        _message(message, f"{fields.place}, message {number}")
        for number, message in enumerate(_list(fields, name), start=1)
    ]
    if all(message["role"] != "assistant" for message in messages):
        raise ValueError(f"{fields.place} has no message from the assistant to score")
    return Chat(fields.place, messages, fields.get("tools"))


def _message(message: Any, place: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise ValueError(f"{place} is {_shown(message)}, not an object with 'role' and 'content'")
    fields = RecordFields(message, place)
    role = fields.string("role").strip().lower()
    # A template would write any role, and a misspelt assistant's turn would go unscored.
    if role not in _ROLES:
        raise ValueError(f"{place}: the role {role!r} is not one of {', '.join(_ROLES)}")
    only_calls = fields.has("tool_calls") and not fields.has("content")
    others = {key: value for key, value in message.items() if value is not None}
    return others | {"role": role, "content": "" if only_calls else fields.string("content")}


def _list(fields: RecordFields, name: str) -> list[Any]:
    value = fields.get(name)
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"{fields.place}: {name!r} is {_shown(value)}, not a list with items")
    return list(value)


def _nonempty_string(value: Any, place: str) -> str:
    if not (text := _string(value, place)):
        raise ValueError(f"{place} is empty, so it has no score")
    return text


def _string(value: Any, place: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{place} is {_shown(value)}, not a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = value[error.start]
        raise ValueError(f"{place} holds half of a surrogate pair, {half!r}") from None
    return value


def _shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:40]

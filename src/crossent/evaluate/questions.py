"""Errors that an option can settle. The command words the same choices as flags."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Choice(NamedTuple):
    """Keyword arguments to add to a call, and when they are the right ones."""

    when: str
    options: dict[str, Any]
    """A value of `...` is the caller's to fill in."""


def choice(when: str = "", /, **options: Any) -> Choice:
    """`choice("if they are logits", logits=True)`."""
    return Choice(when, options)


class QuestionError(ValueError):
    """Input that cannot be read as it is, with the options that select each way to read it."""

    def __init__(self, problem: str, *choices: Choice | None) -> None:
        self.problem, self.choices = problem, [way for way in choices if way is not None]
        super().__init__(self.message(_as_keywords))

    def message(self, spell: Callable[[dict[str, Any]], str]) -> str:
        """The message, with each choice's options written by `spell`."""
        ways = [f"{spell(options)} {when}".rstrip() for when, options in self.choices]
        return f"{self.problem}. Pass {'; or '.join(ways)}" if ways else self.problem


def _as_keywords(options: dict[str, Any]) -> str:
    return ", ".join(f"{key}={'...' if v is ... else repr(v)}" for key, v in options.items())

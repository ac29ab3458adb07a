"""How a command asks the user a question, without being interactive.

Where input can be read in more than one way, the code raises a `QuestionError`. It states the
problem, and lists a `Choice` of options for each reading. The user answers by calling again with
one of those choices:

    fraud.csv: 'value' does not say that it predicts '1'. Pass positive='1' if it is always ...

In Python the message spells the options as keywords. `crossent.cli.errors` catches the same error,
spells them as flags (`--positive 1`), and exits with status 2.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

MOST_CHOICES = 4
"""A question offers at most this many alternatives of one sort, so that it stays readable."""


class Choice(NamedTuple):
    """One answer to a question."""

    when: str
    """The words that follow the options in the message, such as "if they are logits"."""
    options: dict[str, Any]
    """The keyword arguments to add to the call. A value of `...` is for the user to fill in."""


def choice(when: str = "", /, **options: Any) -> Choice:
    """Make a `Choice`, as in `choice("if they are logits", logits=True)`."""
    return Choice(when, options)


class QuestionError(ValueError):
    """Input that cannot be read as it is, with the options that select each way to read it.

    A choice of `None` is left out, so that a caller can offer one on a condition.
    """

    def __init__(self, problem: str, *choices: Choice | None) -> None:
        self.problem = problem
        self.choices = [each for each in choices if each is not None]
        super().__init__(self.message(_as_keywords))

    def message(self, spell: Callable[[dict[str, Any]], str]) -> str:
        """Return the problem and its choices, whose options `spell` writes as keywords or flags."""
        answers = [f"{spell(options)} {when}".rstrip() for when, options in self.choices]
        return f"{self.problem}. Pass {'; or '.join(answers)}" if answers else self.problem


def _as_keywords(options: dict[str, Any]) -> str:
    return ", ".join(f"{key}={'...' if v is ... else repr(v)}" for key, v in options.items())

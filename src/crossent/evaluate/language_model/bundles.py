"""Passes that begin with the same prompt, which can then be computed once."""

from typing import NamedTuple

import numpy as np

from crossent.evaluate.language_model.layout import Pass

# A bundle's attention mask is its width squared: 256 MiB at this limit.
_WIDEST = 8192
# A decoder attends to a copy of the encoded prompt for each choice.
_MOST_DECODED = 64


class Bundle(NamedTuple):
    passes: list[Pass]
    """The longest is last."""

    @property
    def prompt_length(self) -> int:
        """How many of their inputs the passes share."""
        return int(self.passes[0].columns[0]) + 1

    @property
    def width(self) -> int:
        """How many tokens the model reads."""
        branches = sum(len(each.inputs) - self.prompt_length for each in self.passes)
        return len(self.passes[0].source) + self.prompt_length + branches

    @property
    def other_branches(self) -> int:
        """How many of them are no part of the longest pass."""
        return self.width - self.passes[-1].length


def bundle(passes: list[Pass], context: int) -> list[Bundle]:
    """Group the passes of one question."""
    by_prompt: dict[tuple[bytes, bytes], list[Pass]] = {}
    for each in sorted(_distinct(passes), key=lambda each: each.length):
        prompt = each.source.tobytes(), each.inputs[: each.columns[0] + 1].tobytes()
        by_prompt.setdefault(prompt, []).append(each)
    bundles = []
    for first, *others in by_prompt.values():
        bundles.append(Bundle([first]))
        for each in others:
            if _fits(larger := Bundle([*bundles[-1].passes, each]), context):
                bundles[-1] = larger
            else:
                bundles.append(Bundle([each]))
    return bundles


def _fits(bundle: Bundle, context: int) -> bool:
    if len(bundle.passes[0].source):
        return len(bundle.passes) <= _MOST_DECODED
    return bundle.width <= min(context, _WIDEST)


def _distinct(passes: list[Pass]) -> list[Pass]:
    """Choices that differ only in their last token are one and the same call of the model."""
    by_input: dict[tuple[bytes, bytes], list[Pass]] = {}
    for each in passes:
        by_input.setdefault((each.source.tobytes(), each.inputs.tobytes()), []).append(each)
    return [
        same[0]._replace(
            columns=np.concatenate([each.columns for each in same]),
            slots=np.concatenate([each.slots for each in same]),
        )
        for same in by_input.values()
    ]

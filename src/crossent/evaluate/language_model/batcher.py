"""Runs rows in batches, but only where that gives the same figures as running each alone.

There are two shortcuts: "batched" puts several rows in one call, and "shared_prompts" computes a
question's prompt once for all its choices. Some models ignore a mask or positions, or scale by what
else is in the batch. So each shortcut is tried against the plain path on the rows that are most
likely to show a difference, and is given up for the whole run if any does.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from crossent.evaluate.language_model.batches import Batch, as_batch
from crossent.evaluate.language_model.heads import BatchStats, Measure, agree, attempt
from crossent.evaluate.language_model.rows import BatchRow, width
from crossent.evaluate.language_model.runtimes.runtime import Runtime

# Padding beyond this share of a full batch takes longer than one more call of the model.
_PADDING_SHARE = 1 / 16
# A row that is shorter shows too little of how positions are treated.
_SHORTEST_USEFUL_ROW = 4


class _Difficulty(NamedTuple):
    """The ways in which a row may show that a shortcut is wrong. Larger is more likely to."""

    longest_window: int = 0
    width: int = 0
    masked_tokens: int = 0
    """How many tokens of other choices its last choice follows, and must not see."""
    is_padded: int = 0


class Batcher:
    """Batches the rows of one model, or of one pair of models, for a whole run.

    It remembers what each shortcut has passed, and tries it again whenever a harder row comes.
    """

    def __init__(self, batch_size: int | None) -> None:
        self._batch_size = batch_size
        self._passed: dict[str, _Difficulty] = {}
        """For each shortcut, the largest difficulty of each kind that it has been tried on."""
        self._failed: set[str] = set()
        self.taken: set[str] = set()
        """The shortcuts that the latest call of `run` took."""

    def run(
        self, models: Sequence[Runtime], measure: Measure, rows: list[BatchRow]
    ) -> Iterator[tuple[Batch, BatchStats]]:
        """Yield batches that together hold all `rows`, each with what `measure` gives for it."""
        self.taken = set()
        longest = max((row[-1].length for row in rows), default=0)
        may_batch = all(model.may_batch(longest) for model in models)
        tokens = min(model.batch_tokens for model in models)
        shared, single = [r for r in rows if len(r) > 1], [r for r in rows if len(r) == 1]

        groups = list(_grouped(shared, self._batch_size, tokens))
        if may_batch and (tried := self._try("shared_prompts", measure, groups)) is not None:
            yield from self._run_groups(measure, groups, tried)
        else:
            single += [[window] for row in shared for window in row]

        groups = list(_grouped(single, self._batch_size, tokens))
        if may_batch and (tried := self._try("batched", measure, groups)) is not None:
            yield from self._run_groups(measure, groups, tried)
        else:
            yield from self._run_groups(measure, list(_grouped(single, 1, tokens)), {})

    def _run_groups(
        self, measure: Measure, groups: list[list[BatchRow]], tried: dict[int, BatchStats]
    ) -> Iterator[tuple[Batch, BatchStats]]:
        """Yield each group's batch and figures. Those that were `tried` are not run again."""
        for index, group in enumerate(groups):
            if len(group) > 1:
                self.taken.add("batched")
            if len(group[0]) > 1:
                self.taken.add("shared_prompts")
            batch = as_batch(group)
            yield batch, tried[index] if index in tried else measure(batch)

    def _try(
        self, shortcut: str, measure: Measure, groups: list[list[BatchRow]]
    ) -> dict[int, BatchStats] | None:
        """Try a shortcut. Return the tried groups' figures by their index, or `None` on failure."""
        if shortcut in self._failed:
            return None
        found = {}
        for index, rows in self._hardest(shortcut, groups).items():
            if (measured := _measure_if_same(measure, groups[index], rows)) is None:
                self._failed.add(shortcut)
                return None
            found[index] = measured
        return found

    def _hardest(self, shortcut: str, groups: list[list[BatchRow]]) -> dict[int, list[BatchRow]]:
        """Return the rows that are in some way harder than all before, by their group's index."""
        combined = [
            (_difficulty(row, group), index, row)
            for index, group in enumerate(groups)
            for row in group
            if len(group) > 1 or len(row) > 1
        ]
        hardest: dict[int, list[BatchRow]] = {}
        passed = self._passed.get(shortcut, _Difficulty())
        for kind in range(len(passed)) if combined else ():
            difficulty, index, row = max(combined, key=lambda each: each[0][kind])
            if difficulty[kind] > passed[kind]:
                rows = [row] if hardest else [row, *_neighbour(row, groups[index])]
                hardest.setdefault(index, []).extend(rows)
                difficulties = [_difficulty(each, groups[index]) for each in rows]
                passed = _Difficulty(*map(max, passed, *difficulties))
        self._passed[shortcut] = passed
        return hardest


def _difficulty(row: BatchRow, group: list[BatchRow]) -> _Difficulty:
    is_padded = _SHORTEST_USEFUL_ROW <= width(row) < width(group[0])
    return _Difficulty(row[-1].length, width(row), width(row) - row[-1].length, int(is_padded))


def _neighbour(row: BatchRow, group: list[BatchRow]) -> list[BatchRow]:
    """Return a list of the narrowest other row, if there is one.

    A model that scales by a batch's largest value gets the row with that value right, so it takes a
    second row to show the error.
    """
    others = [each for each in group if each is not row]
    return ([each for each in others if width(each) >= _SHORTEST_USEFUL_ROW] or others)[-1:]


def _grouped(rows: list[BatchRow], size: int | None, tokens: int) -> Iterator[list[BatchRow]]:
    """Yield groups of at most `size` rows, or by default of about `tokens` tokens.

    The widest rows come first, so that little is padded and a lack of memory shows at once.
    """
    rows = sorted(rows, key=width, reverse=True)
    start = 0
    while start < len(rows):
        widest = width(rows[start])
        most = rows[start : start + (size or max(tokens // widest, 1))]
        padding = np.cumsum([widest - width(row) for row in most])
        count = int(np.sum(padding <= _PADDING_SHARE * tokens))
        yield most[:count]
        start += count


def _measure_if_same(
    measure: Measure, group: list[BatchRow], rows: list[BatchRow]
) -> BatchStats | None:
    """Return the group's figures, or `None` if one of `rows` has other figures when run alone."""
    batch = as_batch(group)
    if (found := attempt(partial(measure, batch))) is None:
        return None
    for row in rows:
        part = BatchStats(*(values[:, np.isin(batch.slots, row[-1].slots)] for values in found))
        if not agree(part, measure(as_batch([row[-1:]]))):
            return None
    return found

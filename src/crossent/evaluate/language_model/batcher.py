"""Runs rows in batches, wherever that leaves the figures as they are."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from crossent.evaluate.language_model.batches import Batch, as_batch
from crossent.evaluate.language_model.heads import BatchStats, Measure, agree, attempt
from crossent.evaluate.language_model.rows import BatchRow, width
from crossent.evaluate.language_model.runtimes.runtime import Runtime

# Of a full batch. More padding than this takes longer than one more call of the model.
_PADDING_SHARE = 1 / 16
# A row that is shorter shows too little of how positions are treated.
_SHORTEST_USEFUL_ROW = 4


class Batcher:
    """Serves one model, or one pair, for a whole run.

    A batch is tried against its rows run alone whenever it has a harder row than any that passed.
    After a failure, that shortcut is not taken again.
    """

    def __init__(self, batch_size: int | None) -> None:
        self._batch_size = batch_size
        self._passed: dict[str, tuple[int, ...]] = {}
        """For each shortcut, the largest `_difficulty` of each kind that it has been tried on."""
        self._failed: set[str] = set()
        self.taken: set[str] = set()
        """The shortcuts that the latest call of `run` took."""

    def run(
        self, models: Sequence[Runtime], measure: Measure, rows: list[BatchRow]
    ) -> Iterator[tuple[Batch, BatchStats]]:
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
        """The figures of the groups that had to be tried, by their index. None on a failure."""
        if shortcut in self._failed:
            return None
        found = {}
        for index, rows in self._hardest(shortcut, groups).items():
            if (measured := _checked(measure, groups[index], rows)) is None:
                self._failed.add(shortcut)
                return None
            found[index] = measured
        return found

    def _hardest(self, shortcut: str, groups: list[list[BatchRow]]) -> dict[int, list[BatchRow]]:
        """The rows that are harder in some way than all before, by their group's index."""
        combined = [
            (_difficulty(row, group), index, row)
            for index, group in enumerate(groups)
            for row in group
            if len(group) > 1 or len(row) > 1
        ]
        hardest: dict[int, list[BatchRow]] = {}
        passed = self._passed.get(shortcut, (0, 0, 0, 0))
        for kind in range(len(passed)) if combined else ():
            difficulty, index, row = max(combined, key=lambda each: each[0][kind])
            if difficulty[kind] > passed[kind]:
                rows = [row] if hardest else [row, *_neighbour(row, groups[index])]
                hardest.setdefault(index, []).extend(rows)
                passed = tuple(map(max, passed, *(_difficulty(r, groups[index]) for r in rows)))
        self._passed[shortcut] = passed
        return hardest


def _difficulty(row: BatchRow, group: list[BatchRow]) -> tuple[int, ...]:
    """What makes a row likely to show a difference.

    That is its longest window; its width; the tokens that its last branch follows and must not
    see; and whether it is padded.
    """
    is_padded = _SHORTEST_USEFUL_ROW <= width(row) < width(group[0])
    return row[-1].length, width(row), width(row) - row[-1].length, int(is_padded)


def _neighbour(row: BatchRow, group: list[BatchRow]) -> list[BatchRow]:
    """The narrowest other row, if any. If one row sets a batch's scale, only another shows it."""
    others = [each for each in group if each is not row]
    return ([each for each in others if width(each) >= _SHORTEST_USEFUL_ROW] or others)[-1:]


def _grouped(rows: list[BatchRow], size: int | None, tokens: int) -> Iterator[list[BatchRow]]:
    """Widest first: little is padded, and a lack of memory shows at once."""
    rows = sorted(rows, key=width, reverse=True)
    start = 0
    while start < len(rows):
        widest = width(rows[start])
        most = rows[start : start + (size or max(tokens // widest, 1))]
        padding = np.cumsum([widest - width(row) for row in most])
        count = int(np.sum(padding <= _PADDING_SHARE * tokens))
        yield most[:count]
        start += count


def _checked(measure: Measure, group: list[BatchRow], rows: list[BatchRow]) -> BatchStats | None:
    """The group's figures, if the longest window of each of `rows` has the same on its own."""
    batch = as_batch(group)
    if (found := attempt(partial(measure, batch))) is None:
        return None
    for row in rows:
        part = BatchStats(*(values[:, np.isin(batch.slots, row[-1].slots)] for values in found))
        if not agree(part, measure(as_batch([row[-1:]]))):
            return None
    return found

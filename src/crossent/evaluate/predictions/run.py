"""One pass over one file of predictions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.predictions.categories import Encoder
from crossent.evaluate.predictions.joining import Join
from crossent.evaluate.predictions.labels import IGNORED, TargetReader
from crossent.evaluate.predictions.layout import sum_to_one
from crossent.evaluate.predictions.matching import choose_layout
from crossent.evaluate.predictions.names import as_number, is_id, is_row_number
from crossent.evaluate.predictions.report import Part, Score
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.predictions.scores import ScoreReader
from crossent.evaluate.predictions.sources.base import Block, Column, Floats, Integers, Source
from crossent.evaluate.predictions.tally import Tally
from crossent.evaluate.progress import Progress

_MOST_GROUPS = 100_000


class Run:
    """Scores `source` against the column `label` of `labels`, which may be the same source."""

    def __init__(
        self,
        source: Source,
        labels: Source,
        label: Column,
        join: Join,
        values: set[str],
        request: Request,
        base: float,
    ) -> None:
        self._source, self._labels, self._label = source, labels, label
        self._join, self._request = join, request

        self._group: Column | None = None
        if request.by is not None:
            self._group = source.find(request.by) or labels.find(request.by)
        self._group_names: dict[str, int] = {}
        self._encode_groups = Encoder(self._number_group)

        key = source.find(join.on) if join.on else None
        # A second model's file may repeat the labels; a Kaggle submission has predictions there.
        copy = source.find(label.name)
        if copy and ((copy.has_fractions and not label.has_fractions) or copy.name in request.prob):
            copy = None
        reserved = [column for column in (label, copy, self._group, key) if column]
        self._layout = choose_layout(source, reserved, values, request)
        self._unused = [c for c in source.columns if c not in [*reserved, *self._layout.columns]]
        ids = [c for c in self._unused if is_id(c.name) and not c.is_list and any(c.texts)]
        self._id = key or min(ids, key=lambda column: is_row_number(column.name), default=None)

        self._read_targets = TargetReader(labels, label, self._layout, request)
        self._read_scores = ScoreReader(source, self._layout, request.logits)
        self._tally = Tally(self._layout, request, base, source.expected_rows)
        self._ignored = 0
        self._losses: list[Floats] = []

    def run(self, progress: Progress, keep_losses: bool) -> None:
        """Read the file. `keep_losses` costs 8 bytes a row."""
        for block, targets, groups in self._blocks():
            kept = None
            if self._request.ignore and (targets == IGNORED).any():
                kept = np.flatnonzero(targets != IGNORED)
                targets, groups = targets[kept], None if groups is None else groups[kept]
                self._ignored += block.size - len(kept)
            losses = np.zeros(block.size)
            if len(targets):
                scores, locate = self._read_scores(block, kept), partial(self._locate, block, kept)
                counted = self._tally.add(scores, targets, groups, locate)
                losses[slice(None) if kept is None else kept] = counted
            if keep_losses:
                self._losses.append(losses)
            progress(block.start + block.size, self._source.expected_rows)

    def losses(self) -> Floats:
        """The loss in nats for each row of the labels, and 0 for an ignored one."""
        losses = np.concatenate(self._losses)
        self._losses.clear()
        if self._join.order is not None:
            losses[self._join.order] = losses.copy()
        return losses

    def _blocks(self) -> Iterator[tuple[Block, Integers | Floats, Integers | None]]:
        """Each block of predictions, with its rows' targets and groups."""
        numbers, texts = list(self._layout.columns), [self._id] if self._id else []
        own_group = self._group if self._group in self._source.columns else None
        texts += [own_group] if own_group else []
        if self._labels is self._source:
            reader = self._read_targets
            for block in self._source.read(numbers + reader.numbers, texts + reader.texts):
                yield block, reader(block), self._groups(block, own_group)
            return

        targets, groups = self._load_labels(None if own_group else self._group)
        end = 0
        for block in self._source.read(numbers, texts):
            rows, end = slice(block.start, block.start + block.size), block.start + block.size
            if end <= len(targets):
                found = self._groups(block, own_group) if groups is None else groups[rows]
                yield block, targets[rows], found
        if end != len(targets):
            raise ValueError(
                f"{self._source.name} has {end:,} rows, but {self._labels.name} has "
                f"{len(targets):,} labels"
            )

    def _load_labels(self, group: Column | None) -> tuple[Integers | Floats, Integers | None]:
        """The targets and groups in a second file, in the order of the predictions."""
        reader, targets, groups = self._read_targets, [], []
        for block in self._labels.read(reader.numbers, reader.texts + ([group] if group else [])):
            targets.append(reader(block))
            if (found := self._groups(block, group)) is not None:
                groups.append(found)
        order = slice(None) if self._join.order is None else self._join.order
        every: NDArray[Any] = np.concatenate(targets)
        return every[order], np.concatenate(groups)[order] if groups else None

    def _groups(self, block: Block, column: Column | None) -> Integers | None:
        return self._encode_groups(block.texts[column], block.start) if column else None

    def _number_group(self, name: str, row: int) -> int:
        if len(self._group_names) > _MOST_GROUPS:
            raise ValueError(f"--by {self._request.by} makes over {_MOST_GROUPS:,} groups")
        return self._group_names.setdefault(name, len(self._group_names))

    def _locate(self, block: Block, kept: Integers | None, place: int) -> tuple[int, str | None]:
        place = place if kept is None else int(kept[place])
        return block.start + place + 1, block.texts[self._id].text(place) if self._id else None

    def report(self) -> Score:
        """The result of `run`."""
        tally, layout = self._tally, self._layout
        mapping: dict[str, str | list[str]]
        if layout.positive is not None:
            mapping = {layout.columns[0].name: layout.classes[layout.positive]}
        elif layout.columns[0].is_list:
            mapping = {layout.columns[0].name: layout.classes}
        else:
            mapping = {c.name: name for c, name in zip(layout.columns, layout.classes, strict=True)}

        notes = list(dict.fromkeys([*self._source.notes, *self._labels.notes]))
        if self._request.logits and layout.positive is None and sum_to_one(layout.columns):
            notes.append(f"the rows of {self._source.name} sum to 1: is --logits a mistake?")
        groups = sorted(tally.groups(list(self._group_names)), key=_natural_order)
        return Score(
            rows=tally.rows,
            cross_entropy=tally.cross_entropy(),
            interval=tally.interval(),
            baseline=tally.baseline(),
            accuracy=tally.accuracy(),
            classes=tally.classes(),
            worst=tally.worst,
            temperature=tally.temperature(),
            zero_probability=tally.zero_probability(),
            calibration=tally.calibration(),
            groups=groups if self._group else None,
            label=self._label.name,
            joined_on=self._join.on,
            logits=self._request.logits,
            mapping=mapping,
            left_out=[column.name for column in self._unused],
            renormalized_rows=self._read_scores.renormalized,
            ignored_rows=self._ignored,
            notes=notes,
        )


def _natural_order(part: Part) -> tuple[bool, float, str]:
    number = as_number(part.name)
    return number is None, number or 0.0, part.name

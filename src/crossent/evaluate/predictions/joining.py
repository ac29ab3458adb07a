"""Pairs the rows of two files, by an id or by position."""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossent.evaluate.predictions.names import is_id, is_row_number
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.predictions.sources.base import Column, Integers, Source

_EMPTY = int.from_bytes(hashlib.md5(b"", usedforsecurity=False).digest()[:8], "little")


class Join(NamedTuple):
    """For each row of the predictions, its row among the labels; `None` if that is the same."""

    order: Integers | None = None
    on: str | None = None


class _Ids(NamedTuple):
    source: Source
    column: Column
    keys: NDArray[np.uint64]

    def describe(self, row: int) -> str:
        cell = self.source.cell(self.column, row)
        return f"{self.source.at(row)}: the {self.column.name} {cell!r}"


def join_rows(predictions: Source, labels: Source, label: Column, request: Request) -> Join:
    """Join on `--on`, or on the id that both files have, or else by position."""
    if request.in_order:
        return Join()
    if request.on is not None:
        ours, theirs = (_ids(source, source.column(request.on)) for source in (predictions, labels))
        return Join(_order(ours, theirs), ours.column.name)

    shared = [
        (column, other)
        for column in predictions.columns
        if (other := labels.find(column.name)) is not None
        and other is not label
        and any(column.texts)
        and not (column.has_fractions or other.has_fractions)
        and predictions.has_header
    ]
    # Real ids come first: two files can have the same row numbers and different orders.
    shared.sort(key=lambda pair: (is_row_number(pair[0].name), not is_id(pair[0].name)))
    for column, other in shared:
        ours, theirs = _ids(predictions, column), _ids(labels, other)
        is_real_id = is_id(column.name) and not is_row_number(column.name)
        if np.array_equal(ours.keys, theirs.keys):
            if _is_unique(ours.keys):
                return Join(None, column.name)
        elif is_real_id:
            hint = "; to pair the rows otherwise, pass --on COL or --in-order"
            return Join(_order(ours, theirs, hint), column.name)
        elif _are_reordered(ours, theirs):
            raise ValueError(
                f"{predictions.name} and {labels.name} differ in the order of {column.name!r}; "
                "pass --on COL to join them on an id, or --in-order to pair them as they stand"
            )
    return Join()


def _ids(source: Source, column: Column) -> _Ids:
    return _Ids(source, column, source.fingerprints(column))


def _is_unique(keys: NDArray[np.uint64]) -> bool:
    return bool(np.diff(np.sort(keys)).all())


def _are_reordered(ours: _Ids, theirs: _Ids) -> bool:
    """Whether two columns that differ row by row still seem to describe the same things."""
    if np.array_equal(np.sort(ours.keys), np.sort(theirs.keys)):
        return True
    if is_row_number(ours.column.name) or not (_is_unique(ours.keys) and _is_unique(theirs.keys)):
        return False
    return bool(np.isin(ours.keys, theirs.keys, assume_unique=True).mean() >= 0.5)


def _order(ours: _Ids, theirs: _Ids, hint: str = "") -> Integers:
    our_order, their_order = _sorting(ours, hint), _sorting(theirs, hint)
    if not np.array_equal(ours.keys[our_order], theirs.keys[their_order]):
        for ids, other in (ours, theirs), (theirs, ours):
            if (lost := np.flatnonzero(~np.isin(ids.keys, other.keys, assume_unique=True))).size:
                raise ValueError(
                    f"{ids.describe(int(lost[0]))} is missing from {other.source.name} "
                    f"({lost.size:,} missing in all){hint}"
                )
    order = np.empty_like(our_order)
    order[our_order] = their_order
    return order


def _sorting(ids: _Ids, hint: str) -> Integers:
    """The order that sorts the ids, which must all be there and differ."""
    if (empty := np.flatnonzero(ids.keys == _EMPTY)).size:
        raise ValueError(f"{ids.source.at(int(empty[0]))}: the {ids.column.name} is empty{hint}")
    order = np.argsort(ids.keys)
    if (repeats := np.flatnonzero(np.diff(ids.keys[order]) == 0)).size:
        key = ids.keys[order[repeats].min()]
        first, second = np.flatnonzero(ids.keys == key)[:2].tolist()
        raise ValueError(f"{ids.describe(second)} is repeated from row {first + 1}{hint}")
    return order

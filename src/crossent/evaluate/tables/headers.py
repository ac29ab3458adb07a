"""Settles whether a doubtful first row is a header or data, by comparing two tables' lengths."""

import itertools
from functools import cache

from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.table import Table


def settle_headers(predictions: Table, labels: Table, header: bool | None) -> tuple[Table, Table]:
    """Return both tables, with their first rows read so that they have equally many rows.

    If the user says whether a doubtful first row is a `header`, that decides instead.
    """
    versions = [
        [table, table.with_other_header()] if table.with_other_header else [table]
        for table in (predictions, labels)
    ]
    if header is not None:
        ours, theirs = (
            next((table for table in each if table.has_header == header), each[0])
            for each in versions
        )
        return (ours, ours) if labels is predictions else (ours, theirs)
    if labels is predictions or not (predictions.with_other_header or labels.with_other_header):
        return predictions, labels

    count = cache(Table.count_rows)
    fitting = [(a, b) for a, b in itertools.product(*versions) if count(a) == count(b)]
    ours, theirs = fitting[0] if fitting else (predictions, labels)
    # A row that looked like data is never dropped unasked, since the other file may just lack one.
    drops_a_row = ours.has_header > predictions.has_header or theirs.has_header > labels.has_header
    if drops_a_row or (len(fitting) > 1 and ours is not predictions):
        raise QuestionError(
            f"the first row of {predictions.name} or {labels.name} may be a header or data",
            choice("if it names the columns", header=True),
            choice("if it is data", header=False) if len(fitting) > 1 else None,
        )
    return ours, theirs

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
        new_predictions, new_labels = (
            next((table for table in each if table.has_header == header), each[0])
            for each in versions
        )
        return new_predictions, new_predictions if labels is predictions else new_labels
    if labels is predictions or not (predictions.with_other_header or labels.with_other_header):
        return predictions, labels

    count = cache(Table.count_rows)
    fitting = [(a, b) for a, b in itertools.product(*versions) if count(a) == count(b)]
    new_predictions, new_labels = fitting[0] if fitting else (predictions, labels)
    # A row that looked like data is never dropped unasked, since the other file may just lack one.
    changes = (predictions, new_predictions), (labels, new_labels)
    drops_a_row = any(new.has_header and not old.has_header for old, new in changes)
    if drops_a_row or (len(fitting) > 1 and new_predictions is not predictions):
        raise QuestionError(
            f"the first row of {predictions.name} or {labels.name} may be a header or data",
            choice("if it names the columns", header=True),
            choice("if it is data", header=False) if len(fitting) > 1 else None,
        )
    return new_predictions, new_labels

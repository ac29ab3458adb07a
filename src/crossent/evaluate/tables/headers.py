"""A first row that may be a header or data, settled by the other file's number of rows."""

import itertools
from functools import cache

from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.table import Table


def settle_headers(predictions: Table, labels: Table, header: bool | None) -> tuple[Table, Table]:
    """Read a first row that may be a header or data so that both tables have as many rows."""
    options = [
        [table, *([table.with_other_header()] if table.with_other_header else [])]
        for table in (predictions, labels)
    ]
    if header is not None:
        ours, theirs = (min(found, key=lambda t: t.has_header != header) for found in options)
        return ours, ours if labels is predictions else theirs
    if labels is predictions or not (predictions.with_other_header or labels.with_other_header):
        return predictions, labels
    count = cache(Table.count_rows)
    fitting = [(a, b) for a, b in itertools.product(*options) if count(a) == count(b)]
    ours, theirs = fitting[0] if fitting else (predictions, labels)
    drops_a_row = ours.has_header > predictions.has_header or theirs.has_header > labels.has_header
    if drops_a_row or (fitting[1:] and ours is not predictions):
        raise QuestionError(
            f"the first row of {predictions.name} or {labels.name} may be a header or data",
            choice("if it names the columns", header=True),
            choice("if it is data", header=False) if len(fitting) > 1 else None,
        )
    return ours, theirs

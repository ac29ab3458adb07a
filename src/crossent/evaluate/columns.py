"""The entropy of a table's columns: alone, together, or once other columns are known."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import crossent
from crossent.evaluate.progress import Progress, no_progress
from crossent.evaluate.symbols import SymbolEntropy, count_entropy
from crossent.evaluate.tables.cells import factorize
from crossent.evaluate.tables.files import Data, opened_files
from crossent.evaluate.tables.table import Column, Table

Cells = tuple[str, ...]


def column_entropy(
    table: Data,
    column: str | Sequence[str],
    *,
    given: str | Sequence[str] = (),
    encoding: str = "utf-8",
    top: int = 5,
    base: float = math.e,
    progress: Progress = no_progress,
) -> SymbolEntropy:
    """The entropy of a column's cells, or the joint entropy of several columns.

    Rows are streamed, so memory grows only with the different combinations of cells.

    Args:
        table: Anything that `score` reads.
        column: The column's name, or several names.
        given: Columns that are known, for the conditional entropy and the mutual information.
        encoding: The encoding of text files.
        top: How many of the commonest and of the rarest symbols to report.
        base: The base of the logarithm.
        progress: Called with the rows read and the rows expected.

    Returns:
        The entropy of `column`. With `given`, also `conditional_entropy` and `mutual_information`.

    >>> days = {"play": ["yes", "yes", "no", "no"], "sky": ["sun", "sun", "sun", "rain"]}
    >>> round(column_entropy(days, "play", given="sky", base=2).mutual_information, 6)
    0.311278
    """
    names, known = ([x] if isinstance(x, str) else list(x) for x in (column, given))
    if not names:
        raise ValueError("name at least one column")
    with opened_files(encoding) as files:
        found = files.tables(table, "the table")[0]
        if found.with_other_header and not found.find(names[0]):
            found = found.with_other_header()
        columns, conditions = found.columns_named(names), found.columns_named(known)
        joint = _count_rows(found, columns + conditions, progress)

    width, counts, condition_counts = len(columns), Counter[str | Cells](), Counter[Cells]()
    for cells, count in joint.items():
        counts[cells[:width] if width > 1 else cells[0]] += count
        condition_counts[cells[width:]] += count
    result = count_entropy(counts, top=top, base=base)
    if not conditions:
        return result
    # Summing each term, and not subtracting two entropies, gives exactly 0 where it should.
    chances = [count / condition_counts[cells[width:]] for cells, count in joint.items()]
    information = crossent.information(chances, base=base)
    left = min(float(np.average(information, weights=list(joint.values()))), result.entropy)
    return replace(result, conditional_entropy=left, mutual_information=result.entropy - left)


def _count_rows(table: Table, columns: list[Column], progress: Progress) -> Counter[Cells]:
    """How often each combination of the columns' cells occurs."""
    for column in columns:
        if not column.texts:
            raise ValueError(f"{table.name}: {column.name!r} holds lists, and not one symbol a row")
    counts = Counter[Cells]()
    for block in table.read(texts=columns):
        encoded = [factorize(block.cells[column]) for column in columns]
        combinations = encoded[0][1].astype(np.int64)
        for texts, places in encoded[1:]:  # Numbering them anew each time prevents overflow.
            combinations = np.unique(combinations * len(texts) + places, return_inverse=True)[1]
        sizes = np.bincount(combinations)
        examples = np.empty(len(sizes), np.intp)
        examples[combinations] = np.arange(block.size)
        cells = [[texts[place] for place in places[examples].tolist()] for texts, places in encoded]
        for combination, size in zip(zip(*cells, strict=True), sizes.tolist(), strict=True):
            counts[combination] += size
        progress(block.start + block.size, table.expected_rows)
    return counts

"""What `crossent entropy --column` computes: the entropy of a table's columns."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

import crossent
from crossent.evaluate.progress import Progress, no_progress
from crossent.evaluate.symbols import SymbolEntropy, count_entropy
from crossent.evaluate.tables.cells import Integers, factorize, is_list
from crossent.evaluate.tables.column import Column
from crossent.evaluate.tables.files import Data, opened_files
from crossent.evaluate.tables.table import Table

Cells = tuple[str, ...]


def column_entropy(
    table: Data,
    column: str | Sequence[str],
    *,
    given: str | Sequence[str] = (),
    encoding: str = "utf-8",
    sheet: str | None = None,
    top: int = 5,
    base: float = math.e,
    progress: Progress = no_progress,
) -> SymbolEntropy:
    """Return the entropy of a column's cells, or the joint entropy of several columns.

    Rows are streamed, so memory grows only with the number of different combinations of cells.

    Args:
        table: A file, a folder, a dict of columns, a data frame, or anything else that `score`
            reads.
        column: The column's name, or a list of names.
        given: One or more columns that are known, for the conditional entropy and the mutual
            information.
        encoding: The encoding of text files.
        sheet: The sheet to read from a workbook.
        top: How many of the commonest and of the rarest symbols to report.
        base: The base of the logarithm: e for nats, 2 for bits.
        progress: A function that is called with the rows read and the rows expected.

    Returns:
        A `SymbolEntropy` of `column`. With `given`, it also has `conditional_entropy` and
        `mutual_information`.

    Raises:
        ValueError: If the table cannot be read, or a column is missing or holds lists.
        OSError: If a file cannot be opened.

    Example:
        >>> from crossent.evaluate import column_entropy
        >>> days = {"play": ["yes", "yes", "no", "no"], "sky": ["sun", "sun", "sun", "rain"]}
        >>> result = column_entropy(days, "play", given="sky", base=2)
        >>> round(result.entropy, 6), round(result.mutual_information, 6)
        (1.0, 0.311278)
    """
    names, known = ([x] if isinstance(x, str) else list(x) for x in (column, given))
    if not names:
        raise ValueError("name at least one column")
    wanted = [part for name in names + known for part in (name, *name.split(","))]
    with opened_files(encoding, sheet, wanted) as files:
        found = files.tables(table, "the table")[0]
        # A name such as `column1` says that a doubtful first row is data.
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
    probabilities = [count / condition_counts[cells[width:]] for cells, count in joint.items()]
    information = crossent.information(probabilities, base=base)
    conditional = min(float(np.average(information, weights=list(joint.values()))), result.entropy)
    return replace(
        result, conditional_entropy=conditional, mutual_information=result.entropy - conditional
    )


def _count_rows(table: Table, columns: list[Column], progress: Progress) -> Counter[Cells]:
    """Count how often each combination of the columns' cells occurs."""
    counts = Counter[Cells]()
    for block in table.read(texts=columns):
        encoded = [_symbols(table, column, block.cells[column]) for column in columns]
        # Each row's cells become one integer, which is renumbered at each column lest it overflow.
        combinations = encoded[0][1].astype(np.int64)
        for texts, codes in encoded[1:]:
            combinations = np.unique(combinations * len(texts) + codes, return_inverse=True)[1]
        sizes = np.bincount(combinations)
        # Any one row of a combination tells its cells.
        examples = np.empty(len(sizes), np.intp)
        examples[combinations] = np.arange(block.size)
        cells = [[texts[code] for code in codes[examples].tolist()] for texts, codes in encoded]
        for combination, size in zip(zip(*cells, strict=True), sizes.tolist(), strict=True):
            counts[combination] += size
        progress(block.start + block.size, table.expected_rows)
    return counts


def _symbols(table: Table, column: Column, cells: pa.Array) -> tuple[list[str], Integers]:
    """Return the different symbols among some cells, and each row's index into them."""
    if is_list(cells.type):
        raise ValueError(f"{table.name}: {column.name!r} holds lists, and not one symbol a row")
    texts, codes = factorize(cells, strip=table.is_text)
    if column.numbers is not None and not pa.types.is_floating(cells.type):
        # A data frame writes 7 as 7.0 in any file in which its column has a missing value.
        texts = [re.sub(r"^(-?\d+)\.0$", r"\1", text) for text in texts]
    return texts, codes

"""Makes the layout of a table that has only one score in each row.

One number can score only two classes. This module names them, and picks the one that the number is
for, which is called the positive class. Where that pick is only an assumption,
`ambiguous_column.py` checks it afterwards.
"""

from collections import Counter

from crossent.evaluate.predictions.decide.labels import Labels, two_class_columns
from crossent.evaluate.predictions.decide.layout import Layout
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.column import Column
from crossent.evaluate.tables.names import (
    FILLER_WORDS,
    ClassIndex,
    as_number,
    distinctive_words,
    is_top_confidence,
    is_true_class,
    match_names,
    normalized,
    quoted_list,
    words,
)
from crossent.evaluate.tables.table import Table

# The negative class comes first in each pair.
_USUAL_PAIRS = [
    ("0", "1"),
    ("-1", "1"),
    ("no", "yes"),
    ("n", "y"),
    ("negative", "positive"),
    ("neg", "pos"),
]
TRUE_CLASS = choice("if it is the probability of each row's own label", kind="true-class")
NO_TOP_1 = (
    "A top-1 confidence cannot be scored: cross-entropy needs the probability of the true class, "
    "also where the top class is wrong. Save every class's probability"
)


def could_be_binary(labels: set[str]) -> bool:
    """Whether there are at most two classes, or the labels are fractions from 0 to 1."""
    return len(set(map(normalized, labels))) <= 2 or _are_fractions(labels)


def single_column_layout(
    table: Table, column: Column, labels: Labels, occurring: set[str], request: Request
) -> Layout:
    """Return the layout of the one `column` of scores, given the labels that are `occurring`.

    The positive class is the one that the user names, or else the one in the column's name, or
    else the second of the two.
    """
    # Of several spellings of one class, the first in sorted order is kept.
    spellings = {normalized(label): label for label in sorted(occurring, reverse=True)}
    if request.kind == "true-class":
        return Layout([column], sorted(spellings.values()), is_true_class=True)
    if not could_be_binary(occurring) or len(request.classes) > 2:
        raise _too_many_classes(table, column, labels, occurring)
    classes = request.classes or _two_classes(column, occurring, spellings)

    named = _class_in_name(column.name if table.has_header else "", classes)
    positive = request.positive or named or classes[-1]
    # A number in a name may mean something else, so the user may overrule that.
    if named and as_number(named) is None and normalized(named) != normalized(positive):
        raise ValueError(
            f"{table.name}: {column.name!r} is named after {named!r}, not {positive!r}"
        )
    if len(classes) == 1:
        is_positive = normalized(positive) == normalized(classes[0])
        classes = [f"not {positive}", classes[0]] if is_positive else [classes[0], positive]
    if (index := ClassIndex(classes).find(positive)) is None:
        problem = f"the positive class is {positive!r}, but the classes are {quoted_list(classes)}"
        raise ValueError(problem)
    return Layout([column], classes, index, is_named=named is not None)


def _two_classes(column: Column, occurring: set[str], spellings: dict[str, str]) -> list[str]:
    """Return the classes, negative first. There is only one if nothing tells the other's name.

    `spellings` gives the file's own spelling of each normalized label.
    """
    pair = next((pair for pair in _USUAL_PAIRS if spellings.keys() <= set(pair)), None)
    are_digits = pair == ("0", "1") and any(label[0].isdigit() for label in occurring)
    if are_digits or _are_fractions(occurring):
        # `1.0` is reported as `1`, while `True` keeps its spelling.
        pair, spellings = ("0", "1"), {}
    if column.classes and spellings.keys() <= set(map(normalized, column.classes)):
        return column.classes
    return [spellings.get(key, key) for key in pair or sorted(spellings)]


def _too_many_classes(
    table: Table, column: Column, labels: Labels, occurring: set[str]
) -> QuestionError:
    """Return the question for one column of scores beside more than two classes."""
    problem = f"{table.name} has one column of scores, {column.name!r}, for over two classes"
    if is_true_class(column.name, labels.columns[0].name):
        return QuestionError(problem, TRUE_CLASS)
    if is_top_confidence(column.name):
        return QuestionError(f"{problem}. {NO_TOP_1}")
    if labels.are_distributions or not 2 < len(occurring) < 6:
        return QuestionError(f"{problem}. {NO_TOP_1}", TRUE_CLASS)

    # Among a few different labels, the rarest may be a slip or a mark for "unknown".
    label = labels.columns[0]
    counts = Counter(text for text in [*label.texts, *sorted(occurring)] if text in occurring)
    *usual, stray = (text for text, _ in counts.most_common())
    where = labels.table.locate(labels.table.first_row(label, stray))
    others = two_class_columns(labels.table.columns)
    return QuestionError(
        f"{where}: the label {stray!r} is one more beside {quoted_list(usual)}, "
        f"but one column, {column.name!r}, can score only two classes",
        *(choice("if that holds the labels", label=other.name) for other in others),
        choice("if it marks rows without a label", ignore=[stray]),
        TRUE_CLASS,
    )


def _are_fractions(labels: set[str]) -> bool:
    """Whether the labels are numbers from 0 to 1, and not only the two ends."""
    numbers = {number for number in map(as_number, labels) if number is not None}
    return any(0 < number < 1 for number in numbers) and all(0 <= x <= 1 for x in numbers)


def _class_in_name(name: str, classes: list[str]) -> str | None:
    """Return the class of a column named like `p_spam`, but not like `p_not_spam` or `model_0`."""
    named = set()
    for label in classes:
        for affix in match_names([name], [label]):
            is_model_number = "model" in words(affix.text) and as_number(label) is not None
            is_filler = normalized(label) in FILLER_WORDS
            if not (distinctive_words(affix.text) or is_model_number or is_filler):
                named.add(label)
    # `p_true` may be the score of the class `True`, or of each row's true class.
    return named.pop() if len(named) == 1 and "true" not in words(name) else None

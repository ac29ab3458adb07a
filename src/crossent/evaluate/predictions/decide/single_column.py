"""A lone column of scores: which column it is, and which classes it may speak of."""

from collections import Counter

from crossent.evaluate.predictions.decide.labels import Labels, two_class_columns
from crossent.evaluate.predictions.decide.layout import Layout
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import QuestionError, choice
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
from crossent.evaluate.tables.table import Column, Table

# Negative first.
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
    """Whether there are at most two classes, or the labels are fractions."""
    return len(set(map(normalized, labels))) <= 2 or _are_fractions(labels)


def single_column_layout(
    table: Table, column: Column, labels: Labels, values: set[str], request: Request
) -> Layout:
    """The two classes and the positive one. `doubts.py` asks where that is only assumed."""
    spelled = {normalized(label): label for label in sorted(values, reverse=True)}
    if request.kind == "true-class":
        return Layout([column], sorted(spelled.values()), is_true_class=True)
    if not could_be_binary(values) or request.classes[2:]:
        raise _third_class(table, column, labels, values)
    pair = next((pair for pair in _USUAL_PAIRS if spelled.keys() <= set(pair)), None)
    if _are_fractions(values) or (pair == ("0", "1") and any(v[0].isdigit() for v in values)):
        pair, spelled = ("0", "1"), {}
    listed = request.classes
    if not listed and column.classes and spelled.keys() <= set(map(normalized, column.classes)):
        listed = column.classes
    classes = listed or [spelled.get(key, key) for key in pair or sorted(spelled)]

    named = _class_in_name(column.name if table.has_header else "", classes)
    positive = request.positive or named or classes[-1]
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


def _third_class(table: Table, column: Column, labels: Labels, values: set[str]) -> QuestionError:
    """Say why one column is too few: for a stray label, or for a real third class."""
    is_own = is_true_class(column.name, labels.columns[0].name)
    if (
        is_own
        or is_top_confidence(column.name)
        or labels.are_distributions
        or not 2 < len(values) < 6
    ):
        problem = f"{table.name} has one column of scores, {column.name!r}, for over two classes"
        if is_own:
            return QuestionError(problem, TRUE_CLASS)
        return QuestionError(
            f"{problem}. {NO_TOP_1}", None if is_top_confidence(column.name) else TRUE_CLASS
        )
    label = labels.columns[0]
    counts = Counter(text for text in [*label.texts, *sorted(values)] if text in values)
    *usual, stray = (text for text, _ in counts.most_common())
    others = two_class_columns(labels.table.columns)
    return QuestionError(
        f"{labels.table.locate(labels.table.first_row(label, stray))}: the label {stray!r} is one more "
        f"beside {quoted_list(usual)}, but one column, {column.name!r}, can score only two classes",
        *(choice("if that holds the labels", label=other.name) for other in others),
        choice("if it marks rows without a label", ignore=[stray]),
        TRUE_CLASS,
    )


def _are_fractions(labels: set[str]) -> bool:
    """Whether the labels are numbers from 0 to 1, and not only the two ends."""
    numbers = {number for number in map(as_number, labels) if number is not None}
    return any(0 < number < 1 for number in numbers) and all(0 <= x <= 1 for x in numbers)


def _class_in_name(name: str, classes: list[str]) -> str | None:
    """The class of a column named like `p_spam`, but not like `p_not_spam` or `model_0`."""
    named = {
        label
        for label in classes
        for affix in match_names([name], [label])
        if not distinctive_words(text := " ".join(affix))
        and not ("model" in words(text) and as_number(label) is not None)
        and normalized(label) not in FILLER_WORDS
    }
    return named.pop() if len(named) == 1 and "true" not in words(name) else None

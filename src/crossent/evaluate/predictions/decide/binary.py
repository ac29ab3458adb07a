"""One column of scores for two classes: which column, and which class it speaks of."""

from collections.abc import Set

from crossent.evaluate.predictions.decide.layout import Layout, names_of, sum_to_one
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import Choice, Question, choice
from crossent.evaluate.tables.names import (
    ClassIndex,
    as_number,
    fold,
    is_prediction,
    is_score,
    listing,
    match_names,
    polarity,
    words,
)
from crossent.evaluate.tables.table import Column, Table, first_rows

# Negative first.
_USUAL_PAIRS = [
    ("0", "1"),
    ("-1", "1"),
    ("no", "yes"),
    ("n", "y"),
    ("negative", "positive"),
    ("neg", "pos"),
]
_FILLERS = {"class", "label", "of", "is", "y", "log", "odds", "model", "test", "val", "oof"}
NO_TOP_1 = (
    "A top-1 confidence cannot be scored: cross-entropy needs the probability of the true class, "
    "also where the top class is wrong. Save every class's probability"
)


def could_be_binary(labels: set[str]) -> bool:
    """Whether there are at most two classes, or the labels are fractions."""
    labels = _without_strays(labels)
    return len(set(map(fold, labels))) <= 2 or _are_fractions(labels)


def find_binary_column(
    table: Table, columns: list[Column], labels: set[str], request: Request
) -> Column:
    """The one column that can hold the scores."""
    fitting = [column for column in columns if column.has_fractions]
    fitting = fitting or [column for column in columns if len(set(column.texts)) > 2]
    if not request.is_logarithmic and request.kind != "percent":
        fitting = [
            c for c in fitting if (abs(first_rows([c]) - 0.5) <= 0.5).mean() > 0.5
        ] or fitting
    found = columns if len(columns) == 1 else fitting
    if len(found) == 1 and (len(columns) == 1 or is_score(found[0].name) or is_top(found[0].name)):
        return found[0]
    if not columns:
        raise Question(
            f"{table.name} has no column of probabilities or logits beside its labels",
            choice("if the labels are in another file", labels=...),
        )
    names = names_of(fitting or columns)
    if fitting[1:] and sum_to_one(fitting):
        classes = sorted(labels)
        orders = [classes, classes[::-1]] if len(classes) == len(names) == 2 else []
        ways = [choice(f"if {names[0]!r} is {c[0]!r}", prob=names, classes=c) for c in orders]
        raise Question(
            f"{table.name}: which of {listing(names)} is which of {listing(classes)} is not clear",
            *(ways or [choice("to list the classes in this order", prob=names, classes=...)]),
        )
    doubt = f"which of {listing(names)}" if names[1:] else f"whether {names[0]!r}"
    raise Question(
        f"{table.name}: {doubt} is the prediction is not clear",
        *(choice("if that is", prob=[name]) for name in names[:4]),
        choice("for a column a class, and their classes in order", prob=..., classes=...),
    )


def is_top(name: str) -> bool:
    """Whether a name says that the column is the score of each row's winning class."""
    return bool({"conf", "confidence", "max", "top"} & set(words(name)))


def telling_words(name: str) -> list[str]:
    """The words of a name that may say which class it predicts, as `fraud` does in `p_fraud`."""
    return [word for word in words(name) if not is_score(word) and word not in _FILLERS]


def binary_layout(table: Table, column: Column, labels: set[str], request: Request) -> Layout:
    """Settle the two classes, and the one whose score `column` holds."""
    labels = _without_strays(labels)
    spelled = {fold(label): label for label in sorted(labels, reverse=True)}
    pair = next((pair for pair in _USUAL_PAIRS if spelled.keys() <= set(pair)), None)
    if _are_fractions(labels):
        pair, spelled = ("0", "1"), {}
    listed = request.classes
    if not listed and column.classes and spelled.keys() <= set(map(fold, column.classes)):
        listed = column.classes
    classes = listed or [spelled.get(key, key) for key in pair or sorted(spelled)]
    classes = (
        ["0", "1"] if [*map(as_number, classes)] == [0, 1] and classes[0][0] == "0" else classes
    )
    if len(classes) > 2:
        raise ValueError(
            f"{table.name}: one column, {column.name!r}, cannot score the classes "
            f"{listing(classes)}. {NO_TOP_1}"
        )

    name = column.name if table.has_header else ""
    named = _class_in_name(name, classes)
    positive = request.positive or named or (classes[-1] if request.predicted else None)
    if named and as_number(named) is None and fold(named) != fold(str(positive)):
        problem = f"{table.name}: {name!r} is named after {named!r}, and not {positive!r}"
        raise Question(problem, choice(positive=named))
    # `model_0` may be the first model, or class 0's probability.
    is_negative = match_names([name], classes[:1]) or False in map(polarity, words(name))
    if positive is None and (pair or listed) and not is_negative:
        positive = classes[-1]
    if positive is None:
        problem = f"{table.name}: {column.name!r} does not say what it predicts"
        raise which_class(problem, classes, *_as_confidence(table, column, spelled.keys()))
    if len(classes) == 1:
        is_positive = fold(positive) == fold(classes[0])
        classes = [f"not {positive}", classes[0]] if is_positive else [classes[0], positive]
    if (index := ClassIndex(classes).find(positive)) is None:
        raise ValueError(
            f"the positive class is {positive!r}, but the classes are {listing(classes)}"
        )
    return Layout([column], classes, index, is_named=named is not None)


def _as_confidence(table: Table, column: Column, classes: Set[str]) -> list[Choice]:
    """A score that is never below one half may belong to the predicted class beside it."""
    return [
        choice("if it is the score of the class in that column", predicted=other.name)
        for other in table.columns
        if is_prediction(other.name) and set(map(fold, other.texts)) == classes
        if not (first_rows([column]) < 0.5).any()
    ]


def which_class(problem: str, classes: list[str], *first: Choice) -> Question:
    choices = [*first, *(choice(f"if it is the score of {c!r}", positive=c) for c in classes)]
    return Question(problem, *choices, None if classes[1:] else choice("if not", positive=...))


def _without_strays(labels: set[str]) -> set[str]:
    """Drop the odd `?` or total from labels that are 0 and 1, so that its row gets reported."""
    numbers = {label: as_number(label) for label in labels}
    kept = {label for label, number in numbers.items() if number is not None and 0 <= number <= 1}
    found = set(numbers.values())
    is_binary = {0, 1} <= found and 2 not in found and len(labels - kept) <= 2
    return kept if is_binary else labels


def _are_fractions(labels: set[str]) -> bool:
    """Whether the labels are numbers from 0 to 1, and not only the two ends."""
    numbers = set(map(as_number, labels))
    inside = {number for number in numbers if number is not None and 0 < number < 1}
    return bool(inside) and numbers <= {0, 1, *inside}


def _class_in_name(name: str, classes: list[str]) -> str | None:
    """The class of a column named like `p_spam`, but not like `p_not_spam` or `model_0`."""
    named = {
        label
        for label in classes
        for affix in match_names([name], [label])
        if not telling_words(text := " ".join(affix))
        and not ("model" in words(text) and as_number(label) is not None)
        and fold(label) not in _FILLERS
    }
    return named.pop() if len(named) == 1 else None

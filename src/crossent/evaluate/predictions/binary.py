"""One column of scores for two classes: which column, and which class it speaks of."""

from crossent.evaluate.predictions.layout import Layout, first_rows
from crossent.evaluate.predictions.names import (
    ClassIndex,
    as_number,
    fold,
    is_score,
    listing,
    match_names,
    words,
)
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.predictions.sources.base import Column, Source

# Negative first.
_USUAL_PAIRS = [
    ("0", "1"),
    ("-1", "1"),
    ("no", "yes"),
    ("n", "y"),
    ("negative", "positive"),
    ("neg", "pos"),
]
_JOINING_WORDS = {"class", "label", "of", "is", "y"}


def could_be_binary(labels: set[str]) -> bool:
    """Whether there are at most two classes, or the labels are fractions."""
    labels = _without_strays(labels)
    return len(set(map(fold, labels))) <= 2 or _are_fractions(labels)


def find_binary_column(source: Source, columns: list[Column], request: Request) -> Column:
    """The one column that can hold the scores."""
    fitting = [column for column in columns if column.has_fractions]
    if not request.logits:
        fitting = [c for c in fitting if (abs(first_rows([c]) - 0.5) <= 0.5).mean() > 0.5]
    found = columns if len(columns) == 1 else fitting
    if len(found) == 1 and {"conf", "confidence", "max", "top"} & set(words(found[0].name)):
        raise ValueError(
            f"{source.name}: {found[0].name!r} looks like a top-1 confidence, which cannot be "
            "scored: cross-entropy needs the probability of the true class. If it is always the "
            "same class's probability, name it with --prob"
        )
    if len(found) == 1 and (len(columns) == 1 or is_score(found[0].name)):
        return found[0]
    if not columns:
        raise ValueError(
            f"{source.name} has no column of probabilities or logits beside its labels; "
            "if the labels are in another file, pass --labels FILE"
        )
    names = listing(column.name for column in (fitting if len(fitting) > 1 else columns))
    raise ValueError(
        f"{source.name}: which of {names} is the prediction? "
        "Name the positive class's column with --prob, or a column for each class with --prob "
        "and their classes with --classes"
    )


def binary_layout(source: Source, column: Column, labels: set[str], request: Request) -> Layout:
    """Settle the two classes, and the one whose score `column` holds."""
    labels = _without_strays(labels)
    spelled = {fold(label): label for label in sorted(labels, reverse=True)}
    fractional = _are_fractions(labels) and not request.classes
    pair = next((pair for pair in _USUAL_PAIRS if spelled.keys() <= set(pair)), None)
    if fractional:
        pair, spelled = ("0", "1"), {}
    classes = list(request.classes) or [spelled.get(key, key) for key in pair or sorted(spelled)]
    if len(classes) > 2:
        raise ValueError(
            f"{source.name}: one column, {column.name!r}, cannot score the classes "
            f"{listing(classes)}. Cross-entropy needs the probability of the true class, which a "
            "top-1 confidence does not give. With two classes, a label may be a number from 0 to 1"
        )

    name = column.name if source.has_header else ""
    positive = request.positive or _class_in_name(name, classes)
    # `model_0` may be the first model, or class 0's probability.
    if positive is None and (pair or request.classes) and not match_names([name], classes[:1]):
        positive = classes[-1]
    if positive is None:
        raise ValueError(
            f"{source.name}: which of {listing(classes)} does {column.name!r} predict? "
            "Pass it with --positive"
        )
    if len(classes) == 1:
        is_positive = fold(positive) == fold(classes[0])
        classes = [f"not {positive}", classes[0]] if is_positive else [classes[0], positive]
    if (index := ClassIndex(classes).find(positive)) is None:
        raise ValueError(f"--positive is {positive!r}, but the classes are {listing(classes)}")
    # Labels that begin with only 0 and 1 may go on with fractions.
    fractional = classes == ["0", "1"]
    return Layout([column], classes, index, fractional)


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
    """The class of a column named like `p_spam`, but not like `p_not_spam` or `epoch_0`."""
    named = [
        label
        for label in classes
        for affix in match_names([name], [label])
        if all(is_score(word) or word in _JOINING_WORDS for word in words(" ".join(affix)))
        and fold(label) not in _JOINING_WORDS
    ]
    return named[0] if len(set(named)) == 1 else None

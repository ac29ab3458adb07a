"""Asks wherever a file does not prove its reading.

Columns that sum to 1 and are named after the labels prove theirs. A lone column proves nothing. It
is taken unasked only where its name says that it predicts the positive class, no other column
could change that, and no id repeats, which `long_tables.py` has checked before.
"""

import numpy as np

from crossent.evaluate.predictions.decide.reading import Reading
from crossent.evaluate.predictions.decide.sample import ROWS_BEYOND_LUCK, Evidence
from crossent.evaluate.predictions.decide.single_column import NO_TOP_1, TRUE_CLASS
from crossent.evaluate.predictions.request import Request
from crossent.evaluate.questions import Choice, QuestionError, choice
from crossent.evaluate.tables.names import (
    as_boolean,
    distinctive_words,
    is_correctness,
    is_label,
    is_prediction,
    is_score,
    is_top_confidence,
    is_true_class,
    match_names,
    normalized,
    words,
)


def ask_if_ambiguous(reading: Reading, request: Request) -> None:
    """Raise a `QuestionError` if the file can be read in another way, or must be."""
    if request.kind == "true-class" or request.multi_label or request.predicted or request.correct:
        return
    evidence = Evidence(reading, request)
    if reading.kind == "probability" and np.mean(abs(evidence.scores - 0.5) > 0.6) > 0.5:
        return  # Scoring will say that these are no probabilities.
    is_lone = reading.layout.positive is not None
    if is_lone and not (request.positive or reading.layout.is_named):
        _check_lone_column(evidence)
    evidence.check_label()
    if not (is_lone or reading.layout.is_named):
        evidence.check_order()


def _check_lone_column(evidence: Evidence) -> None:
    """Raise a `QuestionError` that offers each possible reading, the likeliest first."""
    layout, name = evidence.reading.layout, evidence.reading.layout.columns[0].name
    where, label = f"{evidence.reading.table.name}: {name!r}", evidence.label.name
    guesses = [c for c in evidence.others if is_prediction(c.name) or is_label(c.name)]
    if is_top_confidence(name) and any(len(set(column.texts)) > 2 for column in guesses):
        raise ValueError(f"{where} is for more than two classes. {NO_TOP_1}")

    positive, negative = (
        choice(f"if it is always the score of {c!r}", positive=c) for c in layout.classes[::-1]
    )
    # A column of predicted classes must be what the scores predict, unless `prob` is another model.
    against = [
        c.name
        for c in guesses
        if c in evidence.class_columns and not evidence.is_threshold(evidence.others[c])
        if not evidence.request.prob or evidence.is_threshold(1 - evidence.others[c])
    ]
    is_own = is_true_class(name, label)
    if (winners := _winners(evidence)) and evidence.is_never_below_half:
        problem = f"{where} looks like a top-1 confidence: it is never below one half"
        ways = [TRUE_CLASS, *winners] if is_own else winners
        raise QuestionError(
            problem, *ways, None if is_top_confidence(name) or against else positive
        )
    is_about_label = is_own or evidence.request.prob or {*distinctive_words(name)} & {*words(label)}
    is_unlikely = not is_about_label and np.sum(evidence.truth == 0) >= ROWS_BEYOND_LUCK
    if is_unlikely and np.ptp(evidence.scores) > 0 and evidence.is_never_below_half:
        raise QuestionError(f"{where} is never below one half. {NO_TOP_1}", positive)
    if witness := _true_class_witness(evidence):
        problem = f"{where} is above one half just where {witness!r} says that the model is right"
        raise QuestionError(problem, TRUE_CLASS, None if is_own else positive)
    if is_own:
        raise QuestionError(
            f"{where} may be named after the true class", TRUE_CLASS, positive, negative
        )

    if against:
        problem = f"{where} is not highest where {against[0]!r} is {layout.classes[-1]!r}"
    elif not _says_positive(evidence):
        problem = f"{where} does not say that it predicts {layout.classes[-1]!r}"
    else:
        return
    sides = [negative, positive] if evidence.is_lower_for_positive else [positive, negative]
    raise QuestionError(problem, *sides, TRUE_CLASS)


def _says_positive(evidence: Evidence) -> bool:
    """Whether the column's name, or `prob`, makes it a prediction of the second class."""
    request, table, layout = evidence.request, evidence.reading.table, evidence.reading.layout
    column, label = layout.columns[0], evidence.label.name
    if not (request.classes or column.classes or as_boolean(layout.classes[-1])):
        return False  # Neither of `ham` and `spam` is the positive one.
    # A Kaggle submission calls its predictions as the solution calls its labels.
    if not table.has_header or normalized(column.name) == normalized(label):
        return True
    # `model_0` may be the first model, or class 0's probability.
    if match_names([column.name], layout.classes[:1]) or False in map(
        as_boolean, words(column.name)
    ):
        return False
    is_named_so = (
        is_score(column.name) or is_prediction(column.name) or normalized(column.name) == "oof"
    )
    if not (request.prob or (is_named_so and not is_top_confidence(column.name))):
        return False
    # `p_fraud` or `p_real` may mean anything, so the scores must bear out the positive class.
    unknown = {word for word in distinctive_words(column.name) if not as_boolean(word)} - {
        *words(label),
        "hat",
    }
    of_negatives = evidence.scores[evidence.truth == 0, 0]
    is_high = not request.prob and (of_negatives > evidence.even_odds).sum() > of_negatives.size / 2
    return not (unknown and is_named_so and (evidence.is_lower_for_positive or is_high))


def _winners(evidence: Evidence) -> list[Choice]:
    """The ways in which the file may say whose score each row holds."""
    label, ways = evidence.label.name, []
    for column, classes in evidence.others.items():
        name, is_guess = column.name, is_prediction(column.name)
        if is_correctness(name):
            when = "if it is the winner's score, and that column says whether the winner is right"
            ways.append(choice(when, correct=name))
        elif (column in evidence.class_columns or is_guess) and not (classes == 1).all():
            if evidence.may_be_predicted and not is_guess:
                when = f"if it is the score of the class in {label!r}"
                ways.append(choice(when, label=name, predicted=label))
            ways.append(choice("if it is the score of the class in that column", predicted=name))
    name = evidence.reading.layout.columns[0].name
    is_vague = is_top_confidence(name) or words(name) == ["score"]
    if not ways and is_vague and evidence.may_be_predicted and (evidence.truth == 0).any():
        ways.append(choice("to name the file of the true classes", labels=..., predicted=label))
    return ways


def _true_class_witness(evidence: Evidence) -> str | None:
    """A column by which the model is right in just the rows whose score is above one half."""
    known = (evidence.truth >= 0) & (evidence.scores[:, 0] != evidence.even_odds)
    if (evidence.truth[known] == 0).any():
        is_high = evidence.scores[known, 0] > evidence.even_odds
        for column, classes in evidence.others.items():
            if is_correctness(column.name):
                is_right = np.array([as_boolean(text) is True for text in column.texts])
            elif column in evidence.class_columns and not is_high.all():
                is_right = classes == evidence.truth
            else:
                continue
            if np.array_equal(is_right[known], is_high):
                return column.name
    return None

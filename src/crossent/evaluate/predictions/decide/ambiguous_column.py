"""Checks the assumption that a single column of scores is for the positive class.

The numbers alone cannot show it. A score of 0.9 may be the probability of:

- the positive class, or the negative one, which the option `positive` settles;
- the predicted class, as a "top-1 confidence", which `predicted` or `correct` settles;
- the row's own label, which `kind="true-class"` settles.

So the assumption stands only if the column's name supports it, and no other column goes against it.
A question lists the readings that the names and the scores leave plausible, likeliest first.
"""

import numpy as np

from crossent.evaluate.predictions.decide.sample import ROWS_BEYOND_LUCK, RowSample
from crossent.evaluate.predictions.decide.single_column import NO_TOP_1, TRUE_CLASS
from crossent.evaluate.questions import Choice, QuestionError, choice
from crossent.evaluate.tables.column import Column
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


def check_single_column(sample: RowSample) -> None:
    """Raise a `QuestionError` unless the one column is clearly the positive class's score."""
    name, label_name = sample.layout.columns[0].name, sample.label.name
    subject = f"{sample.table.name}: {name!r}"
    negative_class, positive_class = sample.layout.classes
    positive = choice(f"if it is always the score of {positive_class!r}", positive=positive_class)
    negative = choice(f"if it is always the score of {negative_class!r}", positive=negative_class)
    is_named_top, is_named_true_class = is_top_confidence(name), is_true_class(name, label_name)

    # Since the labels are elsewhere, a second column with a label's name is the model's output.
    predicted = [c for c in sample.unused if is_prediction(c.name) or is_label(c.name)]
    if is_named_top and any(len(set(column.texts)) > 2 for column in predicted):
        raise ValueError(f"{subject} is for more than two classes. {NO_TOP_1}")
    contradicting = [column for column in predicted if _contradicts_scores(sample, column)]

    # Of two classes, the predicted one always has a probability of one half or more. This asks
    # about `label,prediction,score` if every score is that high, and about `label,confidence`,
    # where `label` itself may be the predicted class.
    choices = _top_confidence_choices(sample)
    if choices and sample.is_never_below_half:
        # A name such as `confidence`, or predicted classes that disagree, speak against `positive`.
        raise QuestionError(
            f"{subject} looks like a top-1 confidence: it is never below one half",
            TRUE_CLASS if is_named_true_class else None,
            *choices,
            None if is_named_top or contradicting else positive,
        )
    # This asks about `y_true,prob` if the scores are all that high, and many labels are negative.
    if not is_named_true_class and _is_implausibly_high(sample):
        raise QuestionError(f"{subject} is never below one half. {NO_TOP_1}", positive)

    # The probability of a row's own label is above one half exactly where the model is right. A
    # column such as `correct` can show that, and a name such as `p_true` suggests it.
    if column := _column_right_where_score_is_high(sample):
        raise QuestionError(
            f"{subject} is above one half just where {column.name!r} says that the model is right",
            TRUE_CLASS,
            None if is_named_true_class else positive,
        )
    if is_named_true_class:
        problem = f"{subject} may be named after the true class"
        raise QuestionError(problem, TRUE_CLASS, positive, negative)

    # What is left is to tell the positive class's score from the negative one's. `label,prob`
    # passes. `label,confidence` does not, as that word says nothing of which class it is for.
    if contradicting:
        problem = f"{subject} is not highest where {contradicting[0].name!r} is {positive_class!r}"
    elif not _name_means_positive(sample):
        problem = f"{subject} does not say that it predicts {positive_class!r}"
    else:
        return
    choices = [negative, positive] if sample.is_lower_for_positive else [positive, negative]
    raise QuestionError(problem, *choices, TRUE_CLASS)


def _contradicts_scores(sample: RowSample, column: Column) -> bool:
    """Whether a column of predicted classes is not what the scores would predict."""
    classes = sample.unused[column]
    if column not in sample.class_columns or sample.follows_scores(classes):
        return False
    # Scores that the user picked may be another model's, so only the exact opposite counts then.
    return not sample.request.prob or sample.follows_scores(1 - classes)


def _top_confidence_choices(sample: RowSample) -> list[Choice]:
    """Return a choice for each column that could tell each row's predicted class."""
    label_name, choices = sample.label.name, []
    for column, classes in sample.unused.items():
        name, is_named_prediction = column.name, is_prediction(column.name)
        # If the predicted class is always the positive one, both readings are the same.
        is_always_positive = (classes == 1).all()
        if is_correctness(name):
            when = "if it is the predicted class's score, and that column says whether it is right"
            choices.append(choice(when, correct=name))
        elif (column in sample.class_columns or is_named_prediction) and not is_always_positive:
            if sample.label_may_be_prediction and not is_named_prediction:
                when = f"if it is the score of the class in {label_name!r}"
                choices.append(choice(when, label=name, predicted=label_name))
            choices.append(choice("if it is the score of the class in that column", predicted=name))

    # A Hugging Face pipeline gives only `label` and `score`, and the truth is in neither.
    name = sample.layout.columns[0].name
    has_vague_name = is_top_confidence(name) or words(name) == ["score"]
    has_negatives = (sample.truth == 0).any()
    if not choices and has_vague_name and sample.label_may_be_prediction and has_negatives:
        when = f"to name the file of the true classes, if {label_name!r} is the predicted one"
        choices.append(choice(when, labels=..., predicted=label_name))
        if is_top_confidence(name):  # For any other name, the question offers `positive`.
            choices.append(choice("if that holds the true classes", label=label_name))
    return choices


def _is_implausibly_high(sample: RowSample) -> bool:
    """Whether the scores favour the positive class in every row, despite many negative labels."""
    name = sample.layout.columns[0].name
    is_named_after_label = bool(set(distinctive_words(name)) & set(words(sample.label.name)))
    # Picking a column such as `confidence` does not say which class it is for.
    if is_named_after_label or (sample.request.prob and not is_top_confidence(name)):
        return False
    has_many_negatives = np.sum(sample.truth == 0) >= ROWS_BEYOND_LUCK
    # A constant is a baseline, which may lie anywhere.
    return bool(has_many_negatives and np.ptp(sample.scores) > 0 and sample.is_never_below_half)


def _column_right_where_score_is_high(sample: RowSample) -> Column | None:
    """Return a column by which the model is right in just the rows that score above one half."""
    is_usable = (sample.truth >= 0) & (sample.scores[:, 0] != sample.even_odds)
    # Without a negative label, the label's own probability is the positive class's anyway.
    if not (sample.truth[is_usable] == 0).any():
        return None
    is_high = sample.scores[is_usable, 0] > sample.even_odds
    for column, classes in sample.unused.items():
        if is_correctness(column.name):
            is_right = np.array([as_boolean(text) is True for text in column.texts])
        elif column in sample.class_columns and not is_high.all():
            is_right = classes == sample.truth
        else:
            continue
        if np.array_equal(is_right[is_usable], is_high):
            return column
    return None


def _name_means_positive(sample: RowSample) -> bool:
    """Whether the column's name, or the user's choice of it, makes it the positive class's."""
    request, classes, column = sample.request, sample.layout.classes, sample.layout.columns[0]
    name, label_name = column.name, sample.label.name
    # Without a list that orders them, neither of `ham` and `spam` is the positive class.
    if not (request.classes or column.classes or as_boolean(classes[-1])):
        return False
    # A Kaggle submission calls its predictions what the solution calls its labels.
    if not sample.table.has_header or normalized(name) == normalized(label_name):
        return True
    # `model_0` may be the first model, or the probability of class 0.
    if match_names([name], classes[:1]) or False in map(as_boolean, words(name)):
        return False

    is_out_of_fold = normalized(name) == "oof"
    # Any other name, such as `confidence` or `x3`, passes only if the user has picked the column.
    if not (is_score(name) or is_prediction(name) or is_out_of_fold):
        return bool(request.prob)
    if is_top_confidence(name) and not request.prob:
        return False
    unexplained = {word for word in distinctive_words(name) if not as_boolean(word)}
    if unexplained <= {*words(label_name), "hat"}:
        return True

    # `p_fraud` or `p_real` may mean either class, so the scores must bear out the positive one.
    negatives = sample.scores[sample.truth == 0, 0]
    are_negatives_high = (negatives > sample.even_odds).sum() > negatives.size / 2
    return not (sample.is_lower_for_positive or (are_negatives_high and not request.prob))

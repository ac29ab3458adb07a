"""Multi-label predictions in each of their layouts, against scikit-learn and SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn.metrics import brier_score_loss, log_loss

from crossent.evaluate import score
from crossent.evaluate.questions import QuestionError

NAMES = ["toxic", "very_toxic", "threat"]
RANDOM = np.random.default_rng(0)
Z = 2 * RANDOM.standard_normal((1500, 3))
P = special.expit(Z)
Y = (RANDOM.random(Z.shape) < special.expit(Z / 2)).astype(int)
CELLS = np.logaddexp(0, np.where(Y, -Z, Z))
IDS = {"id": RANDOM.permutation(1500)}


def columns(values, pattern):
    return {pattern.format(name): values[:, place] for place, name in enumerate(NAMES)}


def applying(names):
    return [[names[place] for place in np.flatnonzero(row)] for row in Y]


def backwards(table):
    return pd.DataFrame(table).iloc[::-1, ::-1]


LAYOUTS = {
    "two prefixes": (columns(Y, "y_{}") | backwards(columns(P, "p_{}"))[::-1].to_dict("list"), {}),
    "bare labels": (columns(Y > 0, "{}") | columns(P, "{}_prob") | {"is_new": Y[::-1, 0]}, {}),
    "a solution": (IDS | columns(P, "{}"), {"labels": backwards(IDS | columns(Y, "{}"))}),
    "lists": ({"labels": Y.tolist(), "logits": Z.tolist()}, {"logits": True}),
    "positions": ({"labels": applying(range(3)), "probs": P.tolist()}, {}),
    "names": ({"tags": applying(NAMES), "probs": P.tolist()}, {"classes": NAMES}),
    "log-probabilities": (columns(Y, "{}") | columns(np.log(P), "logprob_{}"), {"logits": True}),
}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_is_asked_about_and_then_scored(tmp_path, layout, suffix):
    (table, options), path = LAYOUTS[layout], tmp_path / f"p.{suffix}"
    getattr(pd.DataFrame(table), f"to_{suffix}")(path, index=False)
    with pytest.raises(QuestionError) as question:
        score(path, **options)
    assert question.value.choices[0].options == {"multi_label": True}
    result = score(path, multi_label=True, **options)
    by_label = {part.name: part.cross_entropy for part in result.classes}
    names = NAMES if "toxic" in by_label else "012"
    assert by_label == pytest.approx(dict(zip(names, CELLS.mean(axis=0), strict=True)))


def test_every_figure():
    result = score(Z, labels=Y, logits=True, multi_label=True, against=Z / 2, classes=NAMES)
    rows = CELLS.mean(axis=1)
    assert result.cross_entropy == pytest.approx(log_loss(Y.ravel(), P.ravel()))
    assert result.interval == pytest.approx(stats.norm.interval(0.95, rows.mean(), stats.sem(rows)))
    assert result.accuracy == pytest.approx(((Z > 0) == Y).mean())
    assert result.brier == pytest.approx(brier_score_loss(Y.ravel(), P.ravel()))
    assert result.baseline == pytest.approx(stats.entropy([Y.mean(0), 1 - Y.mean(0)]).mean())
    gaps = np.bincount((10 * P).astype(int).ravel(), (P - Y).ravel())
    assert result.calibration_error == pytest.approx(abs(gaps).sum() / Y.size)
    assert (result.worst[0].row, result.rows) == (rows.argmax() + 1, 1500)
    assert result.worst[0].label == ", ".join(applying(NAMES)[rows.argmax()])

    def loss(temperature):
        return log_loss(Y.ravel(), special.expit(Z.ravel() / temperature))

    best = optimize.minimize_scalar(loss, bounds=(0.1, 10), options={"xatol": 1e-8})
    assert result.temperature.value == pytest.approx(best.x, rel=1e-5)
    assert result.temperature.fitted_rows == 1500
    assert result.against.difference == pytest.approx(loss(1) - loss(2))


def test_unknown_cells_and_weights():
    known, weights = np.random.default_rng(1).random(Y.shape) < 0.7, 1 + IDS["id"] % 3
    options = {"labels": np.where(known, Y, -1), "multi_label": True, "weight": weights}
    with pytest.raises(ValueError, match=r"the label '-1' .* ignore=\['-1'\]"):
        score(P, **options)
    result = score(P, ignore=-1, **options)
    assert result.cross_entropy == pytest.approx(
        np.average(CELLS, weights=known * weights[:, None])
    )
    assert result.ignored_rows == (~known.any(axis=1)).sum()
    expected = np.average(CELLS[:, 1], weights=known[:, 1] * weights)
    assert (result.classes[1].rows, result.classes[1].cross_entropy) == (
        known[:, 1].sum(),
        pytest.approx(expected),
    )


def test_a_damaged_column_of_a_solution_is_not_left_out():
    solution = columns(Y, "{}") | {"threat": np.r_[-1, Y[1:, 2]]}
    with pytest.raises(ValueError, match="row 1: the label '-1' in 'threat'"):
        score(columns(P, "{}"), labels=solution, multi_label=True)


def test_columns_whose_names_do_not_tell_are_paired_in_order():
    table = dict(zip("abcuvw", [*Y.T, *P.T], strict=True))
    with pytest.raises(ValueError, match="no predictions are named after"):
        score(table, multi_label=True)
    result = score(table, multi_label=True, label="c,a", prob=["w", "u"])
    assert result.cross_entropy == pytest.approx(CELLS[:, ::2].mean())


def test_long_table():
    table = {"id": np.repeat(IDS["id"], 3), "tag": NAMES * 1500, "y": Y.ravel(), "p": P.ravel()}
    result = score(table, class_column="tag", multi_label=True)
    assert result.cross_entropy == pytest.approx(CELLS.mean())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (columns(Y, "y_{}") | {"p_toxic": P[:, 0], "p_threat": P[:, 2]}, "do not match the labels"),
        (columns(P, "p_{}") | {"y_toxic": Y[:, 0], "y_threat": Y[:, 2]}, "not have a column for"),
        (columns(Y, "{}") | columns(P, "a_{}") | columns(P, "b_{}"), "several sets"),
        ({"labels": Y, "probs": P[:, :2]}, "neither lists labels once each"),
        ({"labels": [*Y[1:].tolist(), [1, 0]], "probs": P}, "row 1500: .* has 2 values"),
        ({"labels": Y, "probs": Z}, "row 1: .* is not a probability. Pass logits=True"),
        ({"labels": applying(NAMES), "probs": P}, "is none of '0', '1', '2'. Pass classes="),
    ],
)
def test_refused(table, message):
    with pytest.raises(ValueError, match=message):
        score(table, multi_label=True)


def objects(values, *, shuffled=False):
    """Each row as a dict by label. With `shuffled`, the rows list their keys in varying order."""
    rng = np.random.default_rng(2)
    orders = [rng.permutation(3) if shuffled else range(3) for _ in values]
    return [{NAMES[k]: row[k] for k in o} for row, o in zip(values.tolist(), orders, strict=True)]


def saved(tmp_path, table):
    pd.DataFrame(table).to_csv(tmp_path / "p.csv", index=False)
    return tmp_path / "p.csv"


def assert_each_label(result, names=NAMES):
    by_label = {part.name: part.cross_entropy for part in result.classes}
    assert by_label == pytest.approx(dict(zip(names, CELLS.mean(axis=0), strict=True)))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("classes", [(), NAMES[::-1]])
def test_objects_in_cells_are_paired_by_name(tmp_path, shuffled, classes):
    labels, probs = objects(Y, shuffled=shuffled), objects(P, shuffled=shuffled)
    for table in (
        {"labels": labels, "probs": probs},
        {"labels": labels} | columns(P, "p_{}"),
        columns(Y, "y_{}") | {"probs": probs},
        {"tags": applying(NAMES), "probs": probs},
    ):
        assert_each_label(score(saved(tmp_path, table), multi_label=True, classes=classes))


@pytest.mark.parametrize("shuffled", [False, True])
def test_objects_are_not_paired_with_a_list_by_position(tmp_path, shuffled):
    for table in (
        {"labels": Y.tolist(), "probs": objects(P, shuffled=shuffled)},
        {"labels": objects(Y, shuffled=shuffled), "probs": P.tolist()},
    ):
        with pytest.raises(QuestionError, match=r"has its classes by name.*classes="):
            score(saved(tmp_path, table), multi_label=True)
        assert_each_label(score(saved(tmp_path, table), multi_label=True, classes=NAMES))


def test_an_object_that_lacks_a_label_is_refused(tmp_path):
    labels = [*objects(Y)[:-1], {"toxic": 1, "threat": 0, "spam": 0}]
    with pytest.raises(ValueError, match="row 1500: the label 'nan'"):
        score(saved(tmp_path, {"labels": labels, "probs": objects(P)}), multi_label=True)


@pytest.mark.parametrize("printed", [list, np.array])
def test_names_with_blanks_in_a_cell(tmp_path, printed):
    names = ["science fiction", "drama", "film noir"]
    table = {"tags": [str(printed(row)) for row in applying(names)], "probs": P.tolist()}
    assert_each_label(score(saved(tmp_path, table), multi_label=True, classes=names), names)


def test_lists_of_names_beside_columns_are_offered_the_classes():
    table = {"tags": applying(NAMES)} | columns(P, "p_{}")
    with pytest.raises(QuestionError) as question:
        score(table, multi_label=True)
    assert question.value.choices[0].options == {"classes": ...}
    assert_each_label(score(table, multi_label=True, classes=NAMES))

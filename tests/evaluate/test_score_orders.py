"""Nothing is paired by position where a name or an index shows another order."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from crossent.evaluate import score
from crossent.evaluate.questions import QuestionError

ROWS, NAMES = 60, ["dog", "cat"]
RANDOM = np.random.default_rng(0)
A, B = RANDOM.dirichlet(np.ones(2), (2, ROWS))
Y = RANDOM.integers(2, size=ROWS)
WEIGHTS = RANDOM.integers(1, 9, ROWS)
SHUFFLE = RANDOM.permutation(ROWS)


def loss(probabilities, weights=None):
    return pytest.approx(log_loss(Y, probabilities, sample_weight=weights))


def both(result):
    return result.cross_entropy, result.against.cross_entropy


def ranked(probabilities):
    """Each row's names and scores, from the highest score down, as a pipeline gives them."""
    orders = np.argsort(-probabilities)
    return np.take(NAMES, orders).tolist(), np.take_along_axis(probabilities, orders, 1).tolist()


def pipeline_output(probabilities):
    rows = zip(*ranked(probabilities), strict=True)
    return [[{"label": n, "score": s} for n, s in zip(*row, strict=True)] for row in rows]


def write_lines(path, table):
    pd.DataFrame(table).to_json(path, orient="records", lines=True, double_precision=15)
    return path


def test_two_pipelines_keep_their_own_names(tmp_path):
    table = {"y": np.take(NAMES, Y), "a": pipeline_output(A), "b": pipeline_output(B)}
    for given in table, write_lines(tmp_path / "p.jsonl", table):
        assert both(score(given, prob="a.score", against="b.score")) == (loss(A), loss(B))


@pytest.mark.parametrize(("names", "scores"), [("labels", "scores"), ("classes", "probs")])
def test_two_pairs_of_lists_keep_their_own_names(tmp_path, names, scores):
    table = {"y": np.take(NAMES, Y)}
    for model, probabilities in ("a", A), ("b", B):
        table[f"{model}_{names}"], table[f"{model}_{scores}"] = ranked(probabilities)
    path = write_lines(tmp_path / "p.jsonl", table)
    result = score(path, label="y", prob=f"a_{scores}", against=f"b_{scores}")
    assert both(result) == (loss(A), loss(B))


def test_a_plain_list_is_not_sorted_along_with_a_pipelines_scores(tmp_path):
    table = dict(zip(("labels", "scores"), ranked(A), strict=True))
    path = write_lines(tmp_path / "p.jsonl", table | {"y": np.take(NAMES, Y), "probs": B.tolist()})
    result = score(path, label="y", prob="scores", against="probs", classes=NAMES)
    assert both(result) == (loss(A), loss(B))


def test_a_pipelines_output_as_it_is_returned():
    zero_shot = [{"labels": n, "scores": s} for n, s in zip(*ranked(A), strict=True)]
    for output in pipeline_output(A), zero_shot:
        assert score(output, labels=np.take(NAMES, Y)).cross_entropy == loss(A)


def test_numbered_files_are_read_in_the_order_of_their_numbers(tmp_path):
    for index, batch in enumerate(np.split(A, 12)):
        np.save(tmp_path / f"batch_{index}.npy", batch)
    np.save(tmp_path / "batch_12.npy", A[:0])
    assert score(tmp_path, labels=Y).cross_entropy == loss(A)
    with pytest.raises(QuestionError, match="may be in another order"):
        score(sorted(tmp_path.iterdir()), labels=Y)


def test_partitions_are_not_paired_by_position(tmp_path):
    frame = pd.DataFrame({"prob": A[:, 1], "fold": np.arange(ROWS) % 2})
    frame.to_parquet(tmp_path / "p", partition_cols=["fold"])
    with pytest.raises(QuestionError, match="may be in another order"):
        score(tmp_path / "p", labels=Y)
    regrouped = np.concatenate([Y[::2], Y[1::2]])
    assert score(tmp_path / "p", labels=regrouped, in_order=True).cross_entropy == loss(A)


def long_table(options):
    columns = {"id": np.arange(ROWS).repeat(2), "option": options * ROWS, "prob": A.ravel()}
    return pd.DataFrame(columns | {"label": Y.repeat(2)})


def test_a_long_table_in_no_one_order_has_no_positions():
    table = long_table(NAMES)
    assert score(table, class_column="option").cross_entropy == loss(A)
    with pytest.raises(QuestionError, match="which of 'cat', 'dog' is which"):
        score(table.sort_values("prob"), class_column="option")


def test_listed_classes_follow_the_numbers_in_a_long_table():
    table = long_table([0, 1])[::-1].assign(label=lambda t: np.take(NAMES, t["label"]))
    assert score(table, class_column="option", classes=NAMES).cross_entropy == loss(A)


def test_listed_classes_beside_numbered_columns_out_of_order(tmp_path):
    probs = [{"LABEL_1": row[1], "LABEL_0": row[0]} for row in A.tolist()]
    rows = [{"y": NAMES[y], "probs": p} for y, p in zip(Y, probs, strict=True)]
    (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(QuestionError, match="not in the order of their numbers") as question:
        score(path, classes=NAMES)
    found = [score(path, classes=NAMES, **way.options) for way in question.value.choices]
    assert [each.cross_entropy for each in found] == [loss(A), loss(A[:, ::-1])]


@pytest.mark.parametrize("labels", [Y, np.eye(2, dtype=int)[Y]], ids=["indices", "one-hot"])
def test_a_position_means_the_first_models_class(labels):
    first, second = {"probs": A, "classes": NAMES}, {"probs": B[:, ::-1], "classes": NAMES[::-1]}
    assert both(score(first, labels=labels, against=second)) == (loss(A), loss(B))


def test_a_position_means_the_first_models_label():
    first, second = {"probs": A, "classes": NAMES}, {"probs": B[:, ::-1], "classes": NAMES[::-1]}
    result = score(first, labels=np.eye(2, dtype=int)[Y], against=second, multi_label=True)
    assert both(result) == (loss(A), loss(B))


def test_one_hot_labels_beside_numbered_columns():
    table = {"y": np.eye(2, dtype=int)[Y], "p_1": A[:, 1], "p_0": A[:, 0]}
    with pytest.raises(QuestionError, match="the labels are a list") as question:
        score(table)
    found = [score(table, **way.options).cross_entropy for way in question.value.choices]
    assert found == [loss(A[:, ::-1]), loss(A)]
    first, second = {"p_0": A[:, 0], "p_1": A[:, 1]}, {"q_1": B[:, 1], "q_0": B[:, 0]}
    assert both(score(first, labels=table["y"], against=second)) == (loss(A), loss(B))
    result = score(first, labels=np.take(NAMES, Y), classes=NAMES, against=second)
    assert both(result) == (loss(A), loss(B))


def test_an_index_of_several_levels():
    index = pd.MultiIndex.from_product([range(6), range(10)])
    predictions = pd.DataFrame({"prob": A[:, 1]}, index).iloc[SHUFFLE]
    assert score(predictions, labels=pd.Series(Y, index)).cross_entropy == loss(A)


def test_weights_in_another_order_than_the_only_other_index():
    labels, weights = pd.Series(Y), pd.Series(WEIGHTS).iloc[SHUFFLE]
    with pytest.raises(ValueError, match="index in different orders"):
        score(A, labels=labels, weight=weights)
    with pytest.raises(ValueError, match="index in different orders"):
        score({"y": labels, "probs": A}, weight=weights)


def test_another_model_gets_the_weights_of_the_first_ones_table():
    expected = loss(A, WEIGHTS), loss(B, WEIGHTS)
    assert both(score(A, labels=Y, weight=WEIGHTS, against=B)) == expected
    ids = np.arange(ROWS)
    first = pd.DataFrame({"id": ids, "prob": A[:, 1], "w": WEIGHTS}).iloc[SHUFFLE]
    second = pd.DataFrame({"id": ids, "prob": B[:, 1]})[::-1]
    assert both(score(first, labels={"id": ids, "y": Y}, weight="w", against=second)) == expected


def test_an_index_numbers_the_other_rows_only_if_those_have_none(tmp_path):
    pd.DataFrame({"prob": A[:, 1]}).iloc[SHUFFLE].to_csv(first := tmp_path / "p.csv")
    assert both(score(first, labels=Y, against=B, on="column1")) == (loss(A), loss(B))
    pd.DataFrame({"y": Y}).iloc[SHUFFLE[::-1]].to_parquet(labels := tmp_path / "y.parquet")
    assert score(first, labels=labels).cross_entropy == loss(A)
    with pytest.raises(ValueError, match="has no column 'column1'"):
        score(first, labels=labels, on="column1")


def test_a_list_that_is_sorted_as_the_scores_are_has_their_names(tmp_path):
    names, scores = ranked(A)
    table = {"y": np.take(NAMES, Y), "labels": names, "scores": scores}
    path = write_lines(tmp_path / "p.jsonl", table | {"logits": np.log(scores).tolist()})
    assert score(path, label="y", prob="logits", logits=True).cross_entropy == loss(A)


def test_names_that_never_vary_serve_every_list(tmp_path):
    table = {"y": np.take(NAMES, Y), "scores": A.tolist(), "probs": B.tolist()}
    for names in {"labels": [NAMES] * ROWS}, {"meta": [{"classes": NAMES, "model": "x"}] * ROWS}:
        path = write_lines(tmp_path / "p.jsonl", table | names)
        assert both(score(path, label="y", prob="scores", against="probs")) == (loss(A), loss(B))


def test_a_series_of_weights_beside_labels_that_are_joined():
    predictions = {"id": np.arange(ROWS), "prob": A[:, 1]}
    labels = pd.DataFrame({"id": np.arange(ROWS), "y": Y, "w": WEIGHTS}).iloc[SHUFFLE]
    with pytest.raises(ValueError, match="has the labels' index"):
        score(predictions, labels=labels, weight=labels["w"])
    for weight in "w", labels["w"].sort_index():
        assert score(predictions, labels=labels, weight=weight).cross_entropy == loss(A, WEIGHTS)


def test_an_array_of_weights_is_not_paired_with_partitions_unasked(tmp_path):
    frame = pd.DataFrame({"y": Y, "prob": A[:, 1], "fold": np.arange(ROWS) // 30})
    frame.to_parquet(tmp_path / "p", partition_cols=["fold"])
    with pytest.raises(QuestionError, match="may be in another order"):
        score(tmp_path / "p", weight=WEIGHTS)
    assert score(tmp_path / "p", weight=WEIGHTS, in_order=True).cross_entropy == loss(A, WEIGHTS)

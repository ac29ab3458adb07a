"""Several files as one table, and tables with a row for each id and class."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import log_loss

from crossent.evaluate import score

ROWS, CLASSES = 2400, ["cat", "dog", "fox"]
RANDOM = np.random.default_rng(0)
P = RANDOM.dirichlet(np.ones(3), ROWS)
FRAME = pd.DataFrame(P, columns=CLASSES).assign(
    id=RANDOM.permutation(ROWS), label=RANDOM.choice(CLASSES, ROWS), fold=np.arange(ROWS) // 800
)
LOSS = pytest.approx(log_loss(FRAME["label"], P))
LONG = FRAME.melt(["id", "label", "fold"], var_name="kind", value_name="prob")


def fold(index):
    return FRAME[FRAME["fold"] == index]


def test_files_of_different_formats_and_orders(tmp_path):
    fold(0).to_csv(tmp_path / "a.csv", index=False)
    fold(1).iloc[:, ::-1].rename(columns=str.upper).to_parquet(tmp_path / "b.parquet")
    fold(2).to_json(tmp_path / "c.jsonl", orient="records", lines=True, double_precision=15)
    fold(3).to_csv(tmp_path / "without_rows.csv", index=False)
    (tmp_path / "_SUCCESS").touch()
    for given in tmp_path, sorted(tmp_path.glob("*.*")):
        result = score(given, by="file")
        assert (result.cross_entropy, [group.rows for group in result.groups]) == (LOSS, [800] * 3)
    predictions = FRAME[["id", *CLASSES]].sort_values("id")
    assert score(predictions, labels=tmp_path).cross_entropy == LOSS


def test_partitions_are_columns(tmp_path):
    FRAME.assign(site="a/b").to_parquet(tmp_path / "p", partition_cols=["site", "label"])
    result = score(tmp_path / "p", by="site")
    assert (result.cross_entropy, [group.name for group in result.groups]) == (LOSS, ["a/b"])


def test_files_of_arrays_keep_their_classes(tmp_path):
    for index in range(3):
        arrays = {"probs": fold(index)[CLASSES[::-1]], "y": fold(index)["label"].to_numpy(str)}
        np.savez(tmp_path / f"{index}.npz", **arrays, classes=CLASSES[::-1])
    assert score(tmp_path).cross_entropy == LOSS
    np.savez(tmp_path / "2.npz", **arrays, classes=CLASSES)
    with pytest.raises(ValueError, match="list different classes"):
        score(tmp_path)


def test_a_fault_is_named_by_its_own_file_and_row(tmp_path):
    for index in range(3):
        fold(index).assign(cat=FRAME["cat"].drop(806)).to_csv(tmp_path / f"{index}.csv")
    with pytest.raises(ValueError, match=r"1\.csv, row 7: 'cat' is empty"):
        score(tmp_path)
    (tmp_path / "notes.txt").write_text("Best run\nso far\n")
    with pytest.raises(ValueError, match=r"notes\.txt has the columns"):
        score(tmp_path)


LONG_TABLES = {
    "melted": (LONG, {}),
    "shuffled": (LONG.sample(frac=1, random_state=0), {}),
    "chosen": (LONG.assign(chosen=LONG["kind"] == LONG["label"]).drop(columns="label"), {}),
    "logits": (LONG.assign(prob=np.log(LONG["prob"]) + LONG["id"]), {"logits": True}),
    "labels apart": (LONG.drop(columns="label"), {"labels": FRAME[["id", "label"]][::-1]}),
    "id of two columns": (LONG.assign(id=LONG.index % 800), {"on": "id,fold"}),
}


@pytest.mark.parametrize("name", LONG_TABLES)
def test_long_tables(name):
    table, options = LONG_TABLES[name]
    result = score(table, class_column="kind", by="fold", **options)
    assert (result.cross_entropy, [group.rows for group in result.groups]) == (LOSS, [800] * 3)


def test_long_table_of_two_classes_is_asked_about_however_late_its_ids_repeat():
    wide = FRAME[["id"]].assign(label=(FRAME["label"] == "cat") * 1, p0=1 - P[:, 0], p1=P[:, 0])
    with pytest.raises(ValueError, match="Pass class_column='variable' if"):
        score(wide.melt(["id", "label"], value_name="prob"))


def test_two_models_in_a_long_table():
    table = LONG.assign(old=special.softmax(2 * P, axis=1).T.ravel())
    expected = pytest.approx(log_loss(FRAME["label"], special.softmax(2 * P, axis=1)))
    other = table.drop(columns="prob").rename(columns={"old": "prob"})[::-1]
    result = score(table, class_column="kind", prob="prob", against_each=["old", other])
    assert [comparison.cross_entropy for comparison in result.comparisons] == [expected] * 2


def test_class_without_a_row_has_probability_0():
    table = {"id": [1, 1, 2, 2], "mode": list("abac"), "logit": [0.5] * 3 + [0.5 + np.log(3)]}
    result = score(table | {"chosen": [1, 0, 0, 1]}, class_column="mode", logits=True)
    assert result.cross_entropy == pytest.approx(-np.log([0.5, 0.75]).mean())
    assert "2 pairs" in result.notes[0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.concat([LONG, LONG[4:5]]), "row 7201 has the same id and kind as .*row 5"),
        (LONG.drop(columns="id"), "no column of ids. Pass on="),
        (LONG.assign(kind=LONG["kind"].drop(9)), "row 10: 'kind' is empty"),
        (LONG.assign(kind=LONG.index), "ids share few of the 7,200 classes"),
        (LONG.drop(index=3), "row 2403: .* sum to 0"),
    ],
)
def test_long_tables_that_are_refused(table, message):
    with pytest.raises(ValueError, match=message):
        score(table, class_column="kind")

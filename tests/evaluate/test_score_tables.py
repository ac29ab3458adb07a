"""Several files as one table, and tables with a row for each id and class."""

import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from scipy import special
from sklearn.metrics import log_loss

from crossent.cli import main
from crossent.evaluate import score
from crossent.evaluate.questions import QuestionError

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


def test_a_file_of_one_row_is_not_taken_for_a_header(tmp_path):
    (tmp_path / "0.csv").write_text("dog,0.0,1.0\n")
    (tmp_path / "1.csv").write_text("cat,0.9,0.1\ndog,0.2,0.8\n")
    (tmp_path / "2.csv").touch()
    result = score(tmp_path, label="column1", classes=["cat", "dog"])
    assert (result.rows, result.cross_entropy) == (3, pytest.approx(-np.log(0.9 * 0.8) / 3))
    (tmp_path / "1.csv").write_text("y,cat,dog\ncat,0.9,0.1\ndog,0.2,0.8\n")
    with pytest.raises(ValueError, match=r"1\.csv has the columns"):
        score(tmp_path)


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
def test_a_slice_does_not_take_the_ids_of_the_whole_frame(tmp_path, write):
    frame = FRAME.drop(columns="id").set_axis(pd.RangeIndex(ROWS, name="id"))
    whole = pa.Table.from_pandas(frame[CLASSES])
    write(whole[800:], tmp_path / "slice")
    with pytest.raises(ValueError, match="share no id"):
        score(tmp_path / "slice", labels=frame["label"].reset_index(), subset=True)
    write(pa.concat_tables([pa.Table.from_pandas(frame)] * 2), tmp_path / "twice")
    assert score(tmp_path / "twice").cross_entropy == LOSS


def test_an_index_of_every_other_row_is_an_id(tmp_path):
    FRAME[CLASSES][::2].to_parquet(tmp_path / "p")
    result = score(tmp_path / "p", labels=FRAME["label"].reset_index(), on="index", subset=True)
    assert result.cross_entropy == pytest.approx(log_loss(FRAME["label"][::2], P[::2]))


@pytest.mark.parametrize("is_predictions_sorted", [True, False])
def test_a_sorted_frame_is_not_paired_by_position(tmp_path, is_predictions_sorted):
    frames = [FRAME.sort_values("cat"), FRAME][:: 1 if is_predictions_sorted else -1]
    frames[0][CLASSES].to_parquet(tmp_path / "p")
    frames[1][["label"]].to_parquet(tmp_path / "y")
    with pytest.raises(QuestionError, match="is shuffled in one") as question:
        score(tmp_path / "p", labels=tmp_path / "y")
    joined, in_order = (
        score(tmp_path / "p", labels=tmp_path / "y", **way.options).cross_entropy
        for way in question.value.choices
    )
    assert joined == LOSS
    assert in_order == pytest.approx(log_loss(frames[1]["label"], frames[0][CLASSES]))


@pytest.mark.parametrize("id_type", [pa.uuid(), pa.binary(16)])
def test_ids_of_raw_bytes(tmp_path, id_type):
    ids = pa.array([uuid.UUID(int=2**127 + row).bytes for row in range(ROWS)], id_type)
    table = pa.Table.from_pandas(FRAME.drop(columns="id")).append_column("id", ids)
    parquet.write_table(table.select(["id", *CLASSES]), tmp_path / "p")
    parquet.write_table(table.select(["id", "label"]).take(FRAME["id"].tolist()), tmp_path / "y")
    arguments = [tmp_path / "p", "--labels", tmp_path / "y", "--losses", tmp_path / "l.csv"]
    with pytest.raises(SystemExit, match="0"):
        main(["score", *map(str, arguments)])
    written = pd.read_csv(tmp_path / "l.csv")
    assert (written["loss"].mean(), written["id"].nunique()) == (LOSS, ROWS)


def test_files_of_one_line_that_are_no_rows(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME[:0].to_csv(tmp_path / "b.csv", index=False, sep=" ")
    FRAME[:0].drop(columns="fold").to_csv(tmp_path / "c.csv", index=False)
    (tmp_path / "done.txt").write_text("done\n")
    (tmp_path / "README.md").write_text("# Predictions\nof May\n")
    assert score(tmp_path).cross_entropy == LOSS

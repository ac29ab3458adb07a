"""What Python callers pass, and the formats that hold arrays or data frames."""

import bz2
import json
import lzma
import math
import zipfile

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from scipy import special
from sklearn.metrics import log_loss

from crossent.evaluate import score

P = np.array([[0.1, 0.9], [0.8, 0.2], [0.7, 0.3], [0.4, 0.6]])
Y = [1, 0, 0, 1]
LOSS = pytest.approx(-math.log(0.9 * 0.8 * 0.7 * 0.6) / 4)
FRAME = pd.DataFrame({"id": [7, 5, 9, 8], "label": Y, "prob": P[:, 1]})
BY_ID = FRAME.set_index("id")
# Exact in bfloat16.
LOGITS = np.array([[0.5, 2], [1, -1.5], [0.25, 0], [-3, -2]], np.float32)
LOGITS_LOSS = pytest.approx(log_loss(Y, special.softmax(LOGITS.astype(float), axis=1)))

CALLS = {
    "id index": lambda: score(BY_ID[["prob"]], labels=BY_ID[["label"]].sort_index()),
    "unnamed index": lambda: score(
        BY_ID["prob"].rename_axis(None), labels=BY_ID["label"].rename_axis(None).sort_index()
    ),
    "labels Series": lambda: score(P, labels=pd.Series(Y)),
    "labels from a split": lambda: score(P, labels=pd.Series(Y, index=[41, 3, 17, 8])),
    "categorical labels": lambda: score(P, labels=pd.Series(Y, dtype="category")),
    "predictions Series": lambda: score(BY_ID["prob"], labels=Y),
    "list column": lambda: score(pd.DataFrame({"label": Y, "probs": list(P)})),
    "integer column names": lambda: score(pd.DataFrame(P).assign(label=Y), prob=[0, 1]),
    "scalar ignore": lambda: score(P, labels=Y, ignore=-100),
    "records": lambda: score(FRAME.to_dict("records")),
}


@pytest.mark.parametrize("call", CALLS)
def test_calls(call):
    assert CALLS[call]().cross_entropy == LOSS


@pytest.mark.parametrize(
    "logits",
    [
        torch.tensor(LOGITS, requires_grad=True),
        torch.tensor(LOGITS).bfloat16(),
        list(torch.tensor(LOGITS).half()),
        LOGITS.astype(ml_dtypes.bfloat16),
    ],
)
def test_tensors(logits):
    assert score(logits, labels=torch.tensor(Y), logits=True).cross_entropy == LOGITS_LOSS


@pytest.mark.parametrize("outputs", [LOGITS, (LOGITS, np.ones((4, 3, 8)))])
def test_output_of_a_trainer(outputs):
    from transformers.trainer_utils import PredictionOutput

    output = PredictionOutput(outputs, np.array(Y), {"test_loss": 1.0})
    assert score(output, logits=True).cross_entropy == LOGITS_LOSS


def test_safetensors(tmp_path):
    arrays = {"logits": LOGITS.astype(ml_dtypes.bfloat16), "labels": np.array(Y)}
    safetensors.numpy.save_file(arrays, tmp_path / "p.safetensors")
    assert score(tmp_path / "p.safetensors", logits=True).cross_entropy == LOGITS_LOSS


def test_files_of_tensors(tmp_path):
    tensors = {"logits": torch.tensor(LOGITS).bfloat16(), "labels": torch.tensor(Y)}
    torch.save(tensors, tmp_path / "p.pt")
    assert score(tmp_path / "p.pt", logits=True).cross_entropy == LOGITS_LOSS
    torch.save({"logits": FRAME}, tmp_path / "p.pt")
    with pytest.raises(ValueError, match="more than tensors"):
        score(tmp_path / "p.pt")


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 7), (2, 3, 3, 3)])
def test_channels_first(shape):
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(shape, generator=random, dtype=torch.float64)
    labels = torch.randint(3, logits[:, 0].shape, generator=random)
    expected = pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())
    assert score(logits.softmax(1), labels=labels).cross_entropy == expected
    assert score(logits, labels=labels, logits=True, class_axis=1).cross_entropy == expected
    if shape[-1] == 3:
        with pytest.raises(ValueError, match="class_axis=1"):
            score(logits, labels=labels, logits=True)
    else:
        assert score(logits, labels=labels, logits=True).cross_entropy == expected


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_json_layouts_of_pandas(tmp_path, orient):
    FRAME.to_json(tmp_path / "p.json", orient=orient)
    assert score(tmp_path / "p.json").cross_entropy == LOSS


def test_json_object_of_lists(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps({"labels": Y, "probs": P.tolist()}, indent=2))
    assert score(tmp_path / "p.json").cross_entropy == LOSS


@pytest.mark.parametrize("writer", ["to_parquet", "to_feather", "to_csv"])
def test_saved_index_pairs_the_rows(tmp_path, writer):
    frame = FRAME.set_axis(pd.RangeIndex(10, 14, name="case_id")).drop(columns="id")
    getattr(frame[["prob"]], writer)(tmp_path / "p")
    getattr(frame[["label"]].iloc[[1, 0, 3, 2]], writer)(tmp_path / "y")
    result = score(tmp_path / "p", labels=tmp_path / "y")
    assert (result.cross_entropy, result.joined_on) == (LOSS, "case_id")


def test_workbook(tmp_path):
    with pd.ExcelWriter(tmp_path / "p.xlsx") as book:
        FRAME.to_excel(book, sheet_name="test", startrow=2, startcol=1, index=False)
        book.sheets["test"]["A1"] = "Model 3"
        FRAME.assign(prob=0.5).to_excel(book, sheet_name="coin")
    with pytest.raises(ValueError, match="sheet='test'; or sheet='coin'"):
        score(tmp_path / "p.xlsx")
    assert score(tmp_path / "p.xlsx", sheet="test").cross_entropy == LOSS
    assert score(tmp_path / "p.xlsx", sheet="coin").cross_entropy == pytest.approx(math.log(2))


def test_packed_tables(tmp_path):
    text = FRAME.to_csv().encode()
    (tmp_path / "p.bz2").write_bytes(bz2.compress(text))
    (tmp_path / "p.xz").write_bytes(lzma.compress(text))
    with zipfile.ZipFile(tmp_path / "p.zip", "w") as archive:
        archive.writestr("run/p.csv", text)
        archive.writestr("__MACOSX/run/._p.csv", b"\0")
    for path in tmp_path.iterdir():
        assert score(path).cross_entropy == LOSS
    with zipfile.ZipFile(tmp_path / "p.zip", "a") as archive:
        archive.writestr("other.csv", text)
    with pytest.raises(ValueError, match="holds 2 files"):
        score(tmp_path / "p.zip")

"""Files as people save them give the clean file's result, or a message that names the cause."""

import gzip
import json
import math
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss

from crossent.evaluate import score
from crossent.evaluate.tables import chunks

CLEAN = "label,dog,cat,fox\ncat,0.2,0.7,0.1\ndog,0.5,0.25,0.25\nfox,0.1,0.6,0.3\ndog,0.8,0.1,0.1\n"
HEADER, *ROWS = CLEAN.splitlines()
P = np.array([[0.2, 0.7, 0.1], [0.5, 0.25, 0.25], [0.1, 0.6, 0.3], [0.8, 0.1, 0.1]])
NAMES, INDICES = ["cat", "dog", "fox", "dog"], [1, 0, 2, 0]
LOSS = -math.log(0.7 * 0.5 * 0.3 * 0.8) / 4
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def lines(*parts):
    return "\n".join(parts) + "\n"


def assert_clean(result):
    assert (result.rows, result.accuracy) == (4, 0.75)
    assert result.cross_entropy == pytest.approx(LOSS, rel=1e-7)


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "blanks": CLEAN.replace(",", "   "),
    "blanks and comments": lines(
        f"# Run 3\n#\n# {HEADER}\n# {ROWS[0]}", *ROWS[:2], f"# {ROWS[0]}", *ROWS[2:], "# The end"
    ).replace(",", " "),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": CLEAN.replace("0.7", '"0,7"'),
    "separator hint": "sep=;\n" + EUROPEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.strip(),
    "empty rows": lines("", HEADER, "", ROWS[0], ",,,", "  ", " , ,,", *ROWS[1:], ",", ""),
    "title": "Model 3, final\n\n" + CLEAN,
    "padded title": "Results,,,\n,,,\n" + CLEAN,
    "title of two lines": '"Results\nof May"\n' + CLEAN,
    "all of it": "\ufeff" + ("Modell 3, Mai\n\n" + EUROPEAN + ";;;\n").replace("\n", "\r\n"),
    "unnamed index": lines("," + HEADER, *(f"{i},{row}" for i, row in enumerate(ROWS))),
    "row names of R": lines(HEADER, *(f'"{i + 1}",{row}' for i, row in enumerate(ROWS))),
    "spaces": CLEAN.replace(",", " , "),
    "trailing separators": lines(HEADER, *(row + "," for row in ROWS)),
    "letter case": lines(HEADER.upper(), ROWS[0].title(), *ROWS[1:]),
    "percentages": CLEAN.replace("0.7", "70%").replace("0.25", "25 %"),
    "text": lines(HEADER + ",text", ROWS[0] + ',"a;b,\n""c"""', *(r + ",#;" for r in ROWS[1:])),
    "short rows": lines(HEADER + ",note", ROWS[0] + ",odd", *ROWS[1:]),
    "numbered classes": CLEAN.replace("dog", "10").replace("cat", "2").replace("fox", "1"),
    "fractional classes": CLEAN.replace("dog", "1.5").replace("cat", "0.5").replace("fox", "1"),
    "accents": lines(HEADER, *ROWS).replace("cat", "caf\xe9", 1).replace("cat", "cafe\u0301"),
}


@pytest.mark.parametrize("kind", SAVED)
def test_csv_as_people_save_it(tmp_path, kind):
    (tmp_path / "p.csv").write_bytes(SAVED[kind].encode())
    assert_clean(score(tmp_path / "p.csv"))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_named(tmp_path, encoding):
    (tmp_path / "p.csv").write_bytes(CLEAN.replace("cat", "caf\xe9").encode(encoding))
    with pytest.raises(ValueError, match="encoding="):
        score(tmp_path / "p.csv")
    assert_clean(score(tmp_path / "p.csv", encoding=encoding))


def test_gzip(tmp_path):
    (tmp_path / "p.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert_clean(score(tmp_path / "p.csv.gz"))
    (tmp_path / "p.csv.gz").write_bytes(gzip.compress(CLEAN.encode())[:-12])
    with pytest.raises(ValueError, match="cannot be read"):
        score(tmp_path / "p.csv.gz")


def records(shape):
    for name, index, row in zip(NAMES, INDICES, P.tolist(), strict=True):
        named = dict(zip(["dog", "cat", "fox"], row, strict=True))
        yield {
            "columns": {"label": name, **named},
            "list": {"gold": index, "tokens": [1, 2], "probs": row},
            "struct": {"probs": named, "label": name},
        }[shape]


@pytest.mark.parametrize("shape", ["columns", "list", "struct"])
def test_json_and_parquet(tmp_path, shape):
    rows = list(records(shape))
    text = "\n".join(map(json.dumps, rows))
    for content in text, "\ufeff" + text.replace("\n", "\r\n\r\n") + "\r\n", json.dumps(rows):
        (tmp_path / "p.jsonl").write_bytes(content.encode())
        assert_clean(score(tmp_path / "p.jsonl"))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "p.parquet")
    assert_clean(score(tmp_path / "p.parquet"))


@pytest.mark.parametrize(
    "cells",
    [
        P.tolist(),
        list(P),
        [list(map(str, row)) for row in P],
        list(map(tuple, P.tolist())),
        list(map(list, P)),
        list(map(repr, P)),
        [f"tensor({row}, device='cuda:0')" for row in P.tolist()],
        [dict(enumerate(row)) for row in P.tolist()],
    ],
)
def test_lists_in_csv_cells(tmp_path, cells):
    pd.DataFrame({"probs": cells, "y": INDICES}).to_csv(tmp_path / "p.csv")
    assert_clean(score(tmp_path / "p.csv"))


@pytest.mark.parametrize("write", [json.dumps, lambda row: str(dict(reversed(row.items())))])
def test_objects_in_csv_cells(tmp_path, write):
    classes = ["d\xf6g", "cat (wild), big", "fox's"]
    rows = [
        dict(zip(np.roll(classes, i).tolist(), np.roll(p, i), strict=True)) for i, p in enumerate(P)
    ]
    frame = pd.DataFrame({"probs": map(write, rows), "y": [classes[i] for i in INDICES]})
    frame.to_csv(tmp_path / "p.csv")
    assert_clean(score(tmp_path / "p.csv"))


def test_classes_that_differ_only_in_case(tmp_path):
    frame = pd.DataFrame(P, columns=["a", "A", "b"]).assign(label=["A", "a", "b", "a"])
    frame.to_csv(tmp_path / "p.csv")
    frame.to_parquet(tmp_path / "p.parquet")
    assert_clean(score(tmp_path / "p.csv"))
    assert_clean(score(tmp_path / "p.parquet"))


@pytest.mark.parametrize("dtype", ["<f8", ">f8"])
@pytest.mark.parametrize(
    "labels", [INDICES, np.float32(INDICES), np.c_[INDICES], np.eye(3, dtype=int)[INDICES]]
)
def test_npy(tmp_path, dtype, labels):
    np.save(tmp_path / "p.npy", np.asfortranarray(np.log(P) + 5).astype(dtype))
    np.save(tmp_path / "y.npy", labels)
    assert_clean(score(tmp_path / "p.npy", labels=tmp_path / "y.npy", logits=True))


def test_npz_and_data_frame(tmp_path):
    np.savez(tmp_path / "p.npz", images=np.ones((4, 2, 2)), probs=P, labels=NAMES, epoch=3)
    assert_clean(score(tmp_path / "p.npz", classes=["dog", "cat", "fox"]))
    assert_clean(score(pd.DataFrame(records("columns"))))


def test_sequences_with_padding():
    logits = np.full((2, 3, 3), np.nan)
    logits[:, :2] = np.log(P).reshape(2, 2, 3)
    labels = np.array([[1, 0, -100], [2, 0, -100]])
    result = score(logits, labels=labels, logits=True, ignore=[-100])
    assert_clean(result)
    assert (result.ignored_rows, result.worst[0].row) == (2, 4)
    with pytest.raises(ValueError, match=r"row 3.*ignore=\['-100'\]"):
        score(logits, labels=labels, logits=True)


@pytest.mark.parametrize("separator", [" ", ","])
@pytest.mark.parametrize("number", ["%.18e", "%g"])
def test_files_without_headers(tmp_path, separator, number):
    np.savetxt(tmp_path / "p.txt", P, number, separator)
    np.savetxt(tmp_path / "y.txt", INDICES, number)
    assert_clean(score(tmp_path / "p.txt", labels=tmp_path / "y.txt"))


def test_header_of_numbers(tmp_path):
    pd.DataFrame(P).to_csv(tmp_path / "p.csv", index=False)
    pd.Series(INDICES).to_csv(tmp_path / "y.csv")
    assert_clean(score(tmp_path / "p.csv", labels=tmp_path / "y.csv"))
    pd.Series(INDICES, name="species").to_csv(tmp_path / "y.csv", index=False)
    assert_clean(score(tmp_path / "p.csv", labels=tmp_path / "y.csv"))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([Trap()]))
    np.savez(tmp_path / "b.npz", probs=np.array([Trap()]))
    for name in "c.npy", "d.pkl":
        (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"[Pp]ickle"):
            score(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "", "is empty"),
        ("p.csv", HEADER, "has no rows"),
        (
            "p.csv",
            CLEAN + "cat,0.2,0.7,0.1,9\n" + ROWS[0],
            "row 5: it has more cells than the 4 columns",
        ),
        ("p.csv", CLEAN + "cat,0.2\n", "row 5: 'cat' is empty"),
        ("p.csv", CLEAN + "#cat,0.2,0.7,0.1\n", "row 5: the label '#cat'"),
        ("p.csv", lines(HEADER + ",t", ROWS[0] + ',"open', ROWS[1] + ",x"), "line 2: a quote"),
        ("p.csv", CLEAN.replace("fox", "cat", 1), "2 columns named 'cat'"),
        ("p.jsonl", '{"y": 0, "p": [0.5, 0.5]}\n{"y": 0, "p": [1]}\n', "row 2.*list of 2"),
        ("p.jsonl", '{"y": 0, "p": [0.5, 0.5]}\n{"y": 0}\n', "row 2: 'p' is empty"),
        ("p.jsonl", '{"y": 0, "p": [0.5, 0.5]}\n{"y": 0, "p\n', "cannot be read.*JSON"),
        ("p.jsonl", '{"y": 0, "p": 0.5}\n{"y": 0, "p": 0.5,}\n', "p.jsonl.*cannot be read"),
        ("p.jsonl", 'null\n{"y": 0, "p": 0.5}\n', "row 1: .* is empty"),
        ("p.jsonl", '{"y": 0, "p": 0.5}\nnull\n', "row 2: .* is empty"),
        ("p.json", '[{"y": 0, "p": 0.5} {"y": 0, "p": 0.5}]', "cannot be read: Expecting ','"),
        ("p.json", '[{"y": 0, "p": 0.5}, {"y": 0, "p": 0.5}', "cannot be read"),
        ("p.json", '[{"y": 0, "p": 0.5}] [', "cannot be read: Extra data"),
        ("p.parquet", "PAR1 and no more", "cannot be read"),
        ("p.npy", "", "cannot be read"),
        ("p.xlsx", "", "cannot be read"),
    ],
)
def test_damaged_files(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        score(tmp_path / name)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_names_stay_text(tmp_path, suffix):
    classes = ["it's", 'a"); DROP TABLE x; --', "{c0}\\ $1 ?"]
    frame = pd.DataFrame(P, columns=classes).assign(label=[classes[i] for i in INDICES])
    folder = tmp_path / "label=fox"
    folder.mkdir()
    # The second name is what the first would match as a pattern.
    for name, rows in (f"o'[ab]*.{suffix}", frame), (f"o'a.{suffix}", frame[:2]):
        if suffix == "jsonl":
            rows.to_json(folder / name, orient="records", lines=True)
        else:
            getattr(rows, f"to_{suffix}")(folder / name)
    assert_clean(score(folder / f"o'[ab]*.{suffix}"))


def test_long_sorted_file_with_late_trouble(tmp_path):
    """Many batches, classes that the first rows lack, and a line that Arrow refuses far down."""
    random = np.random.default_rng(0)
    p = random.dirichlet(np.ones(3), 400_000)
    labels = np.sort(random.integers(0, 3, len(p)))
    frame = pd.DataFrame(np.log(p), columns=["a", "b", "c"])
    text = frame.assign(label=np.array(["a", "b", "c"])[labels]).to_csv(index=False)
    (tmp_path / "p.csv").write_text(text + "  \n")
    result = score(tmp_path / "p.csv", logits=True)
    assert result.rows == len(p)
    assert result.cross_entropy == pytest.approx(log_loss(labels, p), rel=1e-12)
    assert result.worst[0].row == 1 + p[np.arange(len(p)), labels].argmin()


def odd_row(random, label, p, note):
    """A row in one of the ways that take a chunk to a slower reader."""
    return random.choice(
        [
            f"\n \n,,\n{label},{p},{note}",
            f'{label},"{str(p).replace(".", ",")}",{note}',
            f'{label}, "{p}", "{note}"',
            f"{label},{p},{note},",
            f'{label},{p},"{note}\n"',
        ],
        p=[0.24] * 4 + [0.04],
    )


@pytest.mark.parametrize("seed", range(6))
def test_every_csv_reader_gives_the_same_rows(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(chunks, "_SMALLEST_CHUNK", 1)
    monkeypatch.setattr(chunks, "_LARGEST_CHUNK", 700)
    random = np.random.default_rng(seed)
    p = random.random(1500)
    labels, notes = (random.random(1500) < p).astype(int), random.choice(["x", "\xe9"], 1500)
    rows = [
        odd_row(random, *row) if random.random() < 0.02 else "{},{},{}".format(*row)
        for row in zip(labels, p, notes, strict=True)
    ]
    text = "\ufeff" * (seed % 2) + lines("T\xeftle", "", "label,prob,note", *rows)
    (tmp_path / "p.csv").write_text(text, "utf-8", newline=["\n", "\r\n", "\r"][seed % 3])
    result = score(tmp_path / "p.csv", by="note")
    assert result.cross_entropy == pytest.approx(log_loss(labels, p), rel=1e-12)
    assert [group.rows for group in result.groups] == [sum(notes == "x"), sum(notes != "x")]
    assert result.worst[0].row == 1 + abs(labels - p).argmax()


def test_json_values_that_change_their_type_far_down(tmp_path):
    rows = [{"label": 1, "prob": 0.25, "fold": 1}] * 3000
    rows += [{"label": "0", "prob": "0.25", "fold": "late"}, {"label": True, "prob": 1, "fold": 1}]
    expected = pytest.approx(-(3000 * math.log(0.25) + math.log(0.75)) / 3002)
    layouts = [lines(*(json.dumps(row, indent=indent) for row in rows)) for indent in (None, 1)]
    for text in *layouts, json.dumps(rows, indent=1):
        (tmp_path / "p.json").write_text(text)
        result = score(tmp_path / "p.json", by="fold")
        assert (result.cross_entropy, [g.rows for g in result.groups]) == (expected, [3001, 1])


def test_long_cells_leave_the_limit_of_the_csv_module_alone(tmp_path):
    (tmp_path / "p.csv").write_text(lines(HEADER + ",t", *(f"{r},{'x' * 2**18}" for r in ROWS)))
    program = """import csv
from crossent.evaluate import score
print(score("p.csv").rows, csv.field_size_limit())"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    assert output.split() == [b"4", b"131072"]


def test_needs_no_optional_package(tmp_path):
    (tmp_path / "p.csv").write_text(CLEAN)
    pq.write_table(pa.Table.from_pylist(list(records("list"))), tmp_path / "p.parquet")
    program = """import sys
sys.modules.update(dict.fromkeys(["pandas", "matplotlib", "torch", "sklearn"]))
from crossent.evaluate import score
print(score("p.csv").cross_entropy, score("p.parquet").cross_entropy)"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    assert list(map(float, output.split())) == pytest.approx([LOSS, LOSS])

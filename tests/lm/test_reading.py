"""Every way to store the same documents gives the same documents."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from crossent.evaluate import read_documents
from crossent.evaluate.language_model.reading import json_text
from crossent.evaluate.language_model.reading.files import read_records
from crossent.evaluate.language_model.reading.formats import ReadOptions

TEXTS = [
    " It costs 3.5 or 4,5; so what | then? ",
    'A "quoted" word,\nand a second line',
    "é\t床\u2028😀",
    "007",
    "",
    "text",
]
PLAIN = [{"id": f"d{index}", "text": text} for index, text in enumerate(TEXTS)]
CHAT = [{"role": "user", "content": " Hi"}, {"role": "assistant", "content": "It's me"}]
NO_FIELDS = dict.fromkeys(["text", "prompt", "completion", "choices", "answer", "messages"])
MIXED = [
    NO_FIELDS | record
    for record in (
        {"prompt": "Two\nlines", "completion": " a space"},
        {"prompt": "", "completion": "12"},
        {"prompt": "Pick", "choices": [" a, b", " it's"], "answer": 1},
        {"messages": CHAT},
        {"text": "plain"},
    )
]


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def written(write):
    def content(records):
        write(records, buffer := io.BytesIO())
        return buffer.getvalue()

    return content


def as_csv(records, **options):
    return pd.DataFrame(records).to_csv(index=False, **options).encode()


def zipped(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
        archive.writestr("__MACOSX/._" + name, "")
    return buffer.getvalue()


as_parquet = written(lambda records, file: parquet.write_table(pa.Table.from_pylist(records), file))
FORMS = {
    "d.jsonl.00": lines,
    "d.txt": lines,
    "d.jsonl.gz": lambda records: gzip.compress(lines(records)),
    "bz2": lambda records: bz2.compress(lines(records)),
    "xz": lambda records: lzma.compress(lines(records)),
    "zstd": lambda records: pa.compress(lines(records), "zstd", asbytes=True),
    "d.zip": lambda records: zipped("d.jsonl", lines(records)),
    "array": lambda records: json.dumps(records).encode(),
    "indented": lambda records: json.dumps(records, indent=1).encode("utf-8-sig"),
    "objects": lambda records: "".join(json.dumps(r, indent=1) for r in records).encode(),
    "d.csv": as_csv,
    "semicolons.csv": lambda records: b"\xef\xbb\xbf" + as_csv(records, sep=";"),
    "d.tsv": lambda records: as_csv(records, sep="\t", lineterminator="\r\n"),
    "d.csv.gz": lambda records: gzip.compress(as_csv(records, quoting=csv.QUOTE_ALL)),
    "csv.zip": lambda records: zipped("d.csv", as_csv(records)),
    "parquet": as_parquet,
    "parquet.gz": lambda records: gzip.compress(as_parquet(records)),
    "feather": written(lambda rows, file: feather.write_feather(pa.Table.from_pylist(rows), file)),
    "d.xlsx": written(lambda records, file: pd.DataFrame(records).to_excel(file, index=False)),
}


def contents(documents):
    return [each if isinstance(each, str) else vars(each) | {"place": ""} for each in documents]


@pytest.mark.parametrize("name", FORMS)
def test_formats_and_packings(name):
    Path(name).write_bytes(FORMS[name](PLAIN))
    records = list(read_records([name], ReadOptions()))
    assert [record.content for record in records] == TEXTS
    assert [record.fields for record in records] == [{"id": each["id"]} for each in PLAIN]
    Path(name).write_bytes(FORMS[name](MIXED))
    assert contents(read_documents(name)) == contents(read_documents(io.BytesIO(lines(MIXED))))


@pytest.mark.parametrize("name", ["d.txt", "d.jsonl.gz", "zstd", "d.zip", "array", "parquet"])
def test_from_a_pipe(name):
    assert read_documents(io.BytesIO(FORMS[name](PLAIN))) == TEXTS


@pytest.mark.parametrize("orient", ["columns", "split", "table", "index"])
def test_the_json_layouts_of_pandas(orient):
    pd.DataFrame(PLAIN).to_json("d.json", orient=orient)
    assert read_documents("d.json") == TEXTS


def test_a_csv_file_as_people_type_it():
    Path("d.csv").write_text('sep=;\nid; Text\n1; " a; b"\n  \n;\n2; c\n')
    assert [(r.line, r.content) for r in read_records(["d.csv"], ReadOptions())] == [
        (3, " a; b"),
        (6, "c"),
    ]


def test_a_csv_file_of_one_column_and_a_long_text():
    texts, limit = [*TEXTS, "a; 1.5 " * 30_000], csv.field_size_limit(1000)
    try:
        content = as_csv([{"Body": text} for text in texts])
        assert read_documents(io.BytesIO(content), field="body") == texts
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(limit)


@pytest.mark.parametrize(
    "text",
    [
        "id,text\n1,a\n2,b\n",
        '"Hello," she said.\n"Hi."\n',
        "[1] A note\n",
        "{a, b}\n",
        '["Yes"] no',
    ],
)
@pytest.mark.parametrize("name", ["a", "a.txt", "a.gz"])
def test_prose_is_never_a_table(name, text):
    Path(name).write_bytes(gzip.compress(text.encode()) if name == "a.gz" else text.encode())
    assert read_documents(name) == [text]


def test_format_text_forces_raw_text():
    Path("d.jsonl").write_bytes(lines(PLAIN))
    assert read_documents("d.jsonl", format="text") == [lines(PLAIN).decode()]


def test_an_array_is_read_across_chunks(monkeypatch):
    rng = random.Random(0)
    for chunk in (1, 2, 7, 50):
        monkeypatch.setattr(json_text, "_CHUNK", chunk)
        texts = ["".join(rng.choices('a"\\],\n😀', k=rng.randint(0, 40))) for _ in range(20)]
        content = json.dumps([{"text": t, "n": [1.5e-3, None]} for t in texts], indent=chunk % 2)
        records = list(read_records([io.BytesIO(content.encode())], ReadOptions()))
        assert [record.content for record in records] == texts
        assert [record.line for record in records] == list(range(2, 2 + 20 * 7, 7))


def test_folders_and_several_files():
    for name in ("data/b/1.jsonl", "data/a.txt", "data/.git/x", "data/README.md", "data/out.jsonl"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps({"text": name}) if "jsonl" in name else name)
    Path("last.txt").write_text("last.txt")
    records = list(
        read_records(["data", "last.txt"], ReadOptions(), results=[Path("data/out.jsonl")])
    )
    assert [record.content for record in records] == ["data/a.txt", "data/b/1.jsonl", "last.txt"]
    assert [Path(record.file).as_posix() for record in records] == [r.content for r in records]
    assert 0 < records[0].share < records[1].share < records[2].share == 1
    with pytest.raises(FileNotFoundError):
        read_records(["data", "absent.jsonl"], ReadOptions())
    with pytest.raises(ValueError, match="given twice"):
        read_records(["data", "data/a.txt"], ReadOptions())


def test_partitioned_parquet_with_an_empty_part():
    table = pa.table({"text": ["a", "b"], "lang": ["en", "fr"]})
    parquet.write_to_dataset(table, "data", partition_cols=["lang"])
    parquet.write_table(table[:0], "data/empty.parquet")
    Path("data/_SUCCESS").write_text("done")
    found = [
        (record.content, record.fields)
        for record in read_records(["data"], ReadOptions(), keep=["lang"])
    ]
    assert found == [("a", {"lang": "en"}), ("b", {"lang": "fr"})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", b"id,body\n1,a\n", r"line 2 has no field 'text'.*it has 'id', 'body'"),
        ("d", as_parquet([{"id": 1, "body": "a"}]), r"row 1 has no field 'text'.*'id', 'body'"),
        ("d.csv", b'id,text\n1,"a\nb"\n2,c, d\n', "line 4: it has more cells"),
        ("d.csv", b'text\n"a\n', "line 2: a quote is not closed"),
        ("d.csv", b"id,text\n1,a\n2", "line 3 has no field 'text'"),
        ("d.csv", b"text,text\na,b\n", "2 columns named 'text'"),
        ("d.csv", b"prompt,choices,answer\na,[' b' ' c'],0\n", "not a list"),
        ("d.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: the file ends inside"),
        ("d.json", b'[{"text": "a"},\n{"text": b}]', "line 2 is not JSON"),
        ("d.gz", gzip.compress(lines(PLAIN))[:-12], "cannot be read"),
        ("d", as_parquet(PLAIN)[:-12], "cannot be read"),
        ("d.jsonl", b'"a"\n"\xe9"\n', "line 2 cannot be decoded as utf-8"),
        ("xab", lines(PLAIN)[9:], "line 1 is not JSON"),
        ("d.tgz", gzip.compress(b"a.txt".ljust(512, b"\0")), "none of the formats"),
        ("d", b'"a"\n"b"\n', "may be JSON Lines of strings, or prose"),
        ("d", lines(PLAIN).decode().encode("utf-16-le"), "UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_documents(name)


@pytest.mark.parametrize("layout", ["columns", "split", "table", "index"])
@pytest.mark.parametrize(
    "records",
    [
        [{"prompt": "Pick", "choices": [" a", " b"], "answer": k} for k in (0, 1, 1)],
        [{"messages": CHAT}] * 3,
        [{"id": k, "text": "Hi", "lang": "en", "source": "web"} for k in (7, 8)],
    ],
    ids=["questions", "chats", "more columns than rows"],
)
def test_lists_of_one_length_in_the_layouts_of_pandas(tmp_path, layout, records):
    pd.DataFrame(records).to_json(tmp_path / "d.json", orient=layout)
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, records)))
    found, expected = (read_documents(tmp_path / name) for name in ("d.json", "d.jsonl"))
    assert list(map(without_place, found)) == list(map(without_place, expected))


def without_place(document):
    return document if isinstance(document, str) else vars(document) | {"place": None}


def test_the_copies_that_datasets_caches_are_no_documents(tmp_path):
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"size": len(row["text"])})
    assert list(tmp_path.glob("cache-*"))
    assert read_documents(tmp_path) == TEXTS


def test_a_sheet_is_known_by_its_columns(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "d.xlsx") as book:
        pd.DataFrame({"a": [1, 2], "b": [3, 4]}).to_excel(book, sheet_name="sizes", index=False)
        pd.DataFrame({"text": ["one", "two"]}).to_excel(book, sheet_name="kept", index=False)
    assert read_documents(path) == ["one", "two"]
    with pd.ExcelWriter(path, mode="a") as book:
        sums = {"prompt": ["1+1 =", "5/2 =", "2*2 ="], "completion": [" two", " 2.5", " 4"]}
        pd.DataFrame(sums).to_excel(book, sheet_name="sums", index=False)
    with pytest.raises(ValueError, match=r"sheet='kept'.*sheet='sums'"):
        read_documents(path)
    assert [each.completion for each in read_documents(path, sheet="sums")] == sums["completion"]


def test_an_answer_without_choices_stays_text(tmp_path):
    (path := tmp_path / "d.csv").write_text("question,answer\nSix times seven?,42\nBond?,007\n")
    assert read_documents(path, field="answer") == ["42", "007"]
    records = read_records([path], ReadOptions(field="question"), keep=["answer"])
    assert [record.fields["answer"] for record in records] == ["42", "007"]


def test_a_text_file_gets_the_field_of_its_folder(tmp_path):
    (tmp_path / "lang=en").mkdir()
    (tmp_path / "lang=en" / "a.txt").write_text("Hello")
    (record,) = read_records([tmp_path], ReadOptions(), keep=["lang"])
    assert (record.content, record.fields) == ("Hello", {"lang": "en"})


def test_a_sheet_with_unnamed_remarks_beside_its_texts(tmp_path):
    frame = pd.DataFrame({"text": ["one", "two", "three"], "": ["good", "bad", "fair"]})
    frame.to_excel(tmp_path / "d.xlsx", index=False)
    assert read_documents(tmp_path / "d.xlsx") == ["one", "two", "three"]

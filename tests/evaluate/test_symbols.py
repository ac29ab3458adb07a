import io
import json
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import mutual_info_score

from allocations import peak_bytes
from crossent.evaluate import column_entropy, count_entropy, file_entropy, symbols

SPLIT = {
    "byte": lambda text: text.encode(),
    "char": list,
    "word": str.split,
    "line": str.splitlines,
}


@pytest.mark.parametrize("by", SPLIT)
@pytest.mark.parametrize("chunk", [1, 2, 7, 2**20])
def test_counts_do_not_depend_on_where_chunks_end(monkeypatch, by, chunk):
    monkeypatch.setattr(symbols, "_CHUNK_BYTES", chunk)
    pieces = ["a", "bb", "\xe9", "\u7ea2", "\U0001f642", " ", "\t", "\n", "\r\n", "\r"]
    text = "".join(np.random.default_rng(chunk).choice(pieces, 301))
    counts = Counter(SPLIT[by](text))
    result = file_entropy(io.BytesIO(text.encode()), by, top=1000, base=2)
    assert {item.symbol: item.count for item in result.least_informative} == counts
    assert (result.symbols, result.distinct) == (counts.total(), len(counts))
    assert result.entropy == pytest.approx(stats.entropy(list(counts.values()), base=2))


def test_counts():
    result = count_entropy([3, 2, 0, 2, 1], top=1, base=2)
    assert (round(result.entropy, 6), result.maximum, result.symbols) == (1.905639, 2, 8)
    assert result.least_informative == [
        symbols.Symbol(0, 3, 0.375, pytest.approx(math.log2(8 / 3)))
    ]
    assert result.most_informative == [symbols.Symbol(4, 1, 0.125, pytest.approx(3))]


def test_a_series_names_its_symbols():
    result = count_entropy(pd.Series(list("abbb")).value_counts())
    assert [(item.symbol, item.count) for item in result.least_informative] == [("b", 3), ("a", 1)]


@pytest.mark.parametrize("counts", [[0, 0], [1, -1], [1, math.nan], [math.inf]])
def test_bad_counts(counts):
    with pytest.raises(ValueError, match="count"):
        count_entropy(counts)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030"])
def test_encodings_and_byte_order_marks(encoding):
    stream = io.BytesIO("\u7ea2\u697c".encode(encoding))
    result = file_entropy(stream, "char", encoding=encoding.removesuffix("-sig"), base=2)
    assert (result.symbols, result.entropy) == (2, pytest.approx(1))


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b"caf\xe9 au lait", "utf-8", "cannot be decoded as utf-8.*encoding="),
        (b"cut short \xe7\xba", "utf-8", "cannot be decoded"),
        (b"abc", "hex", "not a text encoding"),
        (b" \n", "utf-8", "no words"),
    ],
)
def test_bad_text(data, encoding, message):
    with pytest.raises(ValueError, match=message):
        file_entropy(io.BytesIO(data), "word", encoding=encoding)


def test_entropy_between_columns():
    random = np.random.default_rng(0)
    x, z = random.integers(0, 50, (2, 150_000))  # several blocks
    table = {"x": x, "y": (x + random.poisson(2, len(x))) % 7, "z": z}
    result = column_entropy(table, "y", given="x")
    assert result.mutual_information == pytest.approx(mutual_info_score(x, table["y"]))
    joint = stats.entropy(list(Counter(zip(*table.values(), strict=True)).values()))
    assert column_entropy(table, ["x", "y", "z"]).entropy == pytest.approx(joint)
    known = stats.entropy(np.bincount(50 * x + z))
    result = column_entropy(table, "y", given=["x", "z"])
    assert result.conditional_entropy == pytest.approx(joint - known)
    assert column_entropy(table, "x", given="x").conditional_entropy == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_empty_cells_of_a_table_of_one_column(tmp_path, encoding):
    (tmp_path / "pets.csv").write_text('pet\ncat\n""\n\n  \ndog\n""\n', encoding)
    result = column_entropy(tmp_path / "pets.csv", "pet", encoding=encoding, base=2)
    assert (result.entropy, result.symbols) == (pytest.approx(1.5), 4)


def test_bytes_are_streamed(tmp_path):
    with open(tmp_path / "zeros", "wb") as file:
        file.truncate(2**26)
    seen = []
    result = file_entropy(tmp_path / "zeros", progress=lambda *state: seen.append(state))
    assert (result.symbols, result.entropy, seen[-1]) == (2**26, 0, (2**26, 2**26))
    assert peak_bytes(lambda: file_entropy(tmp_path / "zeros")) < 2**24


def entropy_of(cells):
    return pytest.approx(stats.entropy(list(Counter(cells).values())))


@pytest.mark.parametrize("suffix", ["parquet", "json"])
def test_blanks_are_part_of_a_typed_cell(tmp_path, suffix):
    tokens = [" the", "the", " the", "\n", " ", ""]
    getattr(pd.DataFrame({"token": tokens}), f"to_{suffix}")(tmp_path / "t")
    assert column_entropy(tmp_path / "t", "token").entropy == entropy_of(tokens)
    assert column_entropy({"token": tokens}, "token").entropy == entropy_of(tokens)


@pytest.mark.parametrize("title", ["", "x\n\n"])
@pytest.mark.parametrize(
    "cells",
    [
        ["small", "1.5", "small"],
        ["Action|Comedy", "Drama|Crime", "Action|Comedy", "Drama"],
        ["Python 3.11", "Python 3.12", "Python 3.11"],
        ["(0, 10]", "(10, 20]", "(0, 10]"],
        ["[1] see [2]", "none", "none"],
    ],
)
def test_the_named_column_of_a_csv_file_whatever_it_holds(tmp_path, cells, title):
    names = ["ann", "bob", "cy", "di"][: len(cells)]
    texts = [title + pd.DataFrame({"name": names, "x": cells}).to_csv(index=False)]
    texts += [] if title else [pd.DataFrame({"x": cells}).to_csv(index=False)]
    for text in texts:
        (tmp_path / "t.csv").write_text(text)
        assert column_entropy(tmp_path / "t.csv", "x").entropy == entropy_of(cells)


def test_words_far_below_numbers(tmp_path):
    cells = [1.5] * 1500 + ["n/a", "high", "low"]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"x": cell}) for cell in cells))
    assert column_entropy(tmp_path / "t.jsonl", "x").entropy == entropy_of(cells)


def test_a_whole_number_is_one_symbol_in_all_files(tmp_path):
    for name, cells in ("a", [1, 2]), ("b", [1, 2, None]):
        pd.DataFrame({"x": cells}).to_csv(tmp_path / name)
    assert column_entropy(tmp_path, "x").entropy == entropy_of([1, 2, 1, 2, None])


def test_a_column_of_periods_or_of_lists(tmp_path):
    months = pd.period_range("2020", periods=3, freq="M").repeat([1, 2, 1])
    pd.DataFrame({"month": months, "tags": [[1, 2]] * 4}).to_parquet(tmp_path / "t")
    assert column_entropy(tmp_path / "t", "month").entropy == entropy_of(months)
    with pytest.raises(ValueError, match="'tags' holds lists"):
        column_entropy(tmp_path / "t", "tags")


@pytest.mark.parametrize(
    ("text", "name", "cells"),
    [
        ("x\n1,5\n1,7\n2,5\n1,5\n", "x", "abca"),
        ("pet\nann\tcat\nbob\tdog\ncy\tcat\n", "pet", "aba"),
        ("pet\npet w\ncat 0.5\ndog 0.2\ncat 0.1\n", "pet", "aba"),
        ("0,1\n0,1\n1,0\n1,1\n", "1", "aba"),
        ("pet,\ncat,old\ndog,new\ncat,ill\n", "pet", "aba"),
        ("city\nPortland, OR\nPortland, ME\nRome, GA\n", "city", "abc"),
        ("id\tAge, years\n1\t30\n2\t40\n3\t30\n", "Age, years", "aba"),
        ("pet\tage\nann\tcat\tNA\nbob\tdog\t4\ncy\tcat\t5\n", "pet", "aba"),
    ],
)
def test_headers_as_people_write_them(tmp_path, text, name, cells):
    (tmp_path / "t.csv").write_text(text)
    assert column_entropy(tmp_path / "t.csv", name).entropy == entropy_of(cells)


def test_a_row_of_data_is_no_header_for_holding_the_name(tmp_path):
    (tmp_path / "t.csv").write_text("id,pet\n1,cat\n2,dog\n3,cat\n4,fox\n")
    with pytest.raises(ValueError, match="has no column '2'"):
        column_entropy(tmp_path / "t.csv", "2")


def test_a_sheet_that_lists_the_columns_is_passed_over(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Columns": ["day", "pet"]}).to_excel(book, sheet_name="notes", index=False)
        pd.DataFrame({"day": [1, 2, 3], "pet": list("aba")}).to_excel(book, index=False)
    assert column_entropy(tmp_path / "t.xlsx", "pet").entropy == entropy_of("aba")

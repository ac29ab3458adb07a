import contextlib
import gzip
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

COMMAND = [sys.executable, "-m", "crossent"]
CSV = "y,a,b,c\na,0.5,0.25,0.25\nb,0.25,0.125,0.625\n"


def test_npy_logits(crossent):
    np.save("z.npy", np.float32([[3, 1, -3], [0, 0, 0]]))
    np.save("y.npy", [0, 2])
    result = crossent("score", "z.npy", "--labels", "y.npy", "--logits", "--json").json()
    assert (result["unit"], result["rows"], result["accuracy"]) == ("nats", 2, 0.5)
    assert result["cross_entropy"] == pytest.approx((0.129109 + math.log(3)) / 2, abs=1e-6)
    assert result["baseline"] == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    "arguments",
    ["p.csv --prob a b c", "--prob a b c p.csv", "p.csv --prob c --prob a b", "p.csv --prob a,b,c"],
)
def test_ways_to_list_columns(crossent, arguments):
    Path("p.csv").write_text(CSV)
    result = crossent("score", *arguments.split(), "--unit", "bits", "--json").json()
    assert result["cross_entropy"] == pytest.approx(2)


def test_probability_zero(crossent):
    Path("p.csv").write_text("Title\n" + CSV + "c,1,0,0\n")
    outcome = crossent("score", "p.csv", "--against", "p.csv", "--json")
    assert outcome.json()["cross_entropy"] == "inf"
    assert outcome.err.count("above the table") == 1
    report = crossent("score", "p.csv", "--against", "p.csv", "--plot", "p.png").out
    for text in "inf nats", "in row 3", "scikit-learn", "both losses are infinite":
        assert text in report
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("score lost.csv", "lost.csv: No such file"),
        ("score p.csv p.csv", "given twice"),
        ("score . --losses out.csv", "would be read with the other files"),
        ("entropy p.csv --given y", "needs --column"),
        ("score p.csv --plot p.csv", "must end in"),
        ("score p.csv --plot lost/p.png", "no folder"),
        ("score p.csv --on id", "--labels FILE; or --against"),
        ("score p.csv --losses p.csv", "would overwrite"),
        ("score p.csv --losses p.txt", "must end in"),
        ("score p.csv --against d", "neither a file nor a column"),
        ("entropy p.csv --column z", "no column 'z'"),
        ("entropy lost.txt", "lost.txt: No such file"),
        ("entropy p.csv --counts 1", "not both"),
        ("entropy p.csv --by char --encoding utf-32", "cannot be decoded"),
    ],
)
def test_mistakes(crossent, arguments, message):
    Path("p.csv").write_text(CSV)
    assert message in crossent(*arguments.split()).message()
    assert Path("p.csv").read_text() == CSV


def test_plot_names_its_extra(crossent, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "crossent.cli.score_plot", raising=False)
    monkeypatch.delattr("crossent.cli.score_plot", raising=False)
    assert '".[plot]"' in crossent("score", "p.csv", "--plot", "p.png").message()


def test_text_stays_text(crossent):
    names = ["\x1b[2J\x9b", "[red]:x:[/b]", "$\\no$ <b>&"]
    name = "\x1b]0;[b]$x_$.csv"
    frame = pd.DataFrame(np.full((3, 3), 1 / 3), columns=names)
    frame.assign(y=names, id=names, **{"\x1b[1m": names}).to_csv(name, index=False)
    report = crossent("score", name, "--by", "\x1b[1m", "--against", name, "--plot", "p.svg")
    words = crossent("entropy", name, "--by", "line")
    for text in report.out, words.out, crossent("score", name, "--label", "z").message():
        assert text.replace("\n", "").isprintable()
        assert "[red]:x:[/b]" in text
        assert r"\x1b[2J\x9b" in text
    assert ElementTree.parse("p.svg").getroot().tag.endswith("svg")
    assert crossent("score", name, "--json").json()["classes"][0]["name"] == names[0]


def test_losses_hold_no_formula(crossent):
    names = ["=1+1", "@x", "-2"]
    frame = pd.DataFrame(np.full((3, 3), 1 / 3), columns=names)
    frame.assign(y=names, id=["+a", "-b", "c"]).to_csv("p.csv", index=False)
    assert crossent("score", "p.csv", "--label", "y", "--by", "y", "--losses", "out.csv").out
    written = pd.read_csv("out.csv", dtype=str)
    assert written["label"].tolist() == written["group"].tolist() == ["'=1+1", "'@x", "-2"]
    assert written["id"].tolist() == ["'+a", "'-b", "c"]


def test_failed_run_leaves_no_losses(crossent):
    Path("p.csv").write_text(CSV + "c,0.5,,0.5\n")
    assert "row 3" in crossent("score", "p.csv", "--losses", "out.csv").message()
    assert os.listdir() == ["p.csv"]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="lists the open files")
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_losses_are_closed_before_they_are_renamed(crossent, monkeypatch, name):
    """Windows refuses to rename an open file."""
    was_open = {}

    def replace(draft, target):
        open_files = [link.resolve() for link in Path("/proc/self/fd").iterdir()]
        was_open[Path(target).name] = draft.resolve() in open_files
        os.replace(draft, target)

    monkeypatch.setattr(Path, "replace", replace)
    Path("p.csv").write_text(CSV)
    assert crossent("score", "p.csv", "--losses", name).status == 0
    assert was_open[name] is False


@pytest.mark.parametrize(
    "arguments",
    [
        "score p.csv --label a --label b",
        "score p.csv --unit=bits --unit nats",
        "score p.csv --header --no-header",
        "entropy p.csv --by word --by char",
        "explain --p 1 --p 1",
        "lm model p.csv --context 8 --context 16",
    ],
)
def test_option_given_twice(crossent, arguments):
    assert "is given 2 times" in crossent(*arguments.split()).message()


def test_switch_may_be_repeated(crossent):
    assert crossent("explain", "--p", "1", "--json", "--json").json()["entropy"] == 0


def test_second_model_is_drawn(crossent, monkeypatch):
    import matplotlib

    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    Path("p.csv").write_text("y,new,old\n1,.8,.5\n0,.3,.5\n")
    assert crossent("score", "p.csv", "--prob", "new", "--against", "old", "--plot", "p.svg").out
    assert "against old: 0.6931 nats" in Path("p.svg").read_text("utf-8")


def test_entropy_of_a_column_and_of_gzip(crossent):
    packed = gzip.compress(b"n;Pet\n1;cat\n2;dog\n3;cat\n4;fox\n")
    Path("p.csv.gz").write_bytes(packed)
    result = crossent("entropy", "p.csv.gz", "--column", "pet", "--json").json()
    assert (result["entropy"], result["symbols"]) == (pytest.approx(1.5), 4)
    result = crossent("entropy", "p.csv.gz", "--by", "line", "--json").json()
    assert result["entropy"] == pytest.approx(math.log2(5))
    assert crossent("entropy", "p.csv.gz", "--raw", "--json").json()["symbols"] == len(packed)
    Path("p.csv.gz").write_bytes(packed[:-12])
    assert "--raw" in crossent("entropy", "p.csv.gz").message()


def test_entropy_between_columns(crossent):
    Path("p.csv").write_text("play,sky,wind\ny,sun,0\ny,sun,1\nn,sun,1\nn,rain,0\n")
    joint = crossent("entropy", "p.csv", "--column", "play", "--column", "sky", "--json").json()
    assert joint["entropy"] == pytest.approx(1.5)
    assert joint["least_informative"][0]["symbol"] == ["y", "sun"]
    assert "'y', 'sun'" in crossent("entropy", "p.csv", "--column", "play,sky").out
    result = crossent("entropy", "p.csv", "--column", "play", "--given", "sky", "--json").json()
    left = 0.75 * math.log2(3) - 0.5
    assert result["conditional_entropy"] == pytest.approx(left)
    assert result["mutual_information"] == pytest.approx(1 - left)


def test_several_models_are_ranked(crossent):
    Path("p.csv").write_text("y,new,old,best\n" + "1,.8,.5,.9\n0,.3,.5,.2\n" * 9)
    Path("q.csv").write_text("new\n" + ".6\n.4\n" * 9)
    arguments = ["score", "p.csv", "--prob", "new", "--losses", "out.csv", "--plot", "p.png"]
    arguments += ["--against", "old", "--against", "q.csv", "--against", "best"]
    result = crossent(*arguments, "--json").json()
    expected = {"old": 0.5, "q.csv": 0.6, "best": math.sqrt(0.9 * 0.8)}
    assert {c["file"]: math.exp(-c["cross_entropy"]) for c in result["comparisons"]} == (
        pytest.approx(expected)
    )
    assert [other["file"] for other in result["comparisons"]] == list(expected)
    assert result["against"] == result["comparisons"][0]
    assert pd.read_csv("out.csv")["against_loss_2"][0] == pytest.approx(-math.log(0.6))
    table = crossent(*arguments).out.split("best to worst\n")[1].splitlines()[1:5]
    assert [(line.split()[0], line.split()[-1]) for line in table] == [
        ("best", "better"),
        ("(the", "-"),
        ("q.csv", "worse"),
        ("old", "worse"),
    ]


@pytest.mark.parametrize("text", ["p_true\n0.5\n0.25\n", "y,p_true\na,0.5\nb,0.25\n"])
def test_report_of_the_true_class_alone(crossent, text):
    Path("p.csv").write_text(text)
    arguments = "p.csv --kind true-class --unit bits --against p.csv --losses out.csv"
    report = crossent("score", *arguments.split()).out
    assert "1.500000 bits" in report
    assert ("baseline" in report) == ("y," in text)
    assert not re.search("Brier|calibration|temperature|predicted|nan", report)
    assert "predicted" not in pd.read_csv("out.csv")


def test_standard_input(crossent):
    def run(*arguments):
        return subprocess.check_output([*COMMAND, *arguments], input=CSV, text=True)

    assert "2.000000 bits" in run("score", "-", "--unit", "bits")
    assert "1.584963 bits a line" in run("entropy", "--by", "line")


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("command", "title"), [("score", b"Scoring"), ("entropy", b"Counting")])
def test_progress_bar_on_a_terminal_only(crossent, command, title):
    Path("p.csv").write_text(CSV)
    assert crossent(command, "p.csv").err == ""
    screen, terminal = os.openpty()
    process = subprocess.Popen(
        [*COMMAND, command, "p.csv", "--json"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env={**os.environ, "TERM": "xterm"},
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux reports that the other end has closed
        while data := os.read(screen, 4096):
            shown += data
    os.close(screen)
    assert title in shown
    assert process.communicate()[0].startswith(b"{")

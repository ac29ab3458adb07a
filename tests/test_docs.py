"""The examples in the docs and in examples/ run, and say what they claim to."""

import doctest
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import crossent

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with np.printoptions():
        yield


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name
)
def test_python_blocks(page):
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        if ">>>" not in block:
            exec(block, namespace)
            continue
        test = doctest.DocTestParser().get_doctest(block, namespace, page.name, str(page), 0)
        assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
        namespace = test.globs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_names_every_function():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in crossent.__all__ if f"`{name}" not in reference] == []


def test_walkthrough(capsys):
    runpy.run_path(ROOT / "examples" / "walkthrough.py")
    printed = capsys.readouterr().out
    for value in (
        "1.905639",
        "3.643856",
        "0.878878 0.118943 0.002179",
        "0.186265",
        "0.184425",
        "2.0207622",
    ):
        assert value in printed


def test_digits(capsys):
    runpy.run_path(ROOT / "examples" / "digits.py")
    loss, accuracy = re.findall(r"held-out \w+: ([\d.]+)", capsys.readouterr().out)
    assert float(loss) < 0.2
    assert float(accuracy) > 95


def test_distil(capsys):
    runpy.run_path(ROOT / "examples" / "distil.py")
    before, after = map(float, re.findall(r"KL \w+: ([\d.]+)", capsys.readouterr().out))
    assert after < before / 10

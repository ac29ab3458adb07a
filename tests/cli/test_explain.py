import math
import subprocess
import sys

import pytest


def test_logits(crossent):
    result = crossent("explain", "--logits", "3,1,-3", "--target", "0", "--json").json()
    assert result["unit"] == "bits"
    assert result["softmax"] == pytest.approx([0.878878, 0.118943, 0.002179], abs=1e-6)
    assert result["cross_entropy"] == pytest.approx(0.186265, abs=1e-6)
    assert result["gradient"] == pytest.approx([-0.121122, 0.118943, 0.002179], abs=1e-6)


@pytest.mark.parametrize("logits", ["-1,-1,-inf", "[-1000 -1000 -inf]", "1e308, 1e308, -1e308"])
def test_lists_as_typed(crossent, logits):
    result = crossent("explain", "--logits", logits, "--target", "1", "--json").json()
    assert (result["softmax"], result["cross_entropy"]) == ([0.5, 0.5, 0], pytest.approx(1))
    assert "nan" not in crossent("explain", "--logits", logits).out


@pytest.mark.parametrize(("unit", "base"), [("bits", 2), ("nats", math.e), ("hartleys", 10)])
def test_probabilities(crossent, unit, base):
    result = crossent("explain", "--p", "1/2,1/2,0", "--q", ".25,.75,0", "--unit", unit, "--json")
    values = [
        result.json()[key] for key in ("entropy", "maximum", "cross_entropy", "kl_divergence")
    ]
    assert values == pytest.approx([math.log(x, base) for x in (2, 3, 4 / 3**0.5, 2 / 3**0.5)])
    assert result.json()["entropy_terms"][2] == 0


@pytest.mark.parametrize(("logit", "target"), [(2, 1), (2, 0), (-40, 0)])
def test_one_logit(crossent, logit, target):
    arguments = "--logits", str(logit), "--target", str(target), "--unit", "nats", "--json"
    result, sigmoid = crossent("explain", *arguments).json(), 1 / (1 + math.exp(-logit))
    loss = math.log1p(math.exp(-logit if target else logit))
    found = [result[key] for key in ("sigmoid", "cross_entropy", "gradient")]
    assert found == pytest.approx([sigmoid, loss, sigmoid - target], rel=1e-12, abs=0)


def test_infinity_is_a_string(crossent):
    assert (
        crossent("explain", "--p", "1,0", "--q", "0,1", "--json").json()["cross_entropy"] == "inf"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give either"),
        ("--logits 1,2 --p 1", "give either"),
        ("--logits 1,x", "'x' is not a number"),
        ("--logits 1 --target 2", "is 0 or 1"),
        ("--logits 1,nan", "finite"),
        ("--logits 1,2 --target -1", "the classes are 0 to 1"),
        ("--p 3,2", "sums to 5, not 1; --normalize"),
        ("--p -1,2", "holds -1"),
        ("--p 1 --q .5,.5", "q has 2"),
    ],
)
def test_mistakes(crossent, arguments, message):
    assert message in crossent("explain", *arguments.split()).message()


def test_start_loads_nothing_heavy():
    program = "import sys, crossent.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"llvmlite", "matplotlib", "pandas", "pyarrow", "torch"} & set(loaded)

"""The cases with known answers."""

import json
from pathlib import Path

import numpy as np
import pytest

import crossent
from backends import DTYPES
from compare import assert_relative, assert_rowwise


def cases(name):
    lines = (Path(__file__).parents[1] / "cases" / f"{name}.jsonl").read_text().splitlines()
    return [pytest.param(case, id=case["id"]) for case in map(json.loads, lines)]


def floats(values, dtype="float64"):
    return np.array(values, dtype=object).astype(np.float64).astype(DTYPES[dtype])


def argument(name, values, dtype):
    is_labels = name == "targets" and np.array(values).dtype.kind == "i"
    return np.array(values) if is_labels else floats(values, dtype)


def has_subnormals(array):
    return array.dtype == np.float64 and ((array != 0) & (abs(array) < 2.0**-1022)).any()


def check_gradients(backend, name, logits, arguments, expected):
    _, gradient = backend.call(getattr(crossent, f"{name}_and_grad"), logits, **arguments)
    assert gradient.dtype == logits.dtype
    assert_rowwise(gradient, expected)
    if backend.has_autograd:
        _, (gradient,) = backend.gradients(getattr(crossent, name), [logits], **arguments)
        assert_rowwise(gradient, expected)


@pytest.mark.parametrize("case", cases("hard_cases"))
def test_hard_case(backend, case):
    function = getattr(crossent, case["op"])
    arguments = {name: argument(name, v, case["dtype"]) for name, v in case["args"].items()}
    if backend.flushes_below and any(map(has_subnormals, arguments.values())):
        pytest.skip("the framework's CPU code flushes subnormal numbers to 0")
    arguments |= case["kwargs"]
    if case.get("raises") == "label out of range" and not backend.raises_on_bad_labels:
        assert np.isnan(backend.call(function, **arguments))
    elif "raises" in case:
        with pytest.raises(ValueError, match=case["raises"]):
            backend.call(function, **arguments)
    else:
        assert_relative(backend.call(function, **arguments), floats(case["expected"]))
    if "expected_grad" in case:
        logits = arguments.pop("logits")
        check_gradients(backend, case["op"], logits, arguments, floats(case["expected_grad"]))


MESSAGES = {
    "flags": "cannot be combined",
    "logits": r"logits must be \[batch, time, classes\]",
    "target": "label out of range",
    "targets": "shape mismatch: targets",
    "time": "shape mismatch: (targets|weights)",
    "weights": "shape mismatch: weights",
}
"""By the first word of a case's name."""


@pytest.mark.parametrize("case", cases("sequence_loss"))
def test_sequence_case(backend, case):
    logits = floats(case["logits"], "float32")
    arguments = {name: argument(name, case[name], "float32") for name in ("targets", "weights")}
    arguments |= case["kwargs"]
    if case["id"] == "target_too_large" and not backend.raises_on_bad_labels:
        assert np.isnan(backend.call(crossent.sequence_loss, logits, **arguments))
    elif "raises" in case:
        for function in (crossent.sequence_loss, crossent.sequence_loss_and_grad):
            with pytest.raises(ValueError, match=MESSAGES[case["id"].partition("_")[0]]):
                backend.call(function, logits, **arguments)
    else:
        # TensorFlow's float32 answers are themselves off by about 1e-7 of the logits' size.
        loss = backend.call(crossent.sequence_loss, logits, **arguments)
        assert_relative(loss, case["expected"], atol=2e-7)
        _, gradient = backend.call(crossent.sequence_loss_and_grad, logits, **arguments)
        assert_relative(gradient, case["expected_grad"], atol=2e-7)
        if backend.has_autograd:
            _, (gradient,) = backend.gradients(crossent.sequence_loss, [logits], **arguments)
            assert_relative(gradient, case["expected_grad"], atol=2e-7)


def test_worked_values(backend):
    def bits(function, *arrays, **options):
        return backend.call(function, *map(np.array, arrays), base=2, **options)

    assert bits(crossent.entropy, [0.375, 0.25, 0.25, 0.125]) == pytest.approx(1.905639, abs=5e-7)
    labels, predicted = [[1, 0, 0, 0], [0, 0, 0, 1]], [[0.8, 0.1, 0.1, 0], [0.7, 0.1, 0.1, 0.1]]
    assert bits(crossent.cross_entropy, labels, predicted).sum() == pytest.approx(
        3.643856, abs=5e-7
    )
    softmax = backend.call(crossent.softmax, np.array([3, 1, -3]))
    assert softmax == pytest.approx([0.878878, 0.118943, 0.002179], abs=5e-7)
    assert bits(crossent.softmax_cross_entropy, [3, 1, -3], 0) == pytest.approx(0.186265, abs=5e-7)
    assert bits(crossent.information, 0.88) == pytest.approx(0.184425, abs=5e-7)

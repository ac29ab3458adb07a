"""Patched models that earlier releases pickled. tests/stored/README.md says how they were made."""

import copy
import inspect
import pickle
from pathlib import Path

import pytest
import torch

from crossent.hf import patch, unpatch
from stored.bigram import CLASSES, WIDTH
from stored.write import weights

STORED = Path(__file__).parents[1] / "stored"
TOKENS = torch.tensor([[1, 5, 2, 6, 0], [3, 3, 4, 0, 2]])
LABELS = torch.tensor([[1, 5, -100, 6, 0], [3, 3, 4, 0, -100]])

pytestmark = [
    pytest.mark.parametrize("release", ["0.1.0", "0.2.0"]),
    pytest.mark.parametrize("name", ["patched", "wrapped-then-patched"]),
]


@pytest.fixture
def model(release, name):
    return torch.load(STORED / release / f"{name}.pt", weights_only=False)


def assert_textbook_step(model, name, *, has_logits):
    """The loss and every gradient are those of the formula, in float64."""
    shapes = (CLASSES, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    parameters = [torch.tensor(weights(*shape)).double().requires_grad_() for shape in shapes]
    table, weight, bias = parameters
    inputs = CLASSES - 1 - TOKENS if name == "wrapped-then-patched" else TOKENS
    log_probs = (table[inputs] @ weight.T + bias).log_softmax(-1)[:, :-1]
    counted = LABELS[:, 1:] != -100
    expected = -log_probs[counted].gather(1, LABELS[:, 1:][counted][:, None]).mean()

    output = model(TOKENS, LABELS)
    assert (output.logits is not None) == has_logits
    torch.testing.assert_close(output.loss, expected.float())
    torch.testing.assert_close(
        torch.autograd.grad(output.loss, list(model.parameters())),
        [gradient.float() for gradient in torch.autograd.grad(expected, parameters)],
    )


def test_it_trains_without_logits(model, name):
    assert list(inspect.signature(model.forward).parameters) == ["input_ids", "labels"]
    assert_textbook_step(model, name, has_logits=False)
    assert_textbook_step(model.eval(), name, has_logits=True)


def test_it_can_be_unpatched_and_patched_again(model, name):
    assert_textbook_step(unpatch(model), name, has_logits=True)
    assert not [attribute for attribute in vars(model) if "crossent" in attribute]
    assert_textbook_step(patch(model), name, has_logits=False)


def test_it_can_be_copied_and_stored_again(model, name):
    assert_textbook_step(copy.deepcopy(model), name, has_logits=False)
    assert_textbook_step(model, name, has_logits=False)
    assert_textbook_step(pickle.loads(pickle.dumps(model)), name, has_logits=False)

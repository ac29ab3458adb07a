"""A patched `forward` among the others that wrap, unwrap and copy it."""

import copy
import inspect
import pickle

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState

from crossent.hf import patch, unpatch
from hf.tiny import assert_same_gradients, assert_same_step, batch, gradients, step, tiny


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(mixed_precision="bf16", cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(params=["patch prepare", "prepare patch", "patch prepare unpatch patch"])
def prepared(request, accelerator):
    model, steps = tiny(), {"patch": patch, "unpatch": unpatch, "prepare": accelerator.prepare}
    for name in request.param.split():
        model = steps[name](model)
    return model


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def zero(model):
    for parameter in model.parameters():
        parameter.data.zero_()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_its_own_patch_and_weights(duplicate):
    model = patch(tiny("gpt2"))
    twin = duplicate(duplicate(model))
    zero(unpatch(model))
    assert_same_step(twin, tiny("gpt2"))
    assert unpatch(twin)(**batch()).logits is not None


def test_mixed_precision(prepared):
    assert inspect.signature(prepared.forward) == inspect.signature(tiny().forward)
    found, found_gradients = step(prepared, batch())
    expected, expected_gradients = step(unpatch(prepared), batch())
    assert found.logits is None
    assert expected.logits is not None
    # The model's own head rounds to bfloat16, whose steps are 2**-8.
    torch.testing.assert_close(found.loss, expected.loss, rtol=2**-8, atol=0)
    assert_same_gradients(found_gradients, expected_gradients, 2**-6)


def test_a_copy_in_mixed_precision_does_not_train_the_original(prepared):
    twin = copy.deepcopy(prepared)
    zero(twin)
    output, found = step(twin, batch())
    assert output.logits is None
    torch.testing.assert_close(output.loss, torch.tensor(97.0).log())
    assert found.keys() == dict(twin.named_parameters()).keys()
    assert not gradients(prepared)
    assert not twin.eval()(**batch()).logits.any()
    unpatch(twin)
    assert prepared(**batch()).logits is None


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, pickled])
def test_taking_off_mixed_precision_leaves_the_patch(prepared, accelerator, duplicate):
    model = duplicate(accelerator.unwrap_model(prepared, keep_fp32_wrapper=False))
    if model is not prepared:
        zero(prepared)
    assert inspect.signature(model.forward) == inspect.signature(tiny().forward)
    assert_same_step(model, tiny())
    assert torch.equal(unpatch(model)(**batch()).logits, tiny()(**batch()).logits)


@pytest.mark.parametrize("patch_first", [True, False])
def test_accelerate_hooks(patch_first):
    model = patch(tiny()) if patch_first else tiny()
    for module in (model, model.lm_head):
        add_hook_to_module(module, ModelHook())
    twin = copy.deepcopy(model if patch_first else patch(model))
    assert inspect.signature(model.forward) == inspect.signature(tiny().forward)
    assert_same_step(model, tiny())
    assert unpatch(model)(**batch()).logits is not None
    zero(model)
    assert_same_step(twin, tiny())
    assert_same_step(patch(remove_hook_from_module(twin, recurse=True)), tiny())

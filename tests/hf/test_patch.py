"""A patched model against the same model unpatched."""

import copy
import inspect

import pytest
import torch
from accelerate import cpu_offload
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from crossent.hf import patch, unpatch
from hf.tiny import VOCABULARY, assert_same_step, batch, step, tiny

MODELS = {
    "gpt2": {},
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": 1.5},
    "gemma3_text": {},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "phi": {},  # a head with a bias
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 8},
    "gpt_neox": {},
    "mamba": {},
    "bert": {"is_decoder": True},  # a head inside another module
    "bart": {"decoder_layers": 1, "decoder_ffn_dim": 8},  # a loss that does not shift
}


@pytest.mark.parametrize("kind", MODELS)
def test_same_loss_and_gradients(kind):
    assert_same_step(patch(tiny(kind, **MODELS[kind])), tiny(kind, **MODELS[kind]))


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": batch(1)["labels"]},
        {"shift_labels": batch(1)["labels"].flatten()},
        {"labels": batch()["labels"].clamp(min=0), "ignore_index": 0},
        {"labels": batch()["labels"][:, -4:], "logits_to_keep": 4},
    ],
)
def test_arguments_of_the_loss(options):
    assert_same_step(patch(tiny()), tiny(), batch() | options)


def test_no_tensor_has_the_shape_of_the_logits():
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            seen.add(getattr(result, "shape", None))
            return result

    for model, stored in ((tiny(), True), (patch(tiny()), False)):
        seen = set()
        with Shapes():
            step(model, batch())
        assert bool(seen & {(3, 9, VOCABULARY), (27, VOCABULARY)}) == stored


def test_positional_labels_and_tuples():
    model, inputs = tiny(), batch()
    names = list(inspect.signature(model.forward).parameters)
    arguments = [inputs.get(name) for name in names[: names.index("labels") + 1]]
    expected = model(*arguments, return_dict=False)
    found = patch(model)(*arguments, return_dict=False)
    torch.testing.assert_close(found[0], expected[0])
    assert found[1] is None
    assert len(found) == len(expected)


def test_other_calls_and_saving_are_unchanged(tmp_path):
    model, plain, inputs = patch(tiny()), tiny(), batch()
    tokens = inputs["input_ids"]
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    with pytest.warns(UserWarning, match="no effect.*without labels") as caught:
        assert all(torch.equal(model(tokens).logits, plain(tokens).logits) for _ in range(2))
    assert len(caught) == 1
    assert torch.equal(*(each.generate(tokens, max_new_tokens=4) for each in (model, plain)))
    found, expected = model.eval()(**inputs), plain.eval()(**inputs)
    assert torch.equal(found.loss, expected.loss)
    assert torch.equal(found.logits, expected.logits)
    for name, each in {"patched": model, "plain": plain}.items():
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "plain").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()


def test_patch_is_in_place_repeatable_and_undone():
    model = tiny("gpt2")
    before, random_state = set(vars(model)), torch.get_rng_state()
    assert patch(patch(model)) is model
    assert torch.equal(torch.get_rng_state(), random_state)
    assert unpatch(unpatch(model)) is model
    assert set(vars(model)) == before
    assert model(**batch()).logits is not None


def test_an_error_leaves_the_model_usable():
    model, inputs = patch(tiny()), batch()
    inputs["labels"][1, 3] = VOCABULARY
    with pytest.raises(ValueError, match=str(VOCABULARY)):
        model(**inputs)
    assert_same_step(model, tiny())


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
def test_a_batch_with_no_labels_costs_nothing(count):
    inputs = batch() | {"labels": torch.full((3, 9), -100), "num_items_in_batch": count}
    output, found = step(patch(tiny()), inputs)
    assert output.loss == 0
    assert found.keys() == dict(tiny().named_parameters()).keys()
    assert not any(gradient.any() for gradient in found.values())


def test_a_data_parallel_replica_uses_its_own_modules():
    model, other = patch(tiny()), tiny(initializer_range=0.1)
    replica = model._replicate_for_data_parallel()
    replica._modules.update(other._modules)  # as `nn.parallel.replicate` does
    output = replica(**batch())
    assert output.logits is None
    torch.testing.assert_close(output.loss, other(**batch()).loss)


def test_a_call_during_another_is_refused():
    model = patch(tiny())
    model.model.register_forward_hook(lambda *_: model(batch()["input_ids"]))
    with pytest.raises(RuntimeError, match="one call at a time"):
        model(**batch())


@pytest.mark.parametrize("graph_break", [False, True])
def test_compile(graph_break):
    torch.compiler.reset()
    model, plain = (tiny("gemma2", final_logit_softcapping=1.5) for _ in range(2))
    if graph_break:
        model.model.forward = torch.compiler.disable(model.model.forward)
    patch(model).compile(backend="aot_eager", fullgraph=not graph_break)
    assert_same_step(model, plain)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(model, plain, batch(1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = patch(tiny())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(model, tiny())


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_resized_after_patching(tied):
    models = patch(tiny(tie_word_embeddings=tied)), tiny(tie_word_embeddings=tied)
    for model in models:
        torch.manual_seed(2)
        model.resize_token_embeddings(200, mean_resizing=False)
    assert_same_step(*models, batch(classes=200))


def test_a_cap_changed_after_patching():
    model = patch(tiny("gemma2"))
    model.config.final_logit_softcapping = 0.7
    assert_same_step(model, tiny("gemma2", final_logit_softcapping=0.7))


def test_patching_before_the_weights_are_loaded():
    plain = tiny("gpt2")
    with torch.device("meta"):
        model = patch(AutoModelForCausalLM.from_config(plain.config))
    model.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    model.tie_weights()
    assert_same_step(model.train(), plain)


def test_offloaded_weights_are_read_inside_the_heads_call():
    model = patch(cpu_offload(tiny(), torch.device("cpu")))
    assert model.lm_head.weight.is_meta
    output = model(**batch())
    assert output.logits is None
    torch.testing.assert_close(output.loss, tiny()(**batch()).loss)

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model

from crossent.hf import patch, unpatch
from hf.tiny import assert_same_step, batch, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*embedding", "ignore:.*lora_bias")


def adapted(model, config):
    torch.manual_seed(3)
    model = get_peft_model(model, config)
    with torch.no_grad():  # so that no adapter starts as a copy of what it adapts
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.train()


def lora(targets=("q_proj", "v_proj"), **options):
    return LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=list(targets), **options)


CONFIGS = {
    "lora": lora,
    "embeddings": lambda: lora(["embed_tokens"]),
    "head": lambda: lora(["q_proj", "lm_head"]),
    "head with dropout": lambda: lora(["lm_head"], lora_dropout=0.3, use_rslora=True),
    "head with a bias": lambda: lora(["lm_head"], lora_bias=True),
    "tokens": lambda: lora(trainable_token_indices=[5, 7, 90]),
    "tokens of the head": lambda: lora(trainable_token_indices={"lm_head": [5, 7, 90]}),
    "saved head": lambda: lora(modules_to_save=["lm_head"]),
    "prompt": lambda: PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("patch_first", [True, False])
def test_adapters(name, patch_first):
    config = CONFIGS[name]
    model = adapted(patch(tiny()), config()) if patch_first else patch(adapted(tiny(), config()))
    assert_same_step(model, adapted(tiny(), config()))
    assert unpatch(model)(**batch()).logits is not None


def test_a_saved_head_disabled_and_merged():
    model, plain = (adapted(tiny(), CONFIGS["saved head"]()) for _ in range(2))
    with patch(model).disable_adapter():
        torch.testing.assert_close(model(**batch()).loss, tiny()(**batch()).loss)
    assert_same_step(*(each.merge_and_unload().requires_grad_() for each in (model, plain)))


@pytest.mark.parametrize("kind", ["llama", "phi"])  # Phi's head has a bias.
@pytest.mark.parametrize("name", ["head", "tokens of the head"])
def test_an_adapter_on_the_head_disabled_and_merged(kind, name):
    model, plain = (adapted(tiny(kind), CONFIGS[name]()) for _ in range(2))
    assert_same_step(patch(model), plain)
    expected = plain(**batch()).loss
    for each in (model, plain):
        each.merge_adapter()
    assert model(**batch()).logits is None
    torch.testing.assert_close(model(**batch()).loss, expected)
    with model.disable_adapter(), plain.disable_adapter():
        torch.testing.assert_close(model(**batch()).loss, plain(**batch()).loss)


def test_trainable_tokens_of_a_tied_head():
    model, plain = (
        adapted(tiny(tie_word_embeddings=True), lora(trainable_token_indices=[5, 7, 90]))
        for _ in range(2)
    )
    assert_same_step(patch(model), plain)


def test_two_adapters_on_the_head():
    models = [adapted(tiny(), lora(["lm_head"])) for _ in range(2)]
    for model in models:
        torch.manual_seed(4)
        model.add_adapter("second", lora(["lm_head"], init_lora_weights=False, lora_alpha=3))
        model.base_model.set_adapter(["default", "second"])
    assert_same_step(patch(models[0]), models[1])


def test_an_adapter_on_the_head_compiles():
    torch.compiler.reset()
    model, plain = (adapted(tiny(), CONFIGS["head"]()) for _ in range(2))
    patch(model).compile(backend="aot_eager", fullgraph=True)
    assert_same_step(model, plain)


def test_patching_draws_no_random_numbers():
    model = adapted(tiny(), CONFIGS["head with dropout"]())
    state = torch.get_rng_state()
    patch(model)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "config",
    [
        lambda: lora(["lm_head"], use_dora=True),
        lambda: IA3Config(
            task_type="CAUSAL_LM", target_modules=["lm_head"], feedforward_modules=[]
        ),
    ],
    ids=["dora", "ia3"],
)
def test_an_adapter_that_is_not_a_sum_of_layers_is_refused(config):
    with pytest.raises(ValueError, match=r"not a sum of linear layers.*modules_to_save"):
        patch(adapted(tiny(), config()))
    with pytest.raises(ValueError, match="not a sum of linear layers"):
        adapted(patch(tiny()), config())(**batch())

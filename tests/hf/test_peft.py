import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from crossent.hf import patch, unpatch
from hf.tiny import assert_same_step, batch, tiny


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


@pytest.mark.filterwarnings("ignore:.*embedding")
def test_an_adapter_on_the_head_is_refused():
    with pytest.raises(ValueError, match=r"head has an adapter.*modules_to_save"):
        patch(adapted(tiny(), lora(["lm_head"])))
    with pytest.raises(ValueError, match="head has an adapter"):
        adapted(patch(tiny()), lora(["lm_head"]))(**batch())

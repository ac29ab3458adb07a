"""Tiny random models, and a training step's results."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.3,  # logits large enough for a cap to matter
}


def tiny(kind="llama", cls=None, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | options)
    return (cls or AutoModelForCausalLM.from_config)(config).train()


def batch(seed=0, rows=3, classes=VOCABULARY):
    tokens = torch.randint(3, classes, (rows, 9), generator=torch.Generator().manual_seed(seed))
    labels, mask = tokens.clone(), torch.ones_like(tokens)
    labels[0, :4] = labels[-1, -2:] = -100
    mask[-1, -2:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def step(model, inputs):
    model.zero_grad()
    torch.manual_seed(1)  # the same dropout
    output = model(**inputs)
    output.loss.backward()
    return output, gradients(model)


def assert_same_gradients(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    largest = max(value.abs().max().item() for value in expected.values())
    assert largest > 0
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * largest)


def assert_same_step(patched, plain, inputs=None):
    inputs = batch() if inputs is None else inputs
    (found, found_gradients), (expected, expected_gradients) = (
        step(model, inputs) for model in (patched, plain)
    )
    assert found.logits is None
    assert expected.logits is not None
    torch.testing.assert_close(found.loss, expected.loss, rtol=1e-5, atol=0)
    assert_same_gradients(found_gradients, expected_gradients)

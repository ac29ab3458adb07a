"""A tiny Llama as a GGUF file and as an ONNX export."""

import json
import warnings

import gguf
import numpy as np
import torch
from transformers import DynamicCache

from lm.tiny import language_model


def llama(**options):
    """Its rows are long enough for the blocks of Q8_0."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "initializer_range": 0.1}
    return language_model("llama", **sizes | {"vocab_size": 272} | options)


def write_gguf(path, model, tokenizer, *, quantised=False, adds_bos=False):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_Q8_0" if quantised else "ALL_F32"])

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = ["CONTROL" if token in tokenizer.all_special_tokens else "NORMAL" for token in tokens]
    padding = [f"[PAD{index}]" for index in range(len(tokens), config.vocab_size)]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + padding)
    writer.add_token_types([gguf.TokenType[kind] for kind in kinds + ["UNUSED"] * len(padding)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(adds_bos)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        values, kind = tensor.numpy(), gguf.GGMLQuantizationType.F32
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves.
            halves = values.reshape(config.num_attention_heads, 2, -1, config.hidden_size)
            values = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(values.shape)
        if quantised and values.ndim == 2:
            kind = gguf.GGMLQuantizationType.Q8_0
        name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


class WithCache(torch.nn.Module):
    """Takes the inputs of Optimum's exports."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, key, value):
        cache = DynamicCache()
        cache.update(key, value, 0)
        seen = torch.arange(attention_mask.shape[1]) <= position_ids[:, None, :, None]
        mask = torch.where(seen & attention_mask[:, None, None].bool(), 0.0, -1e30)
        return self.model(input_ids, mask, position_ids, cache).logits


class TokensOnly(WithCache):
    def forward(self, input_ids):
        length = input_ids.shape[1]
        mask = torch.full((1, 1, length, length), -1e30).triu(1)
        is_causal = self.model.config.model_type != "bert"
        return self.model(input_ids, mask if is_causal else torch.zeros_like(mask)).logits


def write_onnx(path, model, *, length=None):
    """With a `length`, its only input is the tokens, of that fixed shape."""
    config, tokens = model.config, torch.ones(1, length or 3, dtype=torch.long)
    model.set_attn_implementation("eager")
    inputs, module, axes = {"input_ids": tokens}, TokensOnly(model), None
    if length is None:
        past = torch.zeros(1, config.num_attention_heads, 2, config.head_dim)
        inputs |= {"attention_mask": torch.ones(1, 5, dtype=torch.long), "position_ids": tokens + 1}
        axes = {name: {0: "batch_size", 1: f"{name}_length"} for name in inputs}
        for name in ("past_key_values.0.key", "past_key_values.0.value"):
            inputs[name], axes[name] = past.clone(), {0: "batch_size", 2: "past_sequence_length"}
        module = WithCache(model)
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(inputs), "output_names": ["logits"], "dynamic_axes": axes}
        torch.onnx.export(module.eval(), tuple(inputs.values()), path, dynamo=False, **names)
    return str(path)

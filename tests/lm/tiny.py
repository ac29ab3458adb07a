"""Tiny tokenizers and models, and what plain Transformers makes of them."""

import json
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

from hf.tiny import tiny

END = "<|endoftext|>"
TEXT = "The cat sat on the mat, and the dog sat on the cat.\nThen the cat left.  The end!\n"
CONTEXT = 32
ASKING = "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}" + ASKING


def byte_level_tokenizer(text=TEXT):
    """As GPT-2's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=270,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)


def byte_fallback_tokenizer():
    """As Llama 2's: it adds BOS and a leading space, and spells rare characters as bytes."""
    pieces = ["</s>", "<s>", "▁", "a", "t", "at", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "t")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def chat_tokenizer(template=CHATML):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|go|>", "<|end|>"]})
    tokenizer.chat_template = template
    return tokenizer


def language_model(kind="gpt2", **options):
    return tiny(kind, **{"vocab_size": 270} | options).eval()


def encoder_decoder(kind="t5"):
    sizes = {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "decoder_layers": 1}
    sizes |= {"decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    options = {"vocab_size": 270, "decoder_start_token_id": 3, "init_std": 0.3}
    return tiny(kind, AutoModelForSeq2SeqLM.from_config, **sizes, **options).eval()


def save_model(folder, kind="gpt2", tokenizer=None, **options):
    language_model(kind, **options).save_pretrained(folder)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return str(folder)


def encode(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


@torch.no_grad()
def rolling_log_probabilities(model, ids, prefix=0, context=CONTEXT, stride=None):
    """`[tokens, classes]` in float64, each token from a forward pass of its own."""
    stride, sequence, rows = stride or context, [prefix, *ids], []
    for position in range(len(ids)):
        windows_before = 0 if position < context else (position - context) // stride + 1
        window_end = min(context + windows_before * stride, len(ids))
        seen = sequence[max(window_end - context, 0) : position + 1]
        rows.append(model(torch.tensor([seen])).logits[0, -1].double().log_softmax(-1))
    return torch.stack(rows)


def rolling_surprisal(model, ids, **options):
    return -rolling_log_probabilities(model, ids, **options)[range(len(ids)), ids].numpy()


@torch.no_grad()
def own_log_probabilities(model, ids):
    """`[tokens, classes]` in float64, for all tokens but the first, from one forward pass."""
    return model(input_ids=torch.tensor([ids[:-1]])).logits[0].double().log_softmax(-1)


def own_surprisal(model, ids):
    return -own_log_probabilities(model, ids)[range(len(ids) - 1), ids[1:]].numpy()


def random_words(rng, fewest, most):
    return " ".join(rng.choices(TEXT.split(), k=rng.randint(fewest, most)))


def write_records(name, *records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def read_lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def approximately(value, rel):
    """`pytest.approx` of a report, whose lists and dicts nest."""
    if isinstance(value, dict):
        return {key: approximately(item, rel) for key, item in value.items()}
    if isinstance(value, list):
        return [approximately(item, rel) for item in value]
    return pytest.approx(value, rel=rel, abs=1e-7) if isinstance(value, float) else value

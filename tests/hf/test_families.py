"""Masked and encoder-decoder models against the same models unpatched."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

from crossent.hf import patch
from hf.tiny import assert_same_step, batch, tiny
from hf.training import assert_same_training

T5 = {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_start_token_id": 1}
BART |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
FAMILIES = {
    "bert": (AutoModelForMaskedLM, {}),
    "roberta": (AutoModelForMaskedLM, {}),
    "xlm-roberta": (AutoModelForMaskedLM, {}),
    "distilbert": (AutoModelForMaskedLM, {"hidden_dim": 32}),
    "modernbert": (AutoModelForMaskedLM, {"num_hidden_layers": 2}),
    "t5": (AutoModelForSeq2SeqLM, T5),
    "mt5": (AutoModelForSeq2SeqLM, T5),
    "bart": (AutoModelForSeq2SeqLM, BART),
    "mbart": (AutoModelForSeq2SeqLM, BART),
    "whisper": (AutoModelForSpeechSeq2Seq, BART | {"num_mel_bins": 4, "max_source_positions": 5}),
}


def model_of(kind):
    auto, options = FAMILIES[kind]
    model = tiny(kind, auto.from_config, **options)
    for name, bias in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("bias"):  # so that none can be left out unnoticed
            bias.data.normal_(std=0.3)
    return model


def batch_for(kind, rows=3):
    inputs = batch(rows=rows)
    if FAMILIES[kind][0] is AutoModelForMaskedLM:
        return inputs
    targets = batch(1, rows)
    target = {"labels": targets["labels"][:, 1:], "decoder_input_ids": targets["input_ids"][:, :-1]}
    if kind == "whisper":
        inputs = {"input_features": torch.arange(rows * 40.0).cos().reshape(rows, 4, 10)}
    return inputs | {name: values.contiguous() for name, values in target.items()}


@pytest.mark.parametrize("kind", FAMILIES)
def test_same_loss_and_gradients(kind):
    inputs = batch_for(kind)
    inputs.pop("decoder_input_ids", None)  # The model makes them from the labels.
    assert_same_step(patch(model_of(kind)), model_of(kind), inputs)


@pytest.mark.parametrize(
    ("kind", "smoothing"), [*[(kind, 0.0) for kind in FAMILIES], ("bert", 0.1), ("bart", 0.1)]
)
def test_trainer(kind, smoothing, tmp_path):
    options = {"make_batch": partial(batch_for, kind), "label_smoothing_factor": smoothing}
    assert_same_training(patch(model_of(kind)), model_of(kind), tmp_path, **options)


def test_compile():
    torch.compiler.reset()
    model = patch(model_of("bart"))
    model.compile(backend="aot_eager")  # The graph breaks at the model's nn.CrossEntropyLoss.
    assert_same_step(model, model_of("bart"), batch_for("bart"))

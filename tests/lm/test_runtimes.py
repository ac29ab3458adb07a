"""The real llama.cpp and ONNX Runtime, against their own plain calls and against Transformers."""

import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic

from crossent.evaluate import score_text
from crossent.evaluate.language_model import heads
from lm.formats import llama, write_gguf, write_onnx
from lm.tiny import (
    TEXT,
    byte_level_tokenizer,
    chat_tokenizer,
    encode,
    language_model,
    own_log_probabilities,
    own_surprisal,
)

llama_cpp = pytest.importorskip("llama_cpp")

TOKENIZER = chat_tokenizer()
DOCUMENTS = [
    TEXT + "床<|end|>",
    {"prompt": "The cat", "completion": " sat on"},
    {"prompt": "So", "choices": [" A", " B", " dog left"], "answer": 1},
    {"messages": [{"role": "user", "content": "Who"}, {"role": "assistant", "content": "cat"}]},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The same model in each format, as a repository on the Hub has them."""
    folder = tmp_path_factory.mktemp("formats")
    (folder / "onnx").mkdir()
    for part in (llama(), TOKENIZER):
        part.save_pretrained(folder)
    write_gguf(folder / "f32.gguf", llama(), TOKENIZER)
    write_onnx(folder / "onnx/cached.onnx", llama())
    write_onnx(folder / "onnx/fixed.onnx", llama(), length=32)
    return folder


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(heads, "_LOGITS_IN_A_PIECE", 272 * 7)


@pytest.mark.parametrize(
    ("file", "dtype", "runtime", "tolerance"),
    [
        # llama.cpp keeps its cache in float16.
        ("f32.gguf", "F32", f"llama-cpp-python {version('llama-cpp-python')}", 1e-3),
        ("onnx/cached.onnx", "float32", f"ONNX Runtime {version('onnxruntime')}", 1e-5),
        ("onnx/fixed.onnx", "float32", f"ONNX Runtime {version('onnxruntime')}", 1e-5),
    ],
)
def test_first_or_second_it_is_the_same_model(folder, file, dtype, runtime, tolerance):
    expected = score_text(folder, DOCUMENTS, against=folder / file)
    alone = score_text(folder / file, DOCUMENTS)
    for found in (alone, expected.against):
        assert (found.dtype, found.runtime) == (dtype, runtime)
        assert found.size_on_disk == (folder / file).stat().st_size
        for one, other in zip(found.by_document, expected.by_document, strict=True):
            assert one.tokens.ids.tolist() == other.tokens.ids.tolist()
            assert one.tokens.edges.tolist() == other.tokens.edges.tolist()
            np.testing.assert_allclose(one.surprisal, other.surprisal, rtol=tolerance)
        nats = expected.by_document[2].choice_nats
        assert found.by_document[2].choice_nats == pytest.approx(nats, rel=tolerance)
    assert (alone.scored_bytes, alone.context) == (expected.scored_bytes, 32)
    assert expected.against.kl_maximum < tolerance**2


def test_a_quantised_file_over_several_calls(tmp_path):
    model, text = llama(max_position_embeddings=1024), TEXT * 13
    path = write_gguf(tmp_path / "q8.gguf", model, TOKENIZER, quantised=True)
    ids = [0, *encode(TOKENIZER, text)]
    peer = llama_cpp.Llama(path, n_ctx=1024, logits_all=True, verbose=False)
    peer.eval(ids[:-1])
    q = torch.tensor(peer.scores[: len(ids) - 1]).double().log_softmax(-1)
    peer.close()
    p = own_log_probabilities(model, ids)
    found = score_text(model, text, tokenizer=TOKENIZER, against=path).against
    assert (found.dtype, len(ids) > 512) == ("Q8_0", True)
    assert found.nats == pytest.approx(-q[range(len(q)), ids[1:]].sum().item(), rel=1e-6)
    divergence = (p.exp() * (p - q)).sum(-1)
    np.testing.assert_allclose(found.by_document[0].divergence, divergence, rtol=1e-3)


def test_the_llama_cpp_protocol_with_a_files_own_bos(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", llama(), TOKENIZER, adds_bos=True)
    ids = [0, *encode(TOKENIZER, TEXT.removesuffix("\n"))]
    chunks = [[0, *ids[start + 1 : start + 10]] for start in range(0, len(ids) - 9, 10)]
    nats = np.concatenate([own_surprisal(llama(), chunk)[5:] for chunk in chunks])
    result = score_text(path, TEXT, protocol="llama.cpp", context=10)
    assert result.scored_tokens == len(nats) == 4 * len(chunks)
    assert result.nats == pytest.approx(nats.sum(), rel=1e-4)


def test_padding_is_no_other_vocabulary(folder, tmp_path):
    padded = llama()
    padded.resize_token_embeddings(288, mean_resizing=False)
    path = write_gguf(tmp_path / "padded.gguf", padded, TOKENIZER)
    ids = [0, *encode(TOKENIZER, TEXT[:30])]
    for first, second in ((folder, path), (path, folder)):
        assert score_text(first, TEXT[:30], against=second).against.kl_maximum < 1e-6
    found = score_text(llama(), TEXT[:30], tokenizer=TOKENIZER, against=padded).against
    assert found.kl_maximum < 1e-9
    assert found.nats == pytest.approx(own_surprisal(padded, ids).sum(), rel=1e-6)
    foreign = write_gguf(tmp_path / "b.gguf", llama(), byte_level_tokenizer("other words " * 9))
    with pytest.raises(ValueError, match="different vocabularies: token 257"):
        score_text(folder, TEXT, against=foreign)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_the_real_type_is_named(folder, tmp_path):
    quantize_dynamic(folder / "onnx/cached.onnx", tmp_path / "int8.onnx")
    outside = {"save_as_external_data": True, "location": "weights", "size_threshold": 1000}
    onnx.save(onnx.load(folder / "onnx/cached.onnx"), tmp_path / "outside.onnx", **outside)
    dynamic = torch.ao.quantization.quantize_dynamic(llama(), {torch.nn.Linear}, dtype=torch.qint8)
    candidates = [tmp_path / "int8.onnx", tmp_path / "outside.onnx", dynamic]
    int8, outside, dynamic = score_text(folder, TEXT, against=candidates).comparisons
    assert ("int8" in int8.dtype, dynamic.dtype) == (True, "qint8 and float32")
    assert outside.size_on_disk > (tmp_path / "weights").stat().st_size > int8.size_on_disk
    assert outside.kl_divergence < 1e-10 < 1e-6 < int8.kl_divergence < 1e-2


def test_mistakes(run, folder):
    for name in ("f32.gguf", "onnx/cached.onnx"):
        cut = Path(name).name
        Path(cut).write_bytes((folder / name).read_bytes()[:20_000])
        assert f"cannot load {cut}" in run(cut, "text.txt", status=2)
        assert "cannot be replayed" in run(str(folder / name), "text.txt", "--save", "r", status=2)
        assert "--dtype is for" in run(cut, "text.txt", "--dtype", "float16", status=2)
    assert "No such file" in run(str(folder), "text.txt", "--against", "absent.gguf", status=2)
    shutil.copy(folder / "onnx/cached.onnx", "bare.onnx")
    assert "--tokenizer" in run("bare.onnx", "text.txt", status=2)
    borrowing = run(str(folder / "f32.gguf"), "text.txt", "--against", "bare.onnx", "--json")
    assert borrowing["against"]["kl_divergence"] < 1e-6
    masked = write_onnx("bert.onnx", language_model("bert", vocab_size=272), length=8)
    assert "not a causal model" in run(masked, "text.txt", "--tokenizer", str(folder), status=2)


@pytest.mark.parametrize(
    ("file", "package", "extra"),
    [("f32.gguf", "llama_cpp", "gguf"), ("onnx/fixed.onnx", "onnxruntime", "onnx")],
)
def test_without_an_extra_the_message_names_it(run, folder, monkeypatch, file, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"crossent.evaluate.language_model.runtimes.{extra}", False)
    assert f'pip install ".[{extra}]"' in run(str(folder / file), "text.txt", status=2)

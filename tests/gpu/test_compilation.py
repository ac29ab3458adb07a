"""Every kind of kernel compiles for A100 and H100, to the machine code that it was written for."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import crossent
from crossent.frameworks.engine import Plan
from crossent.frameworks.torch.products import CudaDevice

pytest.importorskip("triton")
from gpu_compiler import compile_kernel, loops_of, spilled_bytes
from interpreter import launching_with

# No kernel runs, so results hold anything, and the logits take no memory.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROWS = 8192
CAPPED = {"softcap": 30.0, "temperature": 0.7}


def logits_and_labels(classes, dtype=torch.bfloat16, rows=ROWS):
    labels = torch.zeros(rows, dtype=torch.int64)
    labels[0] = -100
    return torch.empty(rows, classes, dtype=dtype), labels


@contextmanager
def compiling(capability):
    """Compile each kernel in place of running it."""
    kernels = []

    def run(launch, values):
        kernels.append((launch.variant, compile_kernel(launch, capability)))

    with launching_with(run):
        yield kernels


def differentiate(function, *arrays, **options):
    leaves = [array.requires_grad_() for array in arrays if array.is_floating_point()]
    results = function(*arrays, **options)
    results = results[:3] if isinstance(results, tuple) else [results]
    torch.autograd.grad(results, leaves, [torch.empty_like(result) for result in results])


def run_every_task(logits, labels):
    """Between them these use each measure, statistic, full-size result and kind of input."""
    everything = {"label_smoothing": 0.1, "z_loss": 1e-4, **CAPPED}
    everything["class_weights"] = torch.ones(logits.shape[-1])
    crossent.softmax(logits)
    crossent.log_softmax(logits, base=2)
    crossent.softmax_cross_entropy_and_grad(logits, labels, **everything)
    crossent.softmax_cross_entropy(logits, labels, class_weights=everything["class_weights"])
    other = torch.empty_like(logits)
    differentiate(crossent.token_stats, logits, labels)
    differentiate(crossent.softmax_cross_entropy, logits, other, reduction="sum", **everything)
    differentiate(crossent.softmax_kl_divergence, logits, other, q_softcap=30.0)
    temperatures, ids = torch.ones(labels.shape), labels[..., None].expand(*labels.shape, 2)
    differentiate(crossent.softmax_js_divergence, logits, other, mask=labels >= 0)
    differentiate(
        lambda x, t: crossent.softmax_cross_entropy(x, labels, temperature=t, focal_gamma=2),
        logits,
        temperatures,
    )
    differentiate(crossent.log_probs_at, logits, ids.clamp(min=-1))
    crossent.sigmoid_cross_entropy_and_grad(
        logits, other, positive_weight=everything["class_weights"], focal_gamma=1.5
    )


LAYOUTS = {
    "few classes": lambda: logits_and_labels(10, torch.float32),
    "one block": lambda: logits_and_labels(1000, torch.float16),
    "strips and edges": lambda: logits_and_labels(50_257),
    "channels first": lambda: (
        torch.empty(8, 70, 1024).mT,
        torch.zeros(8, 1024, dtype=torch.int64),
    ),
    "parts": lambda: logits_and_labels(1_000_001, torch.float32, rows=2),
}


@pytest.mark.parametrize(
    ("layout", "capability"),
    [*((name, 90) for name in LAYOUTS), ("strips and edges", 80), ("few classes", 80)],
)
def test_every_task_compiles_and_keeps_to_its_registers(layout, capability):
    with compiling(capability) as kernels:
        run_every_task(*LAYOUTS[layout]())
    filled = {one for variant, _ in kernels for one in getattr(variant.job, "per_class", ())}
    assert len(filled) >= 5
    for variant, compiled in kernels:
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        # With every option at once, the assembler may trade a few registers for occupancy.
        assert spilled_bytes(compiled) <= 32, variant


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("classes", "dtype", "most"),
    [
        (32_000, torch.bfloat16, 20),
        (50_257, torch.bfloat16, 20),
        (131_073, torch.float16, 20),
        (50_257, torch.float32, 40),
    ],
)
def test_the_loss_streams_whole_vectors(classes, dtype, most, capability):
    """`most` instructions a class are what an H100 issues while its memory delivers that class."""
    with compiling(capability) as kernels:
        crossent.softmax_cross_entropy_and_grad(*logits_and_labels(classes, dtype))
        differentiate(crossent.softmax_cross_entropy, *logits_and_labels(classes, dtype))
    streaming = [
        (variant, compiled) for variant, compiled in kernels if variant.primary is not None
    ]
    assert len(streaming) == 3
    for variant, compiled in streaming:
        assert spilled_bytes(compiled) == 0
        loops = [loop for loop in loops_of(compiled) if any("LDG" in line for line in loop)]
        assert loops
        for loop in loops:
            assert all(".128" in line for line in loop if "LDG" in line or "STG" in line)
            assert not any("BAR" in line for line in loop)
            assert len(loop) <= most * variant.shape.points * variant.shape.vector


def test_a_divergence_spares_the_float64_units():
    """GeForce cards have one for every 64 float32 ones."""
    logits, _ = logits_and_labels(50_257, torch.float32)
    with compiling(89) as kernels:
        crossent.softmax_kl_divergence(logits, torch.empty_like(logits))
    variant, compiled = kernels[0]
    (loop,) = (loop for loop in loops_of(compiled) if any("LDG" in line for line in loop))
    wide = [line for line in loop if re.search(r"\bD(ADD|MUL|FMA|SETP)|F64", line)]
    assert len(wide) < 3 * variant.shape.points * variant.shape.vector


def test_a_new_row_count_compiles_nothing():
    with compiling(90) as kernels:
        for rows in (1, 2, 16, 17, 1000, 4097):
            logits, labels = logits_and_labels(1000, rows=rows + 1)
            labels[1] = -100
            crossent.softmax_cross_entropy_and_grad(logits[1:], labels[rows % 2 :][:rows])
    assert len({compiled.hash for _, compiled in kernels}) == len(kernels) // 6


@pytest.mark.parametrize("everything", [False, True])
def test_a_fused_layer_fits_an_h100(everything):
    layer = [torch.empty(size, 256, dtype=torch.bfloat16) for size in (512, 1001)]
    labels, options = torch.zeros(512, dtype=torch.int64), {}
    if everything:
        options = {"label_smoothing": 0.1, "z_loss": 1e-4, "temperature": 0.7}
        options |= {"bias": torch.empty(1001), "class_weights": torch.ones(1001)}
    with (
        compiling(90) as kernels,
        mock.patch.object(CudaDevice, "product", lambda _, a, b, dtype: a @ b),
    ):
        differentiate(
            lambda *a: crossent.linear_cross_entropy_and_stats(*a, **options)[0], *layer, labels
        )
        differentiate(crossent.linear_token_stats, *layer, labels, bias=options.get("bias"))
    products = [compiled for variant, compiled in kernels if variant.multiplies]
    assert len(products) == 3
    for compiled in products:
        assert "wgmma" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= 227 << 10
        assert "convert_layout" not in "".join(
            re.findall(r".*tensor<128x\d{3}x.*", compiled.asm["ttgir"])
        )
    assert everything or spilled_bytes(products[0]) <= 32


@pytest.mark.parametrize("capability", [80, 90])
def test_the_functions_of_probabilities_compile(capability):
    p, q = torch.empty(2, ROWS, 1000)
    with compiling(capability) as kernels, mock.patch.object(Plan, "_raise_error"):
        differentiate(crossent.kl_divergence, p, q)
        differentiate(crossent.information, p.bfloat16(), base=2)
    assert sum(variant.primary is not None for variant, _ in kernels) == 4
    assert not any(spilled_bytes(compiled) for _, compiled in kernels)

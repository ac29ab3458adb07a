"""A variant's Triton kernel: the one program, run on symbolic values, and compiled."""

import hashlib
import linecache
from functools import cache
from typing import Any

import triton
import triton.language as tl

from crossent.core.program import evaluate
from crossent.kernels.gpu.frame import RESULT, Frame, Variant
from crossent.kernels.gpu.tiles import ClassTile, PartsTile

# Contraction would round `a * s - b * s` once on one side and twice on the other, and the KL
# divergence of equal logits would not be 0.
OPTIONS = {"enable_fp_fusion": False, "num_stages": 1}


def kernel_source(variant: Variant) -> str:
    frame, task = Frame(variant), variant.task
    tile: Any
    if "logits" not in frame.arguments:
        tile = PartsTile(frame)
    else:
        tile = ClassTile(frame, fills=task.fill is not None)
    results, formula = evaluate(tile, task)
    for measure, value in results.items():
        name = RESULT + measure
        if measure == "peak_index":
            value = value + frame.first_class
        address = frame.address(name, frame.offset(name), frame.column(frame.part, "int64"))
        frame.store(name, address, value, frame.exists & (frame.strip == 0))
    if formula is not None:
        tile.fill(formula)
    integers = [f"{name}: tl.int64" for name in variant.parameters()]
    return f"def crossent_rows({', '.join([*frame.arguments, *integers])}):\n{frame.source.text()}"


@cache
def kernel_of(variant: Variant) -> Any:
    """Triton compiles it at its first launch on each device, and keeps the result on disk."""
    text = kernel_source(variant)
    # Triton reads a function's source through `inspect`, which looks in this cache.
    filename = f"<crossent kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, filename, "exec"), scope)
    # Triton would compile again whenever an integer or an address became a multiple of 16.
    unaligned = [argument.name for argument in variant.arguments if not argument.aligned]
    return triton.jit(scope["crossent_rows"], do_not_specialize=unaligned + variant.parameters())


def launch(variant: Variant, grid: tuple[int, int], arguments: list[Any]) -> None:
    """Queue the kernel on the current device's current stream."""
    kernel_of(variant)[grid](*arguments, num_warps=variant.shape.warps, **OPTIONS)

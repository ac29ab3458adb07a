"""A variant's Triton kernel: the one program, run on symbolic values, and compiled."""

import hashlib
import linecache
from functools import cache, partial
from typing import Any

import triton
import triton.language as tl

from crossent.formulas.operands import Holds
from crossent.formulas.program import Program
from crossent.formulas.rows import counted
from crossent.formulas.scopes import Row
from crossent.formulas.statistics import PeakIndex, learn, merge
from crossent.kernels.gpu.frame import NUMBER, Frame, Role, Slot, Totals, Variant
from crossent.kernels.gpu.tiles import ClassTile, PartsTile, RowTile, TotalsTile

# Contraction would round `a * s - b * s` once on one side and twice on the other, and the KL
# divergence of equal logits would not be 0.
OPTIONS = {"enable_fp_fusion": False, "num_stages": 1}


def kernel_source(variant: Variant) -> str:
    frame = Frame(variant)
    if isinstance(variant.job, Totals):
        _record_totals(frame, variant.job)
    else:
        _record_program(frame, variant.job)
    parameters = [
        slot.name + ": tl.int64" * (stored == NUMBER and slot.operand.holds is Holds.INDEX)
        for slot, stored, *_ in variant.arguments
    ]
    parameters += [f"{name}: tl.int64" for name in variant.parameters()]
    return f"def crossent_rows({', '.join(parameters)}):\n{frame.source.text()}"


def _record_program(frame: Frame, program: Program) -> None:
    tile: Any
    if frame.lead is not None:
        tile = ClassTile(frame, fills=bool(program.per_class))
    else:
        tile = PartsTile(frame) if program.sweeps else RowTile(frame)
    row = Row(tile, program.given)
    if (counts := counted(row)) is not None:
        tile.read = tile.read & counts
    if isinstance(tile, PartsTile):
        learn(row, tile.merge_parts(partial(merge, row)))
        program = program._replace(sweeps=())
    for result, value in program.measure(row).items():
        slot = Slot(result, Role.RESULT)
        if isinstance(result, PeakIndex) and frame.lead is not None:
            value = value + frame.first_class
        address = frame.address(slot, frame.offset(slot), frame.column(frame.part, "int64"))
        frame.store(slot, address, value, frame.exists & (frame.strip == 0))
    if program.per_class:
        tile.fill(lambda point: program.fill(row, point))


def _record_totals(frame: Frame, job: Totals) -> None:
    row = Row(TotalsTile(frame), job.given)  # type: ignore[arg-type]
    for slot in frame.arguments:
        if slot.role is Role.RESULT:
            address = frame.address(slot, frame.column(0, "int64"))
            frame.store(slot, address, row[slot.operand], frame.place == 0)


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
    unaligned = [argument.slot.name for argument in variant.arguments if not argument.aligned]
    return triton.jit(scope["crossent_rows"], do_not_specialize=unaligned + variant.parameters())


def launch(variant: Variant, grid: tuple[int, int], arguments: list[Any]) -> None:
    """Queue the kernel on the current device's current stream."""
    kernel_of(variant)[grid](*arguments, num_warps=variant.shape.warps, **OPTIONS)

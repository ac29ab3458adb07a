"""Writes the Triton kernel of a variant, by running its program on symbolic values."""

import hashlib
import linecache
from functools import cache, partial
from typing import Any

import triton
import triton.language as tl

from crossent.formulas.program import Program
from crossent.formulas.rows import counted
from crossent.formulas.scopes import Row
from crossent.formulas.statistics import PeakIndex, merge, store_statistics
from crossent.kernels.gpu.frame import Frame
from crossent.kernels.gpu.product import for_each_block
from crossent.kernels.gpu.source import INT32, INT64, Source
from crossent.kernels.gpu.tiles import ClassTile, PartsTile, RowTile, TotalsTile
from crossent.kernels.gpu.variant import NUMBER, TYPES, GpuVariant, Role, Slot, TotalsJob


def kernel_source(variant: GpuVariant) -> str:
    """The kernel as the text of a Python function."""
    source = Source()
    job = variant.job
    ids = [source.value(f"tl.program_id({axis})", INT32) for axis in (0, 1)]
    if isinstance(job, TotalsJob):
        _record_totals(job, Frame(source, variant, *ids))
    elif variant.multiplies:
        for_each_block(source, variant, partial(_record_program, job))
    elif variant.primary is not None:
        _record_program(job, ClassTile(Frame(source, variant, *ids), writes=bool(job.per_class)))
    else:
        _record_program(job, (PartsTile if job.sweeps else RowTile)(Frame(source, variant, *ids)))
    parameters = [
        f"{slot.name}: tl.{TYPES[slot.operand.value_type]}" if stored == NUMBER else slot.name
        for slot, stored, *_ in variant.arguments
    ]
    parameters += [f"{name}: tl.int64" for name in variant.parameters()]
    return f"def crossent_rows({', '.join(parameters)}):\n{source.text()}"


def _record_program(program: Program, tile: Any) -> None:
    frame = tile.frame
    row = Row(tile, program.given)
    if (counts := counted(row)) is not None:
        tile.read = tile.read & counts
    if isinstance(tile, PartsTile):
        store_statistics(row, tile.merge_parts(partial(merge, row)))
        program = program._replace(sweeps=())
    for result, value in program.per_row_results(row).items():
        slot = Slot(result, Role.RESULT)
        if isinstance(result, PeakIndex) and frame.primary is not None:
            value = value + frame.first_class
        address = frame.address(slot, frame.offset(slot), frame.column(frame.part, INT64))
        frame.store(slot, address, value, frame.exists & (frame.strip == 0))
    if program.per_class:
        tile.write_per_class(lambda point: program.per_class_results(row, point))


def _record_totals(job: TotalsJob, frame: Frame) -> None:
    row = Row(TotalsTile(frame), job.given)  # type: ignore[arg-type]
    for slot in frame.arguments:
        if slot.role is Role.RESULT:
            address = frame.address(slot, frame.column(frame.part, INT64))
            frame.store(slot, address, row[slot.operand], frame.place == 0)


@cache
def kernel_of(variant: GpuVariant) -> Any:
    """The kernel as a `triton.jit` function, which Triton compiles once and caches on disk."""
    text = kernel_source(variant)
    # Triton reads a function's source through `inspect`, which looks in this cache.
    filename = f"<crossent kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, filename, "exec"), scope)
    # Triton would compile again whenever an integer or an address became a multiple of 16.
    unaligned = [argument.slot.name for argument in variant.arguments if not argument.aligned]
    return triton.jit(scope["crossent_rows"], do_not_specialize=unaligned + variant.parameters())

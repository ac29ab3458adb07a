"""Time, peak memory and gradient error on a GPU, beside PyTorch and the fused kernels installed.

The cases run in a second process. A kernel's illegal access ends that process's use of the GPU, so
a new one then goes on without that contender.
"""

import argparse
import importlib
import math
import multiprocessing
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy

import crossent
from benchmarks.timing import print_table, race

CLASSES = [32_000, 50_257, 128_256, 262_144]
LAYERS = ["768x50257", "896x151936", "2304x256000", "4096x128256", "4096x4096x128256"]
JOBS = ("loss", "gradient", "linear")
HEADER = [
    "contender",
    "ms",
    "time / crossent's",
    "time / ceiling",
    "MiB beyond the gradients",
    "gradient error",
    "note",
]
CHECKED_ROWS = 256
"""Of the gradient by logits or hidden states. The weight's is checked whole."""
HALF_TURN = {"loss": 0.02, "gradient": 0.02, "linear": 0.1}
"""Seconds. A GPU takes that long to slow down to its power limit under matrix products."""
SMALL_WORKSPACE, LARGE_WORKSPACE = 256 << 20, 8 << 30


class Case(NamedTuple):
    job: str
    tokens: int
    hidden: int | None
    classes: int

    def __str__(self) -> str:
        sizes = [self.tokens, *filter(None, [self.hidden]), self.classes]
        return f"{self.job}, {' x '.join(f'{size:,}' for size in sizes)}"


def imported(module: str, name: str) -> Callable[..., Any]:
    """A peer's function, imported at its first call so that a failure is that peer's alone."""
    return lambda *arguments: getattr(importlib.import_module(module), name)(*arguments)


def unfused(logits, labels):
    return cross_entropy(logits.float(), labels)


def unfused_linear(hidden, weight, labels):
    return unfused(hidden @ weight.T, labels)


def losses(job: str) -> dict[str, Callable[..., Any]]:
    """Each takes the arrays and the labels, and gives the mean loss. Peers keep their defaults."""
    liger = "liger_kernel.transformers.functional"
    if job != "linear":
        return {
            "crossent": crossent.softmax_cross_entropy,
            "PyTorch": unfused,
            "PyTorch, not widened": cross_entropy,
            "torch.compile": torch.compile(unfused, dynamic=False),
            "Liger": imported(liger, "liger_cross_entropy"),
            "quack": imported("quack.cross_entropy", "cross_entropy"),
        }
    return {
        "crossent": crossent.linear_cross_entropy,
        "crossent, small workspace": partial(
            crossent.linear_cross_entropy, workspace=SMALL_WORKSPACE
        ),
        "crossent, large workspace": partial(
            crossent.linear_cross_entropy, workspace=LARGE_WORKSPACE
        ),
        "PyTorch": unfused_linear,
        "torch.compile": torch.compile(unfused_linear, dynamic=False),
        "Liger": imported(liger, "liger_fused_linear_cross_entropy"),
        "Cut Cross-Entropy": imported("cut_cross_entropy", "linear_cross_entropy"),
        "quack": imported("quack.linear_cross_entropy", "chunked_linear_cross_entropy"),
    }


def contenders(job: str, arrays: list[torch.Tensor], labels: torch.Tensor) -> dict[str, Any]:
    """Calls that give the gradients, if the job has any. The ceiling comes last."""

    def step(loss):
        if job == "loss":
            loss(*arrays, labels)
            return ()
        leaves = [array.detach().requires_grad_() for array in arrays]
        return torch.autograd.grad(loss(*leaves, labels), leaves)

    calls = {name: partial(step, loss) for name, loss in losses(job).items()}
    if job == "gradient":
        fused = crossent.softmax_cross_entropy_and_grad
        calls["crossent, without autograd"] = lambda: fused(*arrays, labels)[1:]
    return calls | ceiling(job, arrays)


def ceiling(job: str, arrays: list[torch.Tensor]) -> dict[str, Any]:
    def copy(source):
        source.clone()
        return ()

    def multiply(hidden, weight):
        logits = hidden @ weight.T
        logits @ weight, logits.T @ hidden
        return ()

    if job == "linear":
        # Whole 64-class blocks only: cuBLAS is slow on odd sizes, which would flatter the others.
        hidden, weight = arrays
        return {
            "three matmuls": partial(multiply, hidden, weight[: len(weight) // 64 * 64 or None])
        }
    if job == "loss":  # A copy reads and writes, so half of one moves the bytes that a loss reads.
        return {"half a copy": partial(copy, arrays[0].flatten()[: arrays[0].numel() // 2])}
    return {"a copy": partial(copy, arrays[0])}


def make_input(case: Case, dtype: torch.dtype, device: str):
    torch.manual_seed(0)
    normal = partial(torch.randn, dtype=dtype, device=device)
    if case.hidden is None:
        arrays = [normal(case.tokens, case.classes).mul_(3)]
    else:
        weight = normal(case.classes, case.hidden).mul_(3 / math.sqrt(case.hidden))
        arrays = [normal(case.tokens, case.hidden), weight]
    return arrays, torch.randint(case.classes, (case.tokens,), device=device)


def exact_gradients(arrays: list[torch.Tensor], labels: torch.Tensor) -> list[torch.Tensor]:
    """In float64, a few rows at a time."""
    layer = [weight.double().requires_grad_() for weight in arrays[1:]]
    checked = []
    for start in range(0, len(labels) if layer else 1, CHECKED_ROWS):
        rows = arrays[0][start : start + CHECKED_ROWS].double().requires_grad_()
        logits = rows @ layer[0].T if layer else rows
        total = cross_entropy(logits, labels[start : start + CHECKED_ROWS], reduction="sum")
        (total / len(labels)).backward()
        checked = checked or [rows.grad]
    return checked + [weight.grad for weight in layer]


def error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found[: len(exact)] - exact).norm() / exact.norm())


def seconds_a_call(call: Callable[[], Any], device: str, seconds: float) -> float:
    """Calls are queued back to back, as in training, so the host's time shows if it is longer."""
    return race({"": call}, 1, torch.get_device_module(device).synchronize, seconds)[""]


def examine(call: Callable[[], Any], exact: list[torch.Tensor], device: str) -> list[str]:
    """The cells for memory and error."""
    memory = "-"
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients = call()
        peak = torch.cuda.max_memory_allocated() - before
        memory = f"{(peak - sum(gradient.nbytes for gradient in gradients)) / 2**20:,.0f}"
    else:
        gradients = call()
    errors = [f"{error(*pair):.1e}" for pair in zip(gradients, exact, strict=False)]
    return [memory, ", ".join(errors) or "-"]


def run_case(case: Case, options: argparse.Namespace, crashed: list[str], running: Any) -> None:
    """Print a case's table. `running` holds the name of the contender whose turn it is."""
    device = options.device
    originals, labels = make_input(case, getattr(torch, options.dtype), device)
    exact = [] if case.job == "loss" else exact_gradients(originals, labels)
    arrays = [array.clone() for array in originals]
    calls = contenders(case.job, arrays, labels)
    notes = dict.fromkeys(crashed, "failed: ended its process")
    cells, times = {}, {name: [] for name in calls if name not in crashed}

    for turn in range(-1, options.rounds):
        # A GPU's clock follows its recent load, so none may always come after the same one.
        for name in random.Random(turn).sample([*times], len(times)):
            running.value = name.encode()
            try:
                if turn < 0:
                    calls[name]()  # Compiles.
                    if not all(map(torch.equal, arrays, originals)):
                        notes[name] = "overwrites its input"
                    restore(arrays, originals)
                    cells[name] = examine(calls[name], exact, device)
                else:
                    times[name].append(seconds_a_call(calls[name], device, HALF_TURN[case.job]))
            except Exception as failure:
                reason = " ".join(f"{type(failure).__name__}: {failure}".split())[:100]
                missing = isinstance(failure, ModuleNotFoundError)
                notes[name] = f"not installed ({failure.name})" if missing else f"failed: {reason}"
                del times[name]
            restore(arrays, originals)
            torch.get_device_module(device).synchronize()
    running.value = b""

    medians = {name: statistics.median(found) for name, found in times.items()}
    ours, best = (medians.get(name, math.nan) for name in ("crossent", [*calls][-1]))

    def row(name: str) -> list[str]:
        if name not in medians:
            return [name, *"-----", notes[name]]
        seconds = medians[name]
        ratios = f"{seconds / ours:.2f}", f"{seconds / best:.2f}"
        return [name, f"{seconds * 1e3:.4g}", *ratios, *cells[name], notes.get(name, "")]

    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    title = f"{case}, {options.dtype}, {hardware}, PyTorch {torch.__version__}"
    print_table(title, HEADER, map(row, calls))


def restore(arrays: list[torch.Tensor], originals: list[torch.Tensor]) -> None:
    for array, original in zip(arrays, originals, strict=True):
        array.copy_(original)


def run_cases(
    cases: list[Case], options: argparse.Namespace, crashed: list[str], running: Any, done: Any
) -> None:
    for case in cases[done.value :]:
        torch.compiler.reset()  # It would give up after eight shapes.
        run_case(case, options, crashed, running)
        done.value, crashed = done.value + 1, []


def run_apart(cases: list[Case], options: argparse.Namespace) -> list[Case]:
    """Gives the cases that have no table."""
    context = multiprocessing.get_context("spawn")
    done, crashed, failed = context.Value("i", 0, lock=False), defaultdict(list), []
    while done.value < len(cases):
        running = context.Array("c", 64, lock=False)
        arguments = cases, options, crashed[done.value], running, done
        process = context.Process(target=run_cases, args=arguments)
        process.start()
        process.join()
        if running.value:
            crashed[done.value].append(running.value.decode())
        elif done.value < len(cases):
            failed.append(cases[done.value])
            done.value += 1
    return failed


def layer(text: str) -> tuple[int, ...]:
    *tokens, hidden, classes = map(int, text.split("x"))
    return hidden, classes, *tokens


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--classes", nargs="+", type=int, default=CLASSES)
    parser.add_argument(
        "--layers",
        nargs="+",
        type=layer,
        default=[*map(layer, LAYERS)],
        metavar="[TOKENSx]HIDDENxCLASSES",
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this command out"
    )
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; `python -m benchmarks` measures the CPU")
    if min(options.tokens, options.rounds, *options.classes, *map(min, options.layers)) < 1:
        parser.error("sizes and rounds must be positive")
    widths = [(None, classes) for classes in options.classes]
    cases = [
        Case(job, *tokens or [options.tokens], hidden, classes)
        for job in options.jobs
        for hidden, classes, *tokens in (options.layers if job == "linear" else widths)
    ]
    if failed := run_apart(cases, options):
        sys.exit(f"No table for: {'; '.join(map(str, failed))}")


if __name__ == "__main__":
    main()

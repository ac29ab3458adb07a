"""`Trainer` steps of examples/finetune.py, patched and not: losses, time and peak memory.

It takes the example's options. Peak memory belongs to a process, so each model has its own. They
take turns, a step at a time, so both meet the same noise.
"""

import contextlib
import io
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

from benchmarks.timing import print_table


class Run(NamedTuple):
    losses: list[float]
    seconds: float
    """The median of the steps."""
    mib: float


def peak_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def train(arguments: list[str], my_turn: Any, other_turn: Any) -> Run:
    from transformers import TrainerCallback

    from examples.finetune import finetune, parse_arguments

    options, seconds = parse_arguments(arguments), []

    class TakeTurns(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            my_turn.acquire()
            time.sleep(0.2)  # for the other's threads to stop spinning
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.start)
            other_turn.release()

    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            *steps, _ = finetune(options, TakeTurns()).state.log_history
    finally:  # after a failure, the other must not wait
        for _ in range(options.steps):
            other_turn.release()
    return Run([step["loss"] for step in steps], statistics.median(seconds), peak_mib())


def main() -> None:
    from examples.finetune import parse_arguments

    arguments, spawn = sys.argv[1:], get_context("spawn")
    options = parse_arguments(arguments)
    with spawn.Manager() as manager, ProcessPoolExecutor(2, mp_context=spawn) as pool:
        first, second = manager.Semaphore(1), manager.Semaphore(0)
        jobs = [
            pool.submit(train, [*arguments, "--no-patch"], first, second),
            pool.submit(train, arguments, second, first),
        ]
        plain, patched = (job.result() for job in jobs)

    print_table(
        f"{options.steps} steps of {options.batch_size} x {options.length} tokens",
        ["model", "first loss", "last loss", "seconds a step", "peak MiB"],
        [
            [name, f"{losses[0]:.6f}", f"{losses[-1]:.6f}", f"{seconds:.2f}", f"{mib:,.0f}"]
            for name, (losses, seconds, mib) in {"unpatched": plain, "patched": patched}.items()
        ],
    )
    difference = max(abs(b / a - 1) for a, b in zip(plain.losses, patched.losses, strict=True))
    print(
        f"\n{plain.seconds / patched.seconds:.2f}x as fast, in {patched.mib / plain.mib:.2f} of "
        f"the memory. The losses differ by at most {difference:.1e}, relative."
    )
    # Only the unpatched head rounds its logits to bfloat16, whose steps are 2**-8.
    if not difference <= (2**-6 if options.bf16 else 1e-4):
        raise SystemExit("the losses are not the same")


if __name__ == "__main__":
    main()

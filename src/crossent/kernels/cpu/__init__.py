"""The CPU back end: the formulas as vector code, compiled by LLVM.

At call time, `calls.py` and `launch.py` match arrays to a kernel, which `library.py` loads or
compiles. The other modules mostly run only then, to *record* a kernel: their arithmetic on a
`Value` computes nothing, but appends an instruction. `kernel.py` records the loops over rows, and
`tile.py` and `layouts.py` those over classes.
"""

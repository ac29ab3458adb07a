"""Readers, which check a call's arguments and say what a kernel must compute for it.

Each public function has a reader. It is given an `Argument` for each array, and the options. It
returns a `Recipe`, or raises `ValueError`. Validation uses only shapes and types, so a reader runs
once for all the calls that have the same signature. Checks of values, such as that of the labels,
are left to the kernel.
"""

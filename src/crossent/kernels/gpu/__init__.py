"""The GPU back end: Triton kernels on PyTorch tensors.

At call time, `calls.py` replays a list of launches, which `passes.py` and `layout.py` have planned.
The kernels are not written by hand: `kernel.py` runs the formulas on the symbolic values of
`source.py`, which write Triton source as they go.

As in Triton, a *program* here is one instance of a kernel in its grid. The `Program` of `formulas/`
is what each of them runs.
"""

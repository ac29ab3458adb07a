"""The back ends, which run the formulas: `cpu/`, `gpu/` and `portable.py`.

Each gives a `Kernel` (see `stages.py`) for some wanted operands and some inputs. `linear/` builds
the `linear_*` functions on any of them.
"""

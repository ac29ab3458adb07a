"""Every formula, declared once and run by every back end.

Read `operands.py`, `scopes.py` and `statistics.py` for how a formula is declared; `sides.py` for
the softmax; and `measures.py`, `losses.py` and `reductions.py` for what is built from it.
`program.py` and `schedule.py` work out the loops that some results need, and `tile.py` is what a
back end must provide to run them.
"""

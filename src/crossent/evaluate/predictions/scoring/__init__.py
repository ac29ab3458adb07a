"""Scores the rows of a `Reading` in one pass, a block at a time, in little memory.

`rows.py` reads each block, with `scores.py` to check the scores and `label_sets.py` for multi-label
targets. `metrics.py` adds the blocks up into a `Score`, using `loss_sums.py` and `temperature.py`.
`comparison.py` takes the differences from another model, and `losses.py` keeps each row's loss.
"""

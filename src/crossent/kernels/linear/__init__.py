"""Measures of a linear layer's logits, and their gradients, without holding all the logits.

A pass multiplies some hidden states by the weights, which gives a *tile* of logits. It runs an
ordinary kernel on that tile, and multiplies the tile's gradient twice, for the gradients of the
hidden states and of the weights. Read `strategy.py`, `plan.py`, `limits.py` and `routes.py` first.
"""

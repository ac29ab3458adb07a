"""Measures of a linear layer's logits, and their gradients, a tile at a time."""

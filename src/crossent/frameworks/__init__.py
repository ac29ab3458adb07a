"""NumPy, PyTorch, JAX and TensorFlow.

Each has an `Arrays`, which handles its arrays, and an `Engine`, which picks the back end for a call
and makes it differentiable. `dispatch.py` sends a call to the right engine.
"""

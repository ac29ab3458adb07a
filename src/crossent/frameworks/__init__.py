"""NumPy, PyTorch, JAX and TensorFlow: the `Arrays` and the `Engine` of each."""

"""TensorFlow tensors."""

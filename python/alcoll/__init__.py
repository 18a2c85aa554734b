"""Collectives for PyTorch, TensorFlow, JAX and NumPy."""

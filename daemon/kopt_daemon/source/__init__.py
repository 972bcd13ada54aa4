"""Reads and edits CUDA source text: kernels, slices, annotations and launch sites."""

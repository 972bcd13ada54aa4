"""Runs host code with no GPU, against a CUDA runtime that only records its calls."""

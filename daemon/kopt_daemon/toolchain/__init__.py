"""The outside tools: NVRTC, nvcc, the host compiler, Nsight Compute and compute-sanitizer."""

"""Fast kernels for common operations, written into the user's file in its own names. The gate judges each."""

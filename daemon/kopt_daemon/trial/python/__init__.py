"""The gate for Python targets."""

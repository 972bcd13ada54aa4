"""The gate: build, verify, then time."""

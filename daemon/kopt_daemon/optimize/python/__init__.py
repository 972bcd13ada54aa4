"""The search on Python targets."""

"""Standalone runners: `.cu` programs that take --check, --warmup, --rounds and --shape."""

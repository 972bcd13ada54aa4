"""Pure computation: PTX evaluation, statistics and bottleneck rules."""

"""Fuses neighbouring launches, and removes the memsets and synchronizes between them that nothing needs."""

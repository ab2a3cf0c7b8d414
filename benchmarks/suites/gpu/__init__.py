"""Checks and times a GPU in three short stages, from a bare checkout. See docs/operate/gpu.md."""

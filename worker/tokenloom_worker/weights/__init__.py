"""Finds and reads checkpoints, and holds weights in their formats."""

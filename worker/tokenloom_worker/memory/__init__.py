"""Decides what fits in memory."""

"""Decides what fits in memory: from a config alone, and by measuring at start-up."""

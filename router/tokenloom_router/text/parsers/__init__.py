"""Finds stop strings and tool calls in an answer as it arrives."""

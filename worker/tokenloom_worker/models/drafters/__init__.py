"""Drafters that read the served model's hidden states: a file for each kind of checkpoint, and the one network."""

"""One decoder, and the families that describe checkpoints to it."""

"""A bound that the scheduler and a GPU's attention share. It is apart from `batch.py`, which imports torch."""

# A step has at most this many decoded rows beyond one for each sequence: draft tokens, and answers that are recomputed.
EXTRA_DECODED_ROWS = 128

"""Stands in for a slot of recurrent state. It is apart from `batch.py` since the scheduler imports no torch."""

NO_SLOT = -1

"""Finds a model and reads its weights. The planner and calibration use this without starting an engine."""

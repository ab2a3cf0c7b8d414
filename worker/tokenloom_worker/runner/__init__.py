"""Carries out a step: builds the batch, runs the model, samples."""

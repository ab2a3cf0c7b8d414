"""`tokenloom quantize`: measures a model on text, rounds it with what that shows, and writes a checkpoint."""

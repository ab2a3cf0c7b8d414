"""Generated from protos/tokenloom/worker/v1."""

"""Generated from protos/tokenloom/v1: the public API."""

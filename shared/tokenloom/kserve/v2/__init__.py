"""Generated from protos/tokenloom/kserve/v2."""

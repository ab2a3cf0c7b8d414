"""The `tokenloom.v1` service, and what it shares with KServe's."""
